//! The agent's end of `executor/spawner.rs`.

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

/// Its process starts with the first task that needs it.
pub struct Spawner {
    /// Our own program, on a read-only mount.
    sealed_program: Option<io::Result<OwnedFd>>,
    running: Option<Running>,
}

struct Running {
    process: Child,
    orders: Channel,
}

impl Spawner {
    pub fn plain() -> Self {
        Self { sealed_program: None, running: None }
    }

    /// Root's task in an image can have our program run as `/proc/self/exe`, and could change its
    /// mode if it were not sealed. Only these are, since `ps` and debuggers then see no path.
    pub fn for_images() -> Self {
        let sealed_program = Some(containerizer::read_only_copy(OWN_PROGRAM.as_ref()));
        Self { sealed_program, running: None }
    }

    /// Gives a tether that closes when the executor exits. After an error there is no executor.
    pub fn start_executor(
        &mut self,
        dir: &Path,
        listener: UnixListener,
        homes: &[PathBuf],
    ) -> io::Result<Channel> {
        let (tether, far_end) = Channel::pair()?;
        tether.send(&(), Some(listener.as_fd()))?;
        let order = |running: &Running| {
            running.wake();
            running.orders.send(&dir, Some(far_end.as_fd()))
        };
        if self.running.as_ref().is_none_or(|running| order(running).is_err()) {
            // One that is only far behind still carries out the orders that it has.
            if let Some(earlier) = self.running.take() {
                tokio::task::spawn_blocking(|| drop(earlier));
            }
            order(self.running.insert(self.start(homes)?))?;
        }
        Ok(tether)
    }

    fn start(&self, homes: &[PathBuf]) -> io::Result<Running> {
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
        command.arg0("berth").arg("executor").args(homes).env_clear().current_dir("/");
        // With our standard error, it would keep a pipe to a log open after we have exited.
        command.process_group(0).stdin(far_end.0).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Running { process: command.spawn()?, orders })
    }
}

impl Running {
    /// Stopped by a stray signal, it would hold up every launch.
    fn wake(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).ok();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        shutdown(&self.orders, Shutdown::Write).ok();
        self.wake();
        self.process.wait().ok();
    }
}
