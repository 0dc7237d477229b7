//! Makes a tree of mounts read-only, with `mount_setattr`.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use super::errno::check;

/// Makes that mount, and every mount beneath it, read-only in this namespace. It also makes them
/// private: a mount that propagated from the host later would be writable.
pub fn make_tree_read_only(mount: BorrowedFd<'_>) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    // SAFETY: the path is NUL-terminated, the size is that of `attributes`, and the kernel only
    // reads both.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_RECURSIVE | libc::AT_EMPTY_PATH,
            &attributes,
            size_of::<libc::mount_attr>(),
        )
    })?;
    Ok(())
}
