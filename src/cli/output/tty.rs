//! The user's terminal while a task uses it, with `--tty`: its size, its type, and raw mode.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use rustix::{
    stdio::{stderr, stdin, stdout},
    termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr},
};

use crate::model::{OsText, WindowSize};

static IS_RAW: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct TerminalFlags {
    /// Changes nothing: standard input is always passed on
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal, as in `-it bash`
    #[arg(short, long)]
    pub tty: bool,
}

/// The size of the user's terminal, or 80 by 24 if there is none.
pub fn size() -> WindowSize {
    let size = [stdin(), stdout(), stderr()]
        .into_iter()
        .find_map(|fd| tcgetwinsize(fd).ok().filter(|size| size.ws_col > 0));
    size.map_or(WindowSize { rows: 24, columns: 80 }, |size| WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

pub fn term_variable() -> OsText {
    format!("TERM={}", std::env::var("TERM").as_deref().unwrap_or("xterm")).as_str().into()
}

pub fn is_raw() -> bool {
    IS_RAW.load(Relaxed)
}

/// Keeps the terminal in raw mode until it is dropped, so that every key, even Ctrl-C, goes to the
/// task as it is typed.
pub struct Raw(Termios);

impl Raw {
    /// Returns `None` if standard input is not a terminal.
    pub fn enter() -> io::Result<Option<Self>> {
        let Ok(before) = tcgetattr(stdin()) else { return Ok(None) };
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        IS_RAW.store(true, Relaxed);
        Ok(Some(Self(before)))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // This fails if the terminal has been hung up.
        tcsetattr(stdin(), OptionalActions::Now, &self.0).ok();
        IS_RAW.store(false, Relaxed);
    }
}
