//! Errors that say which step failed.

use std::{fmt::Display, io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}")]
    Step { step: String, cause: io::Error },
    #[error(
        "this host has no {0} cgroup controller that the agent can use, so tasks cannot be fenced\n  \
         help: mount /sys/fs/cgroup, and look for cgroup_disable= in /proc/cmdline"
    )]
    NoController(&'static str),
    #[error(
        "--device-control {wanted} needs {needs}, and this host has none mounted\n  \
         help: leave the flag out"
    )]
    NoDeviceControl { wanted: super::DeviceControl, needs: &'static str },
    #[error(
        "cannot make the cgroup {}: the cgroup tree is read-only\n  help: run the agent on the \
         host itself, or in a privileged container", .0.display()
    )]
    ReadOnly(PathBuf),
    #[error(
        "the cgroup {} holds processes, so it cannot hand controllers to tasks\n  \
         help: give --cgroup-parent a cgroup that has none", .0.display()
    )]
    Occupied(PathBuf),
    #[error(
        "the cgroup {} does not exist\n  help: make it first, or leave out --cgroup-parent",
        .0.display()
    )]
    NoParent(PathBuf),
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

pub trait Context<T> {
    /// Completes "cannot ...".
    fn context<S: Display>(self, step: impl FnOnce() -> S) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context<S: Display>(self, step: impl FnOnce() -> S) -> Result<T, Error> {
        self.map_err(|cause| Error::Step { step: step().to_string(), cause: cause.into() })
    }
}
