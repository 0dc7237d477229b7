//! PID 1 of a container. It completes the isolation from inside, drops its privileges, starts the
//! user's command, and then reaps children and forwards signals.

mod bind_mounts;
mod command;
mod driver;
mod exec;
mod filesystem;
mod image_permissions;
mod mounts;
mod pids;
mod privileges;
mod reaper;
mod rootfs_setup;
mod seccomp;
mod socket;
mod stop;
mod terminal;

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::SigSet,
};

pub use self::{
    bind_mounts::read_only_copy, mounts::build_dev, pids::command_pid,
    privileges::keep_capabilities, terminal::resize as resize_terminal,
};
use super::{Error, Plan, Step, channel::Channel, error::Context};

/// The only descriptors that init inherits from the executor.
pub struct Handles {
    pub channel: Channel,
    /// The private `/dev`, not yet attached.
    pub dev: OwnedFd,
    pub stdio: [OwnedFd; 3],
}

impl Handles {
    pub fn descriptors(&self) -> Vec<RawFd> {
        let files = self.stdio.iter().chain([&self.dev]).map(AsRawFd::as_raw_fd);
        files.chain([self.channel.as_fd().as_raw_fd()]).collect()
    }
}

/// Returns init's own exit code. The command's is sent to the executor as a `Report`.
pub fn run(
    plan: &mut Plan,
    command_pid: Option<u64>,
    Handles { channel, dev, stdio }: Handles,
) -> i32 {
    if let Some(pid) = command_pid {
        pids::set_next(pid);
    }
    let started = enter_fence(plan, dev, &channel)
        .and_then(|()| command::prepare(plan, &channel))
        .map_err(command::NotStarted::from)
        .and_then(|()| command::start_task(&plan.process, stdio, &channel));
    let supervised = match started {
        Ok(command) => reaper::supervise(command, &plan.process, &channel),
        Err(not_started) => not_started.report(&channel),
    };
    i32::from(supervised.is_err())
}

fn enter_fence(plan: &Plan, dev: OwnedFd, channel: &Channel) -> Result<(), Error> {
    plan.cgroups.join_v1()?;
    plan.cpusets.join(&plan.cgroups).context(|| "move to the task's CPUs")?;
    // This follows the join, so that the task's own cgroups become the root of its namespace.
    unshare(CloneFlags::CLONE_NEWCGROUP).context(|| "make a cgroup namespace")?;
    nix::unistd::setsid().context(|| "leave the agent's terminal")?;
    SigSet::all().thread_block().context(|| "block signals")?;
    nix::sys::prctl::set_name(c"init").context(|| "name init")?;
    raise_oom_score(plan.oom_score).context(|| "set the OOM score")?;
    command::begin(Step::Mounts, channel)?;
    filesystem::build(plan, dev, channel)?;
    privileges::drop_to(&plan.process)?;
    seccomp::install(plan.process.spec.nested).context(|| "install the seccomp filter")
}

/// Never goes below the inherited score, since lowering it may need CAP_SYS_RESOURCE.
fn raise_oom_score(wanted: i32) -> std::io::Result<()> {
    const FILE: &str = "/proc/self/oom_score_adj";
    let own: i32 = fs_err::read_to_string(FILE)?.trim().parse().map_err(std::io::Error::other)?;
    fs_err::write(FILE, wanted.max(own).to_string())
}
