//! Runs a command on a pseudo-terminal, where the test can type and read.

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
    pty: File,
    child: Child,
    modes_before: String,
}

impl Terminal {
    /// Starts the command on a new terminal of 30 rows and 100 columns.
    #[allow(unsafe_code)]
    pub fn run(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let pty = File::from(openpt(flags).unwrap());
        unlockpt(&pty).unwrap();
        resize(&pty, 30, 100);
        let open_peer = || -> OwnedFd { ioctl_tiocgptpeer(&pty, flags).unwrap() };
        command.stdin(open_peer()).stdout(open_peer()).stderr(open_peer()).env("TERM", "vt100");
        let become_controlling = || {
            Ok(rustix::process::setsid()
                .and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
        };
        // SAFETY: it makes only system calls.
        unsafe { command.pre_exec(become_controlling) };
        Self { modes_before: modes(&pty), child: command.spawn().unwrap(), pty }
    }

    pub fn press(&mut self, keys: &str) {
        self.pty.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads output until `text` has appeared.
    #[track_caller]
    pub fn sees(&mut self, text: &str) {
        let mut screen = Vec::new();
        let mut byte = [0];
        while !screen.ends_with(text.as_bytes()) {
            let read = self.pty.read_exact(&mut byte);
            assert!(read.is_ok(), "no {text:?} in {:?}", String::from_utf8_lossy(&screen));
            screen.extend(byte);
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        resize(&self.pty, rows, columns);
    }

    /// Waits for the command to exit, asserts that it has restored the terminal's modes, and
    /// returns its exit code.
    #[track_caller]
    pub fn ends_restored(mut self) -> Option<i32> {
        std::io::copy(&mut self.pty, &mut std::io::sink()).ok();
        let status = self.child.wait().unwrap();
        assert_eq!(modes(&self.pty), self.modes_before);
        status.code()
    }

    /// Closes the terminal, as a dropped SSH connection does, and waits for the command to exit.
    pub fn hang_up(mut self) {
        drop(self.pty);
        self.child.wait().unwrap();
    }
}

fn resize(terminal: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

fn modes(terminal: &File) -> String {
    format!("{:?}", tcgetattr(terminal).unwrap())
}
