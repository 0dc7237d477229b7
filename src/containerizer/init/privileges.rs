//! Changes init from root to the task's user, irreversibly.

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

/// The capabilities of a task that runs as root: enough to install files and to change user.
/// SYS_ADMIN and MKNOD would defeat the device rules, SYS_PTRACE would give control of init, and
/// DAC_READ_SEARCH would open hidden files by handle.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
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
    let kept = if user.uid == 0 { ROOT_CAPABILITIES } else { CapabilitySet::empty() };
    umask(Mode::from_bits_truncate(process.spec.umask));
    if let Some(wanted) = process.spec.open_files {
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

/// The user chooses `wanted`, so it is capped at the hard limit that init has inherited.
fn limit_open_files(wanted: OpenFiles) -> nix::Result<()> {
    let (_, own_hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let hard = wanted.hard.min(own_hard);
    setrlimit(Resource::RLIMIT_NOFILE, wanted.soft.min(hard), hard)
}

/// Raises the limit on locked memory, since NCCL pins its buffers. Without CAP_SYS_RESOURCE it can
/// go only as far as the inherited hard limit.
fn allow_locked_memory() -> nix::Result<()> {
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY).or_else(|_| {
        let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard)
    })
}

/// Removes every capability but `kept` from the bounding set.
fn bound_capabilities(kept: CapabilitySet) -> io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !kept.contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // This kernel has no capability with so high a number.
            Err(rustix::io::Errno::INVAL) => break,
            removed => removed?,
        }
    }
    Ok(())
}

fn become_user(user: &User) -> nix::Result<()> {
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
    unistd::setgroups(&groups)?;
    unistd::setresgid(gid, gid, gid)?;
    unistd::setresuid(uid, uid, uid)
}

/// Drops every capability but `kept`, for this thread and for those that it starts later.
pub fn keep_capabilities(kept: CapabilitySet) -> io::Result<()> {
    let kept = kept & thread::capabilities(None)?.permitted;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
