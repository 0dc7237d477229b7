//! A directory that is reached through `/proc/self/fd`. That path stays valid when the directory
//! is renamed, and is always short enough for a socket's address.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use super::layout::SOCKET;

pub struct OpenDir {
    directory: File,
    path: PathBuf,
}

impl OpenDir {
    pub fn open(path: &Path) -> io::Result<Self> {
        let directory = File::open(path)?;
        let path = format!("/proc/self/fd/{}", directory.as_raw_fd()).into();
        Ok(Self { directory, path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join(SOCKET)
    }

    /// The directory itself, to take a lock on.
    pub fn file(&self) -> &File {
        &self.directory
    }
}
