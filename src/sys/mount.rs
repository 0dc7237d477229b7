//! `mount_setattr`.

use std::{ffi::CString, io, os::unix::ffi::OsStrExt, path::Path};

use super::check;

/// Makes the mount at `path`, and every mount beneath it, read-only in this namespace.
pub fn make_tree_read_only(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: the path is NUL-terminated, the size is that of `attributes`, and the kernel only
    // reads both.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            libc::AT_RECURSIVE,
            &attributes,
            size_of::<libc::mount_attr>(),
        )
    })?;
    Ok(())
}
