//! Runs the command of a `berth exec`, under a fork of init. Starting a program can hang on a dead
//! file server, and init itself must stay free to signal and reap.
//!
//! The fork has all of the task's isolation, so no privileged process ever enters the container.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use nix::{
    sched::CloneFlags,
    sys::{
        signal::SIGTERM,
        signalfd::{SfdFlags, SignalFd},
    },
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    process::{
        Pid, PidfdFlags, Signal, WaitOptions, kill_process, kill_process_group, pidfd_open, waitpid,
    },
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
    let mut sent_to_command = Vec::new();
    while is_session_next(&exit, session)? {
        let Some((number, _)) = session.receive::<i32>()? else {
            return Ok(kill_process_group(pid, Signal::KILL)?);
        };
        match Signal::from_named_raw(number) {
            // A terminal sends the first two to the whole group, and shells rely on that.
            Some(signal @ (Signal::INT | Signal::HUP | Signal::KILL)) => {
                kill_process_group(pid, signal).ok();
            }
            Some(Signal::TERM) if has_task_been_terminated() => {}
            // A trainer that saves its state on a signal needs its workers to live.
            Some(signal) => {
                kill_process(pid, signal).ok();
                sent_to_command.push(signal);
            }
            None => {}
        }
    }
    let ended = retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?;
    let Some((_, status)) = ended else { return Ok(()) };
    // A command that dies of a signal has not passed it on, as when it is a shell script.
    let fatal = status.terminating_signal().and_then(Signal::from_named_raw);
    if let Some(signal) = fatal.filter(|signal| sent_to_command.contains(signal)) {
        kill_process_group(pid, signal).ok();
    }
    Report::of_end(status).map_or(Ok(()), |report| session.send(&report, None))
}

/// Stopping a task sends SIGTERM to its ranks, and to a step's client in there, which passes it on.
/// A second one could interrupt a rank that saves its state. This process gets SIGTERM whenever the
/// ranks do, and has it blocked, so it is still pending.
fn has_task_been_terminated() -> bool {
    let pending = SignalFd::with_flags(&SIGTERM.into(), SfdFlags::SFD_NONBLOCK);
    matches!(pending.and_then(|pending| pending.read_signal()), Ok(Some(_)))
}

/// Waits until the command has exited, or `session` has a message or has closed.
fn is_session_next(exit: &OwnedFd, session: &Channel) -> io::Result<bool> {
    let mut watched = [PollFd::new(exit, PollFlags::IN), PollFd::new(session, PollFlags::IN)];
    retry_on_intr(|| poll(&mut watched, None))?;
    Ok(!watched[1].revents().is_empty())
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
