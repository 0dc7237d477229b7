//! Forking: into new namespaces, and with no descriptor inherited by accident.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    panic::{AssertUnwindSafe, catch_unwind},
};

use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{SigHandler, SigSet, Signal},
};

use super::errno::check;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The kernel's `struct clone_args`.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

/// Runs `body` in a forked child that starts in new `namespaces` and in the v2 `cgroup`. Returns
/// the child's pidfd. Fails unless this process has one thread.
///
/// The child has only the standard streams and the descriptors in `keep`, and `body` must use no
/// other.
pub fn clone_namespaced(
    namespaces: CloneFlags,
    cgroup: Option<BorrowedFd<'_>>,
    keep: &[RawFd],
    body: impl FnOnce() -> i32,
) -> io::Result<OwnedFd> {
    ensure_single_threaded()?;
    let mut pidfd: RawFd = -1;
    let mut args = CloneArgs {
        flags: (namespaces.bits() | libc::CLONE_PIDFD) as u64,
        pidfd: &raw mut pidfd as u64,
        exit_signal: libc::SIGCHLD as u64,
        ..CloneArgs::default()
    };
    if let Some(cgroup) = cgroup {
        args.flags |= CLONE_INTO_CGROUP;
        args.cgroup = cgroup.as_raw_fd() as u64;
    }
    // SAFETY: `args` has the size that is passed, and its one pointer is to `pidfd`. Without
    // CLONE_VM this is a fork, and no other thread exists whose locks the child could inherit.
    let child_pid =
        check(unsafe { libc::syscall(libc::SYS_clone3, &args, size_of::<CloneArgs>()) })?;
    if child_pid != 0 {
        // SAFETY: CLONE_PIDFD stored a new descriptor there, which nothing else owns.
        return Ok(unsafe { OwnedFd::from_raw_fd(pidfd) });
    }
    // This is the child. A panic must not unwind into the parent's code, which it has a copy of.
    let code = match close_all_but(keep) {
        Ok(()) => catch_unwind(AssertUnwindSafe(body)).unwrap_or(1),
        Err(_) => 1,
    };
    // SAFETY: `_exit` runs no destructor, so the owners of the closed descriptors never use them.
    unsafe { libc::_exit(code) }
}

pub enum ForkResult {
    Parent,
    Child,
}

/// Forks a child that nobody needs to wait for: from now on, the kernel reaps all of this process's
/// children. The child starts with the signals in `blocked` blocked. Fails unless this process has
/// one thread.
pub fn fork_detached(blocked: SigSet) -> io::Result<ForkResult> {
    ensure_single_threaded()?;
    // SAFETY: ignoring a signal installs no handler, so no code of ours runs in signal context.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    blocked.thread_block()?;
    // SAFETY: no other thread exists, so the child inherits no lock that is held.
    let forked = unsafe { nix::unistd::fork() };
    if forked.is_ok_and(|side| side.is_child()) {
        // SAFETY: the default action installs no handler either.
        unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        return Ok(ForkResult::Child);
    }
    blocked.thread_unblock()?;
    forked?;
    Ok(ForkResult::Parent)
}

/// `unshare(CLONE_THREAD)` does nothing in a process with one thread, and fails in any other.
pub(super) fn ensure_single_threaded() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_THREAD)
}

/// Closes every inherited descriptor but the standard streams. Call it only before this process has
/// opened anything.
pub fn close_inherited_descriptors() -> io::Result<()> {
    close_all_but(&[])
}

fn close_all_but(keep: &[RawFd]) -> io::Result<()> {
    let mut keep: Vec<u32> = keep.iter().map(|&fd| fd as u32).collect();
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().chain([u32::MAX]) {
        if kept > first {
            // SAFETY: nothing uses these descriptors again. `close_inherited_descriptors` runs
            // before any has an owner, and `clone_namespaced`'s child never returns to their
            // owners.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}

/// Kills this process with `signal`, whatever handler it has for that.
pub fn raise_default(signal: Signal) -> io::Result<()> {
    // SAFETY: the default action installs no handler, so no code of ours runs in signal context.
    unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) }?;
    Ok(nix::sys::signal::raise(signal)?)
}
