//! An attempt's directory: what its executor writes and its agent reads.
//!
//! ```text
//! record.json      what the agent needs to take the attempt back after a restart
//! brief.json       the executor's instructions; it holds the environment, and is deleted once read
//! executor.sock    where the executor listens
//! executor.log     the executor's standard error
//! progress         how far the pull of an image has come, while it goes on
//! updates.jsonl    the journal: each update, written before it is sent
//! stdout.OFFSET    output, in segments named by the offset of their first byte
//! stderr.OFFSET
//! ```
//!
//! None of it is synced to disk, because none of it is trusted after a reboot.

mod executor_config;
pub mod journal;
mod reader;
mod writer;

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub use self::{
    executor_config::{ExecutorConfig, FILE as EXECUTOR_CONFIG},
    reader::{Piece, read_pieces, start_of_last_lines},
    writer::{MIN_OUTPUT_CAP, SegmentWriter},
};
use crate::model::Stream;

pub const RECORD: &str = "record.json";
pub const SOCKET: &str = "executor.sock";
pub const PROGRESS: &str = "progress";
pub const LOG: &str = "executor.log";

/// An open directory. Its path stays good when the directory is moved, and is always short enough
/// for a socket's address.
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

    /// For locking.
    pub fn file(&self) -> &File {
        &self.directory
    }
}

/// Whether an executor has, or is about to have, the socket in `dir`. In doubt, it has.
pub fn has_executor(dir: &Path) -> bool {
    let connect = || -> io::Result<()> {
        let dir = OpenDir::open(dir)?;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        Ok(net::connect(socket, &SocketAddrUnix::new(dir.socket())?)?)
    };
    !connect().is_err_and(|error| proves_executor_gone(&error))
}

pub fn proves_executor_gone(connect_error: &io::Error) -> bool {
    matches!(connect_error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound)
}

fn segment_path(dir: &Path, stream: Stream, start: u64) -> PathBuf {
    dir.join(format!("{stream}.{start}"))
}

#[cfg(test)]
mod tests;
