//! A daemon's own directory beneath `--state-dir`: private to it, and locked while it runs.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FlockOperation, fcntl_lock},
    io::Errno,
};

pub const AGENT: &str = "agent";
pub const MASTER: &str = "master";

pub struct StateDir {
    pub path: PathBuf,
    _lock: File,
}

#[derive(Debug, thiserror::Error)]
pub enum StateDirError {
    #[error(
        "another {daemon} is running on {}\n  help: stop it first, or give another --state-dir",
        path.display()
    )]
    Locked { daemon: &'static str, path: PathBuf },
    #[error(
        "cannot use {}: {cause}\n  help: give --state-dir a directory that this user owns",
        path.display()
    )]
    Unusable { path: PathBuf, cause: io::Error },
}

impl StateDir {
    pub fn open(root: &Path, daemon: &'static str) -> Result<Self, StateDirError> {
        let path = root.join(daemon);
        let unusable = |cause| StateDirError::Unusable { path: path.clone(), cause };
        let lock = prepare(root, &path).map_err(unusable)?;
        // Unlike an `flock`, an `fcntl` lock is not inherited by a forked child, which could keep
        // it.
        match fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Self { path: path.canonicalize().map_err(unusable)?, _lock: lock }),
            Err(Errno::AGAIN | Errno::ACCESS) => Err(StateDirError::Locked { daemon, path }),
            Err(error) => Err(unusable(error.into())),
        }
    }
}

fn prepare(root: &Path, path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o755).create(root)?;
    super::disk::make_private_dir(path)?;
    File::options().append(true).create(true).open(path.join("lock"))
}
