//! Launches a container from its plan: makes the cgroups, and clones init into them.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use nix::sched::CloneFlags;
use rustix::{
    fs::{self, Mode, OFlags},
    process::{self, Signal, WaitId, WaitIdOptions},
};

use super::{
    Error, MemoryWatch, Plan,
    channel::Channel,
    error::Context,
    init::{self, Handles},
};
use crate::{model::User, sys};

/// The executor's handles on a running container.
pub struct Container {
    pub init: Init,
    pub channel: Channel,
    pub memory: MemoryWatch,
    pub stdin: Option<OwnedFd>,
    /// Standard output and standard error.
    pub output: [OwnedFd; 2],
}

/// A pidfd of the container's PID 1, whose exit the kernel reports only after all other processes
/// in the container are gone.
pub struct Init(OwnedFd);

impl Init {
    pub fn kill(&self) -> io::Result<()> {
        match process::pidfd_send_signal(&self.0, Signal::KILL) {
            Err(rustix::io::Errno::SRCH) => Ok(()),
            sent => Ok(sent?),
        }
    }

    /// Waits for init to exit. Returns the signal that killed it, if one did.
    pub fn reap(&self) -> io::Result<Option<i32>> {
        let wait = || process::waitid(WaitId::PidFd(self.0.as_fd()), WaitIdOptions::EXITED);
        Ok(rustix::io::retry_on_intr(wait)?.and_then(|status| status.terminating_signal()))
    }
}

/// The descriptor becomes readable when init has exited.
impl AsFd for Init {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Must be called while this process has one thread. The caller must destroy the plan's cgroups in
/// the end, also after an error. Only init's copy of the plan is changed.
pub fn launch(plan: &mut Plan) -> Result<Container, Error> {
    plan.cgroups.create()?;
    plan.cgroups.restrict_devices(&plan.allowed_devices)?;
    plan.cgroups.apply(&plan.settings)?;
    if let Some(request) = &plan.pin {
        plan.cpusets.pin(&plan.cgroups, request)?;
    }
    let memory = MemoryWatch::new(&plan.cgroups)?;
    let v2_cgroup = plan.cgroups.open_v2()?;

    // `/dev` is built before the clone, because the task's device rules deny `mknod`.
    let dev = init::build_dev(&plan.nodes)?;
    // Use the private `/dev/null`: a task that runs as root could `fchmod` the host's.
    let open_null = || fs::openat(&dev, "null", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    let user = &plan.process.user;
    let (task_stdin, stdin) = if plan.process.spec.takes_input {
        let (reader, writer) = pipe_owned_by(user)?;
        (reader, Some(writer))
    } else {
        (open_null().context(|| "open /dev/null")?, None)
    };
    let (stdout, task_stdout) = pipe_owned_by(user)?;
    let (stderr, task_stderr) = pipe_owned_by(user)?;
    let (channel, init_channel) = Channel::pair().context(|| "make a socket for init")?;
    let handles =
        Handles { channel: init_channel, dev, stdio: [task_stdin, task_stdout, task_stderr] };

    let namespaces = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC;
    let cgroup = v2_cgroup.as_ref().map(File::as_fd);
    let keep = handles.descriptors();
    let command_pid = init::command_pid();
    let run_init = || init::run(plan, command_pid, handles);
    let child = sys::clone_namespaced(namespaces, cgroup, &keep, run_init);
    let init = Init(child.context(|| "start init in new namespaces")?);
    Ok(Container { init, channel, memory, stdin, output: [stdout, stderr] })
}

/// The user must own a pipe to reopen it through `/dev/stdout`. Returns the read and write ends.
fn pipe_owned_by(user: &User) -> Result<(OwnedFd, OwnedFd), Error> {
    let (read, write) = io::pipe().context(|| "make a pipe")?;
    let owned = std::os::unix::fs::fchown(&read, Some(user.uid), Some(user.gid));
    owned.context(|| format!("give a pipe to {}", user.name))?;
    Ok((read.into(), write.into()))
}
