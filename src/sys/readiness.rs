//! Lets tokio wait for a descriptor that it has no type for, such as a pidfd or an eventfd.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use tokio::io::{Interest, unix::AsyncFd};

/// Duplicates `fd`, and registers the duplicate with tokio to wait until it is readable.
pub fn async_fd(fd: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let owned = fd.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(owned, Interest::READABLE) }?)
}
