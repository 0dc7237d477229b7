//! Whether an attempt's executor is alive. The agent binds its socket before it exists, so a
//! refused connection proves that it has exited.

use std::{io, path::Path};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::open_dir::OpenDir;

/// Whether an executor listens in `dir`, or is about to. An error that proves nothing counts as yes.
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
