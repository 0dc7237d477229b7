//! A master or an agent under test, and its log.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
};

use rustix::process::Signal;

use super::Process;

/// When dropped, it gets SIGTERM, and the test fails unless it exits cleanly. If the test has
/// already failed, its log is printed.
pub struct Daemon {
    child: Child,
    pub process: Process,
    lines: mpsc::Receiver<String>,
    /// As much of its standard error as has been read so far.
    pub log: String,
    is_berth: bool,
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
            is_berth: true,
        }
    }

    /// Marks a program other than Berth, such as etcd. It is killed when dropped, because it may be
    /// slow to stop, and its exit status is ignored.
    pub fn foreign(mut self) -> Self {
        self.is_berth = false;
        self
    }

    /// Reads the log up to the next line that contains `text`.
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

    /// Like `until`, for use right after `spawn`.
    #[track_caller]
    pub fn ready(mut self, text: &str) -> Self {
        self.until(text);
        self
    }

    /// Waits for it to exit, and reads the rest of its log.
    pub fn wait(&mut self) -> ExitStatus {
        let status = self.child.wait().unwrap();
        self.log.extend(self.lines.iter().map(|line| line + "\n"));
        status
    }

    /// Sends SIGKILL, and waits for it to exit.
    pub fn kill(&mut self) {
        self.process.kill();
        self.wait();
    }

    /// Like `kill`, for a daemon that the test does not use again.
    pub fn crash(mut self) {
        self.kill();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if !self.is_berth {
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
