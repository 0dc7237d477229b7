//! Runs the command of a `berth exec`, under a fork of init. Starting a program can hang on a dead
//! file server, and init itself must stay free to signal and reap.
//!
//! The fork has all of the task's isolation, so no privileged process ever enters the container.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use nix::sched::CloneFlags;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    process::{Pid, PidfdFlags, Signal, WaitOptions, kill_process_group, pidfd_open, waitpid},
};

use super::command::{self, NotStarted};
use crate::{
    containerizer::{Channel, ExecCommand, Report, error::Context, plan::Process},
    sys,
};

/// `session` has the [`ExecCommand`] waiting, and gets the reports on it.
pub fn spawn(session: &Channel, task: &Process) {
    let keep = [session.as_fd().as_raw_fd()];
    let body = || i32::from(run(session, task).is_err());
    let forked = sys::clone_namespaced(CloneFlags::empty(), None, &keep, body);
    if let Err(error) = forked.context(|| "start a process") {
        // The client may have disconnected.
        NotStarted::from(error).report(session).ok();
    }
}

fn run(session: &Channel, task: &Process) -> io::Result<()> {
    let pid = match start(session, task) {
        Ok(pid) => Pid::from_raw(pid.as_raw()).ok_or(io::ErrorKind::InvalidData)?,
        Err(not_started) => return not_started.report(session),
    };
    let exit = pidfd_open(pid, PidfdFlags::empty())?;
    let mut watched = [PollFd::new(&exit, PollFlags::IN), PollFd::new(session, PollFlags::IN)];
    retry_on_intr(|| poll(&mut watched, None))?;
    // The executor sends nothing more, so a readable session is a closed one.
    if !watched[1].revents().is_empty() {
        return Ok(kill_process_group(pid, Signal::KILL)?);
    }
    let ended = retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?;
    match ended.and_then(|(_, status)| Report::of_end(status)) {
        Some(report) => session.send(&report, None),
        None => Ok(()),
    }
}

fn start(session: &Channel, task: &Process) -> Result<nix::unistd::Pid, NotStarted> {
    let ExecCommand { command, environment, terminal } =
        ExecCommand::receive(session).context(|| "read the command")?;
    let mut process = task.clone();
    process.spec.command = command;
    process.spec.terminal = terminal;
    process.spec.environment.extend(environment);
    command::start(&process, None, session)
}
