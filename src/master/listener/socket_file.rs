//! Creates the master's Unix socket, and removes it at exit. Anyone may connect; `access`
//! decides what they may do.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {}: {cause}\n  help: choose another path with --socket", path.display())]
pub struct SocketError {
    path: PathBuf,
    cause: io::Error,
}

/// Removes the socket when dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If this fails, the next master replaces the stale socket.
        fs::remove_file(&self.0).ok();
    }
}

pub fn listen(path: &Path) -> Result<(UnixListener, SocketFile), SocketError> {
    bind(path).map_err(|cause| SocketError { path: path.to_owned(), cause })
}

fn bind(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
    if let Some(dir) = path.parent().filter(|dir| *dir != Path::new("") && !dir.exists()) {
        fs::create_dir_all(dir)?;
        fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    }
    if let Ok(existing) = path.symlink_metadata() {
        if !existing.file_type().is_socket() {
            return Err(io::Error::other("another file is there"));
        }
        match UnixStream::connect(path) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            Err(error) => return Err(error),
            Ok(_) => return Err(io::Error::other("another master is listening there")),
        }
    }
    let listener = UnixListener::bind(path)?;
    let file = SocketFile(path.to_owned());
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    listener.set_nonblocking(true)?;
    Ok((listener, file))
}
