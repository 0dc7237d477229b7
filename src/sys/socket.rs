//! Reads the groups of a Unix socket's peer, with `SO_PEERGROUPS`.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use super::errno::check;

/// The supplementary groups that the other end had when it connected.
pub fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups: Vec<u32> = Vec::new();
    loop {
        let mut bytes = size_of_val(groups.as_slice()) as libc::socklen_t;
        // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `groups`.
        let result = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &mut bytes,
            )
        };
        let result = check(result.into());
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        match result {
            // The kernel has set `bytes` to the size that it needs.
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => continue,
            Err(error) => return Err(error),
            Ok(_) => return Ok(groups),
        }
    }
}
