//! The limit on open files: raising it, and staying clear of it.

use std::{fs::File, io, os::fd::AsRawFd};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A quarter of the limit, or this many if that is less, is kept for ending tasks and reading output.
const MAX_RESERVED: u64 = 256;

/// Raises the soft limit on open files to the hard one. Each client, task and layer takes a few
/// descriptors, and the usual soft limit is 1024.
pub fn raise_limit() -> io::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

/// Fails unless `count` descriptors can be opened without touching the reserve.
pub fn ensure_spare(count: usize) -> io::Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // The kernel always gives the lowest free number, so a high one shows that few are left.
    let is_low = |file: &File| (file.as_raw_fd() as u64) < limit - (limit / 4).min(MAX_RESERVED);
    let opened: io::Result<Vec<File>> = (0..count).map(|_| File::open("/dev/null")).collect();
    if opened.is_ok_and(|files| files.iter().all(is_low)) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "the agent is near its limit of {limit} open files\n  \
         help: raise its hard limit, as with LimitNOFILE= in its unit"
    )))
}

pub fn are_exhausted(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
