//! Starts the spawner, the small process of which each executor is a fork, and sends it orders. Its
//! own code is in `executor/spawner.rs`.
//!
//! This blocks while the process starts or exits.

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{net::UnixListener, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::{
    net::{Shutdown, shutdown},
    process::{Pid, Signal, kill_process},
};

use crate::{
    containerizer::{self, Channel},
    os::OWN_PROGRAM,
};

/// The process is started for the first task that needs it, and again if it has died.
pub struct Spawner {
    /// Berth's own program on a read-only mount, if the spawner is to run from that.
    sealed_program: Option<io::Result<OwnedFd>>,
    running: Option<SpawnerProcess>,
}

struct SpawnerProcess {
    child: Child,
    orders: Channel,
}

/// An executor that waits for its listener. It exits if this is dropped.
pub struct IdleExecutor(Channel);

impl IdleExecutor {
    /// Returns the exit channel, a socket whose other end closes when the executor exits.
    pub fn start(self, listener: UnixListener) -> io::Result<Channel> {
        match self.0.send(&(), Some(listener.as_fd())) {
            // It has died already. That is found and handled like a death a moment later.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(self.0),
            sent => sent.map(|()| self.0),
        }
    }
}

impl Spawner {
    pub fn plain() -> Self {
        Self { sealed_program: None, running: None }
    }

    /// A spawner that runs from a read-only mount. Root's task in an image can reach Berth's program
    /// as `/proc/self/exe`, and could otherwise change its mode. Other tasks get the plain spawner,
    /// because `ps` and debuggers show no path for a program on such a mount.
    pub fn for_images() -> Self {
        let sealed_program = Some(containerizer::read_only_copy(OWN_PROGRAM.as_ref()));
        Self { sealed_program, running: None }
    }

    /// Asks for a fork, which does nothing until it is started. `cgroups` are the cgroups that
    /// executors must join.
    pub fn fork_executor(&mut self, dir: &Path, cgroups: &[PathBuf]) -> io::Result<IdleExecutor> {
        let (channel, far_end) = Channel::pair()?;
        let send_order = |running: &SpawnerProcess| {
            running.resume();
            running.orders.send(&dir, Some(far_end.as_fd()))
        };
        if let Some(running) = &self.running
            && send_order(running).is_ok()
        {
            return Ok(IdleExecutor(channel));
        }
        // The old one may only be far behind. It then exits after the orders that it has, and no
        // launch should wait for that.
        if let Some(earlier) = self.running.take() {
            tokio::task::spawn_blocking(|| drop(earlier));
        }
        let started = self.start(cgroups)?;
        send_order(self.running.insert(started))?;
        Ok(IdleExecutor(channel))
    }

    fn start(&self, cgroups: &[PathBuf]) -> io::Result<SpawnerProcess> {
        let program = match &self.sealed_program {
            None => OWN_PROGRAM.to_owned(),
            Some(Ok(sealed)) => format!("/proc/self/fd/{}", sealed.as_raw_fd()),
            Some(Err(error)) => {
                return Err(io::Error::other(format!(
                    "cannot mount Berth's own program read-only: {error}"
                )));
            }
        };
        let (orders, far_end) = Channel::pair()?;
        let mut command = Command::new(program);
        command.arg0("berth").arg("executor").args(cgroups).env_clear().current_dir("/");
        // With the agent's standard error, executors would keep the pipe to its log open after it exits.
        command.process_group(0).stdin(far_end.0).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(SpawnerProcess { child: command.spawn()?, orders })
    }
}

impl SpawnerProcess {
    /// Sends SIGCONT. A spawner that a stray signal had stopped would hold up every launch.
    fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).ok();
    }
}

impl Drop for SpawnerProcess {
    fn drop(&mut self) {
        shutdown(&self.orders, Shutdown::Write).ok();
        self.resume();
        self.child.wait().ok();
    }
}
