//! Installs a seccomp filter.

use std::io;

use super::check;

/// Needs `no_new_privs`. Without SPEC_ALLOW, a kernel before 5.16 turns on mitigations that slow
/// the task down.
pub fn install_seccomp_filter(filter: &[libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: filter.len().try_into().map_err(io::Error::other)?,
        filter: filter.as_ptr().cast_mut(),
    };
    let (operation, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: `program` describes `filter`, which the kernel only reads.
    check(unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &program) }).map(drop)
}
