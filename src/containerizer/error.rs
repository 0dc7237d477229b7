//! The containerizer's errors, each of which names the step that failed.

use std::{fmt::Display, io, path::PathBuf};

use super::DeviceControl;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}")]
    Step { step: String, cause: io::Error },
    #[error(
        "this host has no {0} cgroup controller that the agent can use, so tasks cannot be fenced\n  \
         help: mount /sys/fs/cgroup; look for cgroup_disable= in /proc/cmdline; on v2, enable it in \
         cgroup.subtree_control of each cgroup above"
    )]
    NoController(&'static str),
    #[error(
        "--device-control {wanted} needs {needs}, and this host has none mounted\n  \
         help: leave the flag out"
    )]
    NoDeviceControl { wanted: DeviceControl, needs: &'static str },
    #[error(
        "cannot make the cgroup {}: the cgroup tree is read-only\n  help: run the agent on the \
         host itself, or in a privileged container", .0.display()
    )]
    ReadOnly(PathBuf),
    #[error(
        "the cgroup {} holds processes, so it cannot hand controllers to tasks\n  \
         help: move them into a child cgroup, and give this one as --cgroup-parent", .0.display()
    )]
    Occupied(PathBuf),
    #[error(
        "the cgroup {} does not exist\n  help: make it first, or leave out --cgroup-parent",
        .0.display()
    )]
    NoParent(PathBuf),
    #[error(
        "--pin-cpus needs the cpuset controller, which the agent's cgroup does not have\n  \
         help: an operator can enable it in cgroup.subtree_control of each cgroup above"
    )]
    NoCpusets,
    #[error(
        "cannot pin {wanted} CPUs, since this host has only {free} that are not pinned\n  \
         help: its agent offers more CPUs than it may use; an operator can correct its --resources"
    )]
    TooFewCpus { wanted: usize, free: usize },
    #[error("Linux {release} is too old: Berth needs {major}.{minor}\n  help: upgrade the kernel")]
    OldKernel { release: String, major: u32, minor: u32 },
    #[error(
        "cannot have systemd start {unit}, where tasks would live: {cause}\n  \
         help: see whether `systemd-run --scope true` works"
    )]
    Scope { unit: String, cause: io::Error },
    #[error("cannot fence {}: {why}", cgroup.display())]
    Fence { cgroup: PathBuf, why: String },
}

impl Error {
    /// False if the task's own flags may have caused it, as a memory limit that is too small does.
    pub fn is_hosts_fault(&self) -> bool {
        use io::ErrorKind::{InvalidInput, OutOfMemory, ResourceBusy};
        match self {
            Self::Step { cause, .. } => {
                !matches!(cause.kind(), InvalidInput | OutOfMemory | ResourceBusy)
            }
            Self::NoCpusets | Self::TooFewCpus { .. } => false,
            _ => true,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

pub trait Context<T> {
    /// Wraps an error as "cannot STEP: CAUSE". `step` is a verb phrase, such as "mount /dev".
    fn context<S: Display>(self, step: impl FnOnce() -> S) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context<S: Display>(self, step: impl FnOnce() -> S) -> Result<T, Error> {
        self.map_err(|cause| Error::Step { step: step().to_string(), cause: cause.into() })
    }
}
