//! Starts a task's program in a new session, with no signal ignored or blocked.
//!
//! `posix_spawn` can set neither limits nor a terminal, and the `fork` that `std` then uses adds half
//! a millisecond to each launch. So the child borrows this process's memory, as after `vfork`.

use std::{
    convert::Infallible,
    ffi::{CString, c_char, c_int, c_void},
    io,
    os::fd::OwnedFd,
    ptr,
};

use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigSet, SigmaskHow},
        wait::waitpid,
    },
    unistd::{Pid, setsid},
};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::{errno::check, process::ensure_single_threaded};

const LAST_SIGNAL: c_int = 64;
/// `execvp` needs this much, and a word for each argument if it has to run a script through `sh`.
const STACK_BYTES: usize = 64 << 10;

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

pub struct Spawn {
    /// The first is the program, which is searched for in the PATH of `environment`.
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
    pub stdio: [OwnedFd; 3],
    /// Standard input becomes the session's controlling terminal.
    pub has_terminal: bool,
    /// Each is capped at the hard limit.
    pub soft_limits: Vec<(Resource, u64)>,
}

struct Child<'a> {
    spawn: &'a Spawn,
    argv: Vec<*const c_char>,
    error: Option<io::Error>,
}

impl Spawn {
    /// Returns once the program has been executed, or the child has been killed. Fails unless this
    /// process has one thread.
    pub fn run(self) -> io::Result<Pid> {
        ensure_single_threaded()?;
        if self.arguments.is_empty() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let envp = pointers(&self.environment);
        let mut child = Child { spawn: &self, argv: pointers(&self.arguments), error: None };
        // Its elements give the stack the alignment that it needs.
        let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / 16 + self.arguments.len());
        let stack_top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        // A handler of ours must not run in the child, on our memory.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: our only thread is suspended until the child has left our memory, so until then
        // the child alone uses `stack`, `child` and `environ`. All three outlive the call.
        let cloned = unsafe {
            let own = environ;
            environ = envp.as_ptr();
            let pid = libc::clone(run_child, stack_top.cast(), flags, (&raw mut child).cast());
            environ = own;
            check(pid.into())
        };
        mask.thread_set_mask()?;
        let pid = Pid::from_raw(cloned? as i32);
        match child.error {
            None => Ok(pid),
            Some(error) => {
                waitpid(pid, None)?;
                Err(error)
            }
        }
    }
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

extern "C" fn run_child(child: *mut c_void) -> c_int {
    // SAFETY: `Spawn::run` passes its `Child`, and is suspended.
    let child = unsafe { &mut *child.cast::<Child<'_>>() };
    let Err(error) = execute(child.spawn, &child.argv);
    child.error = Some(error);
    1
}

/// It may be killed at any point, so it only makes system calls, and neither allocates nor locks.
fn execute(spawn: &Spawn, argv: &[*const c_char]) -> io::Result<Infallible> {
    let [stdin, stdout, stderr] = &spawn.stdio;
    dup2_stdin(stdin)?;
    dup2_stdout(stdout)?;
    dup2_stderr(stderr)?;
    // A `struct sigaction` of zeros is SIG_DFL. Only the raw system call can reset the two signals
    // that glibc reserves, which its `posix_spawn` leaves ignored.
    let default = [0u64; 4];
    for signal in (1..=LAST_SIGNAL).filter(|&s| s != libc::SIGKILL && s != libc::SIGSTOP) {
        // SAFETY: `default` is as large as the kernel's struct, and installs no handler.
        check(unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, &default, ptr::null::<u8>(), 8usize)
        })?;
    }
    for &(resource, soft) in &spawn.soft_limits {
        let (_, hard) = getrlimit(resource)?;
        setrlimit(resource, soft.min(hard), hard)?;
    }
    setsid()?;
    if spawn.has_terminal {
        rustix::process::ioctl_tiocsctty(stdin)?;
    }
    SigSet::empty().thread_set_mask()?;
    // SAFETY: `argv` is a list of C strings that ends with null, and has at least one.
    unsafe { libc::execvp(argv[0], argv.as_ptr()) };
    Err(io::Error::last_os_error())
}
