//! Process 1 of a container. It finishes the fence from inside, gives up its privileges, starts
//! the user's command, and then reaps and forwards signals.

mod access;
mod command;
mod driver;
mod furnishing;
mod mounts;
mod privileges;
mod reaper;
mod root;
mod seccomp;
mod terminal;
mod trees;

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::SigSet,
};

pub use self::{
    mounts::build_dev, privileges::keep_capabilities, terminal::resize as resize_terminal,
    trees::read_only_copy,
};
use super::{Error, Plan, Report, error::Context, report::Channel};

/// All that init inherits.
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

/// Gives init's exit code. What became of the command travels in reports.
pub fn run(plan: &Plan, Handles { channel, dev, stdio }: Handles) -> i32 {
    let started = enter_fence(plan, dev, &channel)
        .and_then(|()| command::enter_directory(plan, &channel))
        .map_err(command::NotStarted::from)
        .and_then(|()| command::start(&plan.process, Some(stdio), &channel));
    let supervised = match started {
        Ok(command) => reaper::supervise(command, &plan.process, &channel),
        Err(not_started) => not_started.report(&channel),
    };
    i32::from(supervised.is_err())
}

fn enter_fence(plan: &Plan, dev: OwnedFd, channel: &Channel) -> Result<(), Error> {
    plan.cgroups.join_v1()?;
    // Only now, so that the task's own cgroups are the root of what it sees.
    unshare(CloneFlags::CLONE_NEWCGROUP).context(|| "make a cgroup namespace")?;
    nix::unistd::setsid().context(|| "leave the agent's terminal")?;
    SigSet::all().thread_block().context(|| "block signals")?;
    nix::sys::prctl::set_name(c"init").context(|| "name init")?;
    raise_oom_score(plan.oom_score).context(|| "set the OOM score")?;
    root::build(plan, dev, channel)?;
    privileges::drop_to(&plan.process)?;
    seccomp::install().context(|| "install the seccomp filter")?;
    // This fails if the executor died before the parent-death signal was set.
    channel.send(&Report::Fenced, None).context(|| "reach the executor")
}

/// Never to below the agent's own, which may not be allowed.
fn raise_oom_score(wanted: i32) -> std::io::Result<()> {
    const FILE: &str = "/proc/self/oom_score_adj";
    let own: i32 = fs_err::read_to_string(FILE)?.trim().parse().map_err(std::io::Error::other)?;
    fs_err::write(FILE, wanted.max(own).to_string())
}
