//! Runs either the released `berth` or the current one in a sandbox.

use std::{ffi::OsStr, path::PathBuf, process::Command};

use crate::support::{CommandExt, Daemon, ROOT, Sandbox, released_binary};

/// Where a master on host 1 of a `Network` listens.
pub const MASTER_ADDRESS: &str = "10.0.0.1:7070";

#[derive(Clone, Copy)]
pub enum Version {
    Released,
    Current,
}

pub struct Binary<'a> {
    sandbox: &'a Sandbox,
    path: PathBuf,
}

impl<'a> Binary<'a> {
    pub fn new(sandbox: &'a Sandbox, version: Version) -> Self {
        let path = match version {
            Version::Released => sandbox.path("released/berth"),
            Version::Current => sandbox.bin.join("berth"),
        };
        if !path.exists() {
            // Ordinary users may not be able to reach the checkout.
            let mut install = sandbox.command(ROOT, "install");
            install.arg("-D").arg(released_binary()).arg(&path).succeeds();
        }
        Self { sandbox, path }
    }

    /// `berth WORDS`, on the master's socket. `words` is split at spaces.
    pub fn command(&self, user: u32, words: &str) -> Command {
        let mut command = self.sandbox.command(user, &self.path);
        command.args(words.split_whitespace());
        command
    }

    /// `berth WORDS -- sh -c SCRIPT`.
    pub fn job(&self, user: u32, words: &str, script: &str) -> Command {
        let mut command = self.command(user, words);
        command.args(["--", "sh", "-c", script]);
        command
    }

    /// `berth WORDS`, over TLS, with the login that `log_in` has stored.
    pub fn remote(&self, words: &str) -> Command {
        const WITHOUT_ACCOUNT: u32 = 64_000;
        let mut command = self.command(WITHOUT_ACCOUNT, words);
        command.env_remove("BERTH_MASTER").env("HOME", self.sandbox.path("home"));
        command
    }

    #[track_caller]
    pub fn log_in(&self, user: &str, masters: &str) {
        let token = self.command(ROOT, &format!("token create --user {user}")).succeeds();
        self.remote(&format!("login {masters} --token {token}")).succeeds();
    }

    /// Starts this binary with the arguments of a daemon's command that the sandbox has made.
    pub fn spawn(&self, daemon: Command) -> Daemon {
        // The release's agent serves no socket.
        let is_released = self.path.ends_with("released/berth");
        let is_known =
            |word: &&OsStr| !(is_released && word.as_encoded_bytes().starts_with(b"--socket="));
        Daemon::spawn(self.command(ROOT, "").args(daemon.get_args().filter(is_known)))
    }

    /// A master on the sandbox's socket and on `MASTER_ADDRESS`.
    #[track_caller]
    pub fn master(&self) -> Daemon {
        let flags = format!("--listen {MASTER_ADDRESS}");
        self.spawn(self.sandbox.master_command(&flags)).ready("master listening")
    }

    /// An agent on the sandbox's socket, with the four GPUs of the stand-in driver.
    #[track_caller]
    pub fn local_agent(&self, flags: &str) -> Daemon {
        self.spawn(self.sandbox.agent_command(flags)).ready("registered with the master")
    }

    /// An agent with one simulated GPU, which joins the master at `address` with a new token.
    #[track_caller]
    pub fn remote_agent(&self, address: &str) -> Daemon {
        let token = self.command(ROOT, "token create").succeeds();
        let agent = self.sandbox.remote_agent("node1", address, &format!("--join {token}"));
        self.spawn(agent).ready("registered with the master")
    }
}
