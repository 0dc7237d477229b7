//! Installs a seccomp filter.

use std::io;

use super::errno::check;

/// The caller must have set `no_new_privs`. The flag `SPEC_ALLOW` keeps a kernel before 5.16 from
/// turning on Spectre mitigations, which would slow the task down.
pub fn install_seccomp_filter(filter: &[libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: filter.len().try_into().map_err(io::Error::other)?,
        filter: filter.as_ptr().cast_mut(),
    };
    let operation = libc::SECCOMP_SET_MODE_FILTER;
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: `program` has the address and length of `filter`, which outlives the call and which
    // the kernel only reads.
    check(unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &program) })?;
    Ok(())
}
