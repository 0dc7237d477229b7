//! Creates the Unix socket on which a host's users call. Anyone may connect, and the master decides
//! what they may do.
//!
//! A master binds `PATH` itself. An agent binds `PATH.agent`, and makes `PATH` a link to that. So a
//! master can tell that it may take the path over, and a client which daemon is down.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{
        fs::{FileTypeExt, PermissionsExt, symlink},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

/// Gives a task the path on which its agent serves users.
pub const AGENT_SOCKET_VARIABLE: &str = "BERTH_AGENT_SOCKET";

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {}: {cause}\n  help: choose another path with --socket", path.display())]
pub struct SocketError {
    path: PathBuf,
    cause: io::Error,
}

impl SocketError {
    /// Whether a running daemon has the path.
    pub fn is_taken(&self) -> bool {
        self.cause.kind() == io::ErrorKind::AddrInUse
    }
}

/// Removes the socket when dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If this fails, the next master replaces the stale socket.
        fs::remove_file(&self.0).ok();
    }
}

/// Takes the path from an agent, if one has it.
pub fn listen(path: &Path) -> Result<(UnixListener, SocketFile), SocketError> {
    let listen = || {
        if leads_to_agent(path) {
            fs::remove_file(path)?;
        }
        remove_if_stale(path, "another master")?;
        Ok((bind(path)?, SocketFile(path.to_owned())))
    };
    listen().map_err(|cause| SocketError { path: path.to_owned(), cause })
}

/// The files stay when the agent stops, so that clients wait for the next one.
pub fn listen_as_agent(path: &Path) -> Result<UnixListener, SocketError> {
    let listen = || {
        let own = agents_path(path);
        let is_linked = leads_to_agent(path);
        if !is_linked {
            remove_if_stale(path, "a master")?;
        }
        remove_if_stale(&own, "another agent")?;
        let listener = bind(&own)?;
        if !is_linked {
            // It is relative, and so holds wherever the folder is mounted.
            symlink(own.file_name().unwrap_or_default(), path)?;
        }
        Ok(listener)
    };
    listen().map_err(|cause| SocketError { path: path.to_owned(), cause })
}

/// Whether an agent serves this path, or was the last to.
pub fn leads_to_agent(path: &Path) -> bool {
    path.read_link().is_ok_and(|target| Some(target.as_os_str()) == agents_path(path).file_name())
}

fn agents_path(path: &Path) -> PathBuf {
    path.with_added_extension("agent")
}

/// `owner` is who it must be if someone listens there.
fn remove_if_stale(path: &Path, owner: &str) -> io::Result<()> {
    let Ok(existing) = path.symlink_metadata() else { return Ok(()) };
    if !existing.file_type().is_socket() {
        return Err(io::Error::other("another file is there"));
    }
    match UnixStream::connect(path) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) => Err(error),
        Ok(_) => {
            Err(io::Error::new(io::ErrorKind::AddrInUse, format!("{owner} is listening there")))
        }
    }
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    if let Some(dir) = path.parent().filter(|dir| *dir != Path::new("") && !dir.exists()) {
        fs::create_dir_all(dir)?;
        fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
