//! Turns init from root into the task's user, for good.

use std::io;

use nix::{
    sys::{
        prctl,
        resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit},
        signal::Signal,
        stat::{Mode, umask},
    },
    unistd::{self, Gid, Uid},
};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::{
    containerizer::{Error, error::Context, plan::Process},
    model::{OpenFiles, User},
};

/// Enough to own and install files and to change user. SYS_ADMIN and MKNOD would open the fence,
/// SYS_PTRACE would reach init, and DAC_READ_SEARCH would open hidden files by handle.
const ROOT_KEEPS: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::AUDIT_WRITE);

pub fn drop_to(process: &Process) -> Result<(), Error> {
    let user = &process.user;
    let kept = if user.uid == 0 { ROOT_KEEPS } else { CapabilitySet::empty() };
    umask(Mode::from_bits_truncate(process.umask));
    if let Some(wanted) = process.open_files {
        limit_open_files(wanted).context(|| "set the limit on open files")?;
    }
    allow_locked_memory().context(|| "set the limit on locked memory")?;
    bound_capabilities(kept).context(|| "bound capabilities")?;
    become_user(user).context(|| format!("become the user {}", user.name))?;
    keep_capabilities(kept).context(|| "drop capabilities")?;
    prctl::set_no_new_privs().context(|| "set no_new_privs")?;
    // These two come last, because changing user resets them.
    prctl::set_dumpable(false).context(|| "forbid tracing init")?;
    prctl::set_pdeathsig(Signal::SIGKILL).context(|| "tie init to the executor")
}

/// The request comes from the user, so it is never let past our own hard limit.
fn limit_open_files(wanted: OpenFiles) -> nix::Result<()> {
    let hard = wanted.hard.min(getrlimit(Resource::RLIMIT_NOFILE)?.1);
    setrlimit(Resource::RLIMIT_NOFILE, wanted.soft.min(hard), hard)
}

/// NCCL pins its buffers. Without CAP_SYS_RESOURCE, our own hard limit is the most there is.
fn allow_locked_memory() -> nix::Result<()> {
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY).or_else(|_| {
        let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard)
    })
}

fn bound_capabilities(kept: CapabilitySet) -> io::Result<()> {
    let each = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in each.filter(|capability| !kept.contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel has.
            Err(rustix::io::Errno::INVAL) => break,
            removed => removed?,
        }
    }
    Ok(())
}

fn become_user(user: &User) -> nix::Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    unistd::setgroups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    unistd::setresgid(gid, gid, gid)?;
    unistd::setresuid(uid, uid, uid)
}

/// Gives up every other capability of this thread, and of those that it starts.
pub fn keep_capabilities(kept: CapabilitySet) -> io::Result<()> {
    let kept = kept & thread::capabilities(None)?.permitted;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
