//! Acts on a plan: makes the cgroups, and starts init inside them.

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
    error::Context,
    init::{self, Handles},
    report::Channel,
};
use crate::{model::User, sys};

/// The executor's hold on a container.
pub struct Container {
    pub init: Init,
    pub channel: Channel,
    pub memory: MemoryWatch,
    pub stdin: Option<OwnedFd>,
    /// Standard output and standard error.
    pub output: [OwnedFd; 2],
}

/// Process 1 of the container. The kernel lets it exit only after all the others.
pub struct Init(OwnedFd);

impl Init {
    pub fn kill(&self) -> io::Result<()> {
        match process::pidfd_send_signal(&self.0, Signal::KILL) {
            Err(rustix::io::Errno::SRCH) => Ok(()),
            sent => Ok(sent?),
        }
    }

    /// Waits for it, and gives the signal that ended it, if one did.
    pub fn reap(&self) -> io::Result<Option<i32>> {
        let wait = || process::waitid(WaitId::PidFd(self.0.as_fd()), WaitIdOptions::EXITED);
        Ok(rustix::io::retry_on_intr(wait)?.and_then(|status| status.terminating_signal()))
    }
}

/// Readable once it has exited.
impl AsFd for Init {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Must be called while this process has one thread. Whatever the result, the caller destroys the
/// plan's cgroups in the end.
pub fn launch(plan: &Plan) -> Result<Container, Error> {
    plan.cgroups.create()?;
    plan.cgroups.restrict_devices(&plan.allowed_devices)?;
    plan.cgroups.apply(&plan.settings)?;
    let memory = MemoryWatch::new(&plan.cgroups)?;
    let born_in = plan.cgroups.open_v2()?;

    // Made out here, because inside the fence even making a node is denied.
    let dev = init::build_dev(&plan.nodes)?;
    // Not the host's, whose mode a task of root's could change through its descriptor.
    let open_null = || fs::openat(&dev, "null", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    let user = &plan.process.user;
    let (task_stdin, stdin) = match plan.process.takes_input {
        true => pipe_owned_by(user).map(|(read, write)| (read, Some(write)))?,
        false => (open_null().context(|| "open /dev/null")?, None),
    };
    let (stdout, task_stdout) = pipe_owned_by(user)?;
    let (stderr, task_stderr) = pipe_owned_by(user)?;
    let (channel, init_channel) = Channel::pair().context(|| "make a socket for init")?;
    let handles =
        Handles { channel: init_channel, dev, stdio: [task_stdin, task_stdout, task_stderr] };

    let namespaces = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC;
    let (cgroup, keep) = (born_in.as_ref().map(File::as_fd), handles.descriptors());
    let child = sys::clone_namespaced(namespaces, cgroup, &keep, || init::run(plan, handles));
    let init = Init(child.context(|| "start init in new namespaces")?);
    Ok(Container { init, channel, memory, stdin, output: [stdout, stderr] })
}

/// The user must own a pipe to open it again, as `/dev/stdout` does.
fn pipe_owned_by(user: &User) -> Result<(OwnedFd, OwnedFd), Error> {
    let (read, write) = io::pipe().context(|| "make a pipe")?;
    let owned = std::os::unix::fs::fchown(&read, Some(user.uid), Some(user.gid));
    owned.context(|| format!("give a pipe to {}", user.name))?;
    Ok((read.into(), write.into()))
}
