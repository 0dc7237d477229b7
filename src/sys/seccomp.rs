//! Installs a seccomp filter.

use std::io;

use super::check;

/// Needs `no_new_privs`. seccompiler's own call has no way to ask for SPEC_ALLOW, and without that
/// a kernel before 5.16 turns on mitigations that slow the task down.
pub fn install_seccomp_filter(filter: &[seccompiler::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: filter.len().try_into().map_err(io::Error::other)?,
        filter: filter.as_ptr().cast_mut().cast(),
    };
    let (operation, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: both `sock_filter` types are the kernel's struct, and the kernel only reads them.
    check(unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &program) }).map(drop)
}
