//! The spawner is a small process that forks each executor. A launch then needs no `execve`, and
//! under systemd no move between cgroups, which is slow because the kernel waits for every CPU.

use std::{
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixListener,
    },
    path::PathBuf,
};

use nix::sys::{
    prctl::set_name,
    signal::{SigSet, Signal},
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    stdio::{dup2_stderr, dup2_stdin},
};
use serde::de::DeserializeOwned;

use crate::{
    containerizer::{self, Channel},
    spool, sys,
};

/// What a newly forked executor inherits.
pub struct ForkedExecutor {
    pub dir: PathBuf,
    /// The agent has bound it, and may have connected already.
    pub listener: UnixListener,
    /// A socket pair with the agent that asked for this executor. Nothing more is sent on it: each
    /// side sees it close when the other exits.
    pub agent_channel: Channel,
}

/// Reads requests from standard input. Each has an attempt's directory and a socket, on which the
/// agent will send the executor's listener. Returns `Some` in each new executor. Returns `None` in
/// the spawner once the agent has gone, and in a fork whose launch the agent has given up.
pub fn fork_on_demand(executor_cgroups: &[PathBuf]) -> io::Result<Option<ForkedExecutor>> {
    sys::close_inherited_descriptors()?;
    let requests = Channel(io::stdin().as_fd().try_clone_to_owned()?);
    dup2_stdin(File::open("/dev/null")?)?;
    set_name(c"berth-spawner")?;
    let mut has_joined_cgroups = false;
    loop {
        let Some((dir, Some(agent_channel))) = wait_for::<PathBuf>(&requests)? else {
            return Ok(None);
        };
        let joined = if has_joined_cgroups {
            Ok(())
        } else {
            containerizer::join_executors(executor_cgroups)
        };
        has_joined_cgroups = joined.is_ok();
        // `pkill berth` is meant for the daemons. A task is ended by `berth kill`.
        let ignored = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
        match joined.map_err(io::Error::from).and_then(|()| sys::fork_detached(ignored)) {
            Ok(sys::ForkResult::Child) => {
                drop(requests);
                return set_up_executor(dir, Channel(agent_channel));
            }
            Ok(sys::ForkResult::Parent) => {}
            // The agent finds the listener closed, and tries once more. By then the log exists.
            Err(error) => {
                let log = File::options().append(true).open(dir.join(spool::LOG));
                log.and_then(|mut log| writeln!(log, "it could not start: {error}")).ok();
            }
        }
    }
}

fn set_up_executor(dir: PathBuf, agent_channel: Channel) -> io::Result<Option<ForkedExecutor>> {
    set_name(c"berth-executor")?;
    rustix::process::setpgid(None, None)?;
    let Some(((), Some(listener))) = wait_for::<()>(&agent_channel)? else { return Ok(None) };
    dup2_stderr(fs_err::File::options().append(true).create(true).open(dir.join(spool::LOG))?)?;
    Ok(Some(ForkedExecutor { dir, listener: listener.into(), agent_channel }))
}

fn wait_for<T: DeserializeOwned>(channel: &Channel) -> io::Result<Option<(T, Option<OwnedFd>)>> {
    retry_on_intr(|| poll(&mut [PollFd::new(channel, PollFlags::IN)], None))?;
    channel.receive()
}
