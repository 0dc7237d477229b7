//! Running commands, and waiting for processes.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::{
        fd::OwnedFd,
        unix::process::{CommandExt as _, ExitStatusExt},
    },
    process::{Child, ChildStdout, Command, Output, Stdio},
    thread::{self, JoinHandle},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

/// A handle on a process, through a pidfd, so that a reused pid is never signalled.
pub struct Process {
    pub pid: i32,
    pidfd: OwnedFd,
}

impl Process {
    pub fn open(pid: i32) -> Option<Self> {
        Some(Self { pid, pidfd: pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()? })
    }

    pub fn signal(&self, signal: Signal) {
        pidfd_send_signal(&self.pidfd, signal).ok();
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    /// Waits for the process to exit. Returns false if it still runs after 30 seconds.
    pub fn exits(&self) -> bool {
        self.exits_within(30)
    }

    pub fn is_alive(&self) -> bool {
        !self.exits_within(0)
    }

    fn exits_within(&self, tv_sec: i64) -> bool {
        let wait = || {
            poll(
                &mut [PollFd::new(&self.pidfd, PollFlags::IN)],
                Some(&Timespec { tv_sec, tv_nsec: 0 }),
            )
        };
        rustix::io::retry_on_intr(wait).unwrap() == 1
    }

    pub fn command_line(&self) -> String {
        let line = std::fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&line).replace('\0', " ").trim_end().to_owned()
    }

    pub fn name(&self) -> String {
        std::fs::read_to_string(format!("/proc/{}/comm", self.pid))
            .unwrap_or_default()
            .trim()
            .to_owned()
    }
}

/// What a finished command returned.
#[derive(Debug)]
pub struct Ran {
    /// The exit code, or the negated number of the signal that killed it.
    pub code: i32,
    /// Its standard output.
    pub bytes: Vec<u8>,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let code = output.status.code().unwrap_or_else(|| -output.status.signal().unwrap());
        Self { code, bytes: output.stdout, stderr: String::from_utf8_lossy(&output.stderr).into() }
    }
}

impl Ran {
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into()
    }

    /// Asserts the exit code, and that the standard error contains `complaint`.
    #[track_caller]
    pub fn exits(self, code: i32, complaint: &str) -> Self {
        let stdout: String = self.stdout().chars().take(2000).collect();
        let found = self.code;
        let stderr = &self.stderr;
        assert!(
            found == code && stderr.contains(complaint),
            "expected {code} and {complaint:?}, got {found}\nstdout: {stdout}\nstderr: {stderr}"
        );
        self
    }
}

pub trait CommandExt {
    /// Starts it in the background, with pipes for all three streams.
    fn start(&mut self) -> Background;
    /// Runs it to its end, whatever its exit code.
    fn run(&mut self) -> Ran;

    /// Runs it, asserts that it exits with 0, and returns its standard output.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        self.run().exits(0, "").stdout()
    }

    /// Runs it, and asserts its exit code and that its standard error contains `complaint`. With
    /// code 0, this checks for a warning.
    #[track_caller]
    fn fails(&mut self, code: i32, complaint: &str) -> Ran {
        self.run().exits(code, complaint)
    }

    /// Like `succeeds`, and parses the output.
    #[track_caller]
    fn json(&mut self) -> serde_json::Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }

    /// Runs it with `input` on its standard input.
    fn given(&mut self, input: Vec<u8>) -> Ran {
        let mut running = self.start();
        let mut stdin = running.child.stdin.take().unwrap();
        thread::spawn(move || stdin.write_all(&input));
        running.finish()
    }
}

impl CommandExt for Command {
    #[allow(clippy::zombie_processes)]
    fn start(&mut self) -> Background {
        let piped = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // A new process group keeps it out of the foreground if the suite runs at a terminal.
        let mut child = piped.process_group(0).spawn().unwrap();
        let stdout = child.stdout.take().map(BufReader::new);
        let stderr = child.stderr.take().unwrap();
        let stderr = thread::spawn(move || std::io::read_to_string(stderr).unwrap());
        Background { process: Process::open(child.id() as i32).unwrap(), child, stdout, stderr }
    }

    fn run(&mut self) -> Ran {
        self.output().unwrap().into()
    }
}

/// A running command, whose input and output the test can use.
pub struct Background {
    child: Child,
    pub process: Process,
    pub stdout: Option<BufReader<ChildStdout>>,
    stderr: JoinHandle<String>,
}

impl Background {
    /// The next line of its standard output, without the newline.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.as_mut().unwrap().read_line(&mut line).unwrap();
        line.strip_suffix('\n').expect("the output ended early").to_owned()
    }

    /// Reads up to a line that contains `text`, and then kills the command.
    pub fn until_line(mut self, text: &str) {
        while !self.line().contains(text) {}
        self.process.kill();
        self.finish();
    }

    /// Writes a line to its standard input.
    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Closes its standard input, waits for it to exit, and returns the output that was not read
    /// yet.
    pub fn finish(mut self) -> Ran {
        drop(self.child.stdin.take());
        let mut stdout = Vec::new();
        if let Some(mut pipe) = self.stdout {
            pipe.read_to_end(&mut stdout).unwrap();
        }
        let status = self.child.wait().unwrap();
        Output { status, stdout, stderr: self.stderr.join().unwrap().into() }.into()
    }
}
