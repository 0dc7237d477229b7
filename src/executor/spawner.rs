//! The process of which each executor is a fork. That spares a launch the start of a program, and
//! under systemd a move between cgroups, for which the kernel waits for every CPU.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::net::UnixListener},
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

use crate::{
    containerizer::{self, Channel},
    spool, sys,
};

/// What a new executor begins with.
pub struct Birth {
    pub dir: PathBuf,
    /// The agent has bound it, and may have connected already.
    pub listener: UnixListener,
    /// Closes when the agent that asked for this executor exits, and tells it of our own exit.
    pub tether: Channel,
}

/// Takes orders on standard input: each is an attempt's directory, with a tether on which its
/// listener waits. Returns in each new executor, and in the spawner once the agent has gone.
pub fn fork_on_demand(homes: &[PathBuf]) -> io::Result<Option<Birth>> {
    sys::close_inherited_descriptors()?;
    let orders = Channel(io::stdin().as_fd().try_clone_to_owned()?);
    dup2_stdin(File::open("/dev/null")?)?;
    set_name(c"berth-spawner")?;
    let mut is_home = false;
    loop {
        retry_on_intr(|| poll(&mut [PollFd::new(&orders, PollFlags::IN)], None))?;
        let Some((dir, Some(tether))) = orders.receive::<PathBuf>()? else { return Ok(None) };
        let joined = if is_home { Ok(()) } else { containerizer::join_executors(homes) };
        is_home = joined.is_ok();
        // `pkill berth` is meant for the daemons. A task is ended by `berth kill`.
        let ignored = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
        match joined.map_err(io::Error::from).and_then(|()| sys::fork_unwatched(ignored)) {
            Ok(sys::Side::Child) => return come_to_life(dir, Channel(tether)).map(Some),
            Ok(sys::Side::Parent) => {}
            // The agent finds the listener closed, and reads why.
            Err(error) => {
                std::fs::write(dir.join(spool::LOG), format!("it could not start: {error}")).ok();
            }
        }
    }
}

fn come_to_life(dir: PathBuf, tether: Channel) -> io::Result<Birth> {
    dup2_stderr(fs_err::File::create(dir.join(spool::LOG))?)?;
    rustix::process::setpgid(None, None)?;
    set_name(c"berth-executor")?;
    let listener = tether.receive::<()>()?.and_then(|((), listener)| listener);
    Ok(Birth { dir, listener: listener.ok_or(io::ErrorKind::UnexpectedEof)?.into(), tether })
}
