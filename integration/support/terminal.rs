//! A terminal at which a test types.

use std::{
    fs::File,
    io::{Read, Write},
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Child, Command},
};

use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcgetattr, tcsetwinsize},
};

pub struct Terminal {
    keyboard: File,
    child: Child,
    modes_before: String,
}

impl Terminal {
    /// It has 30 rows of 100.
    #[allow(unsafe_code)]
    pub fn run(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        resize(&keyboard, 30, 100);
        let side = || -> OwnedFd { ioctl_tiocgptpeer(&keyboard, flags).unwrap() };
        command.stdin(side()).stdout(side()).stderr(side()).env("TERM", "vt100");
        let take_over = || {
            Ok(rustix::process::setsid()
                .and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
        };
        // SAFETY: it makes only system calls.
        unsafe { command.pre_exec(take_over) };
        Self { modes_before: modes(&keyboard), child: command.spawn().unwrap(), keyboard }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads until that has appeared.
    #[track_caller]
    pub fn sees(&mut self, text: &str) {
        let (mut screen, mut byte) = (Vec::new(), [0]);
        while !screen.ends_with(text.as_bytes()) {
            let read = self.keyboard.read_exact(&mut byte);
            assert!(read.is_ok(), "no {text:?} in {:?}", String::from_utf8_lossy(&screen));
            screen.extend(byte);
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        resize(&self.keyboard, rows, columns);
    }

    /// Gives the exit code.
    #[track_caller]
    pub fn ends_restored(mut self) -> Option<i32> {
        std::io::copy(&mut self.keyboard, &mut std::io::sink()).ok();
        let status = self.child.wait().unwrap();
        assert_eq!(modes(&self.keyboard), self.modes_before);
        status.code()
    }

    pub fn hang_up(mut self) {
        drop(self.keyboard);
        self.child.wait().unwrap();
    }
}

fn resize(terminal: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

fn modes(terminal: &File) -> String {
    format!("{:?}", tcgetattr(terminal).unwrap())
}
