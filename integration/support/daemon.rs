//! A master or an agent under test, and its log.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
};

use rustix::process::Signal;

use super::Process;

/// Stops in good order when dropped.
pub struct Daemon {
    child: Child,
    pub process: Process,
    lines: mpsc::Receiver<String>,
    pub log: String,
    is_ours: bool,
}

impl Daemon {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        thread::spawn(move || {
            stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self {
            process: Process::open(child.id() as i32).unwrap(),
            child,
            lines,
            log: String::new(),
            is_ours: true,
        }
    }

    /// For a program that is not ours, and that may dawdle when it is asked to stop.
    pub fn foreign(mut self) -> Self {
        self.is_ours = false;
        self
    }

    /// Returns at the next line that contains `text`.
    #[track_caller]
    pub fn until(&mut self, text: &str) {
        for line in &self.lines {
            self.log += &format!("{line}\n");
            if line.contains(text) {
                return;
            }
        }
        panic!("the daemon ended without saying {text:?}");
    }

    #[track_caller]
    pub fn ready(mut self, text: &str) -> Self {
        self.until(text);
        self
    }

    pub fn wait(&mut self) -> ExitStatus {
        let status = self.child.wait().unwrap();
        self.log.extend(self.lines.iter().map(|line| line + "\n"));
        status
    }

    pub fn kill(&mut self) {
        self.process.kill();
        self.wait();
    }

    pub fn crash(mut self) {
        self.kill();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if !self.is_ours {
            return self.kill();
        }
        let was_running = self.process.is_alive();
        self.process.signal(Signal::TERM);
        self.process.signal(Signal::CONT);
        let status = self.wait();
        if thread::panicking() {
            eprintln!("--- log of daemon {}, {status}\n{}", self.process.pid, self.log);
        } else {
            assert!(!self.log.contains("panicked"), "{}", self.log);
            assert!(!was_running || status.success(), "SIGTERM gave {status}\n{}", self.log);
        }
    }
}
