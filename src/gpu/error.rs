//! Why GPUs cannot be listed or granted.

use std::{io, path::PathBuf};

use super::{nvml::Failure, selection::SelectionError};

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    #[error(transparent)]
    Nvml(#[from] Failure),
    #[error(transparent)]
    Selection(#[from] SelectionError),
    #[error(
        "{} is not a device node\n  help: load the driver with `nvidia-modprobe -u -c 0`, \
         or point --dev-root at its nodes", .0.display()
    )]
    MissingNode(PathBuf),
    #[error(
        "{} leads to no driver, since its module is not loaded or has another number\n  \
         help: run `nvidia-modprobe -u -c 0`", .0.display()
    )]
    StaleNode(PathBuf),
    #[error(
        "the driver lists no capability {0}\n  help: drain and resume this agent after changing MIG instances"
    )]
    MissingCapability(String),
    #[error("cannot simulate GPUs: a driver on this host uses device major {0}")]
    MajorInUse(u32),
    #[error("--allow-device {}: {why}", path.display())]
    ExtraDevice { path: PathBuf, why: &'static str },
    #[error(transparent)]
    Io(#[from] io::Error),
}
