//! Init's main loop while the command runs: it reaps children, forwards signals, and starts the
//! commands of `berth exec`.

use std::{collections::BTreeMap, io, os::fd::AsFd};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::Pid,
};
use rustix::process::{WaitOptions, wait};

use super::command::{self, NotStarted};
use crate::containerizer::{Channel, ExecCommand, Order, Report, error::Context, plan::Process};

/// The running commands of `berth exec`, each with its own channel to the executor.
type ExecSessions = BTreeMap<Pid, Channel>;

/// Returns when no other process is left in the container, or the executor is gone.
pub fn supervise(command: Pid, process: &Process, channel: &Channel) -> io::Result<()> {
    let signals =
        SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    // It becomes `None` once the command has been reaped.
    let mut command = Some(command);
    let mut sessions = ExecSessions::new();
    while reap(&mut command, &mut sessions, channel)? {
        wait_for_event(&signals, channel, &sessions)?;
        forward_signals(&signals, command)?;
        kill_abandoned_sessions(&mut sessions);
        match channel.receive() {
            Ok(Some((Order::Terminate, _))) => {
                let everyone = Pid::from_raw(-1);
                send_signal(everyone, Signal::SIGTERM);
                // A stopped process cannot handle SIGTERM until it is continued.
                send_signal(everyone, Signal::SIGCONT);
            }
            Ok(Some((Order::Exec, Some(socket)))) => {
                let session = Channel(socket);
                match start_exec_command(&session, process) {
                    Ok(pid) => {
                        sessions.insert(pid, session);
                    }
                    Err(not_started) => {
                        not_started.report(&session).ok();
                    }
                }
            }
            Ok(Some((Order::Exec, None))) => {}
            Ok(None) => break,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Blocks until there is a signal, an order, or a closed session.
fn wait_for_event(
    signals: &SignalFd,
    channel: &Channel,
    sessions: &ExecSessions,
) -> io::Result<()> {
    let watched =
        [signals.as_fd(), channel.as_fd()].into_iter().chain(sessions.values().map(AsFd::as_fd));
    let mut poll_fds: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    match poll(&mut poll_fds, PollTimeout::NONE) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Passes each pending signal but SIGCHLD on to the command.
fn forward_signals(signals: &SignalFd, command: Option<Pid>) -> io::Result<()> {
    while let Some(info) = signals.read_signal()? {
        if let Ok(signal) = Signal::try_from(info.ssi_signo as i32)
            && signal != Signal::SIGCHLD
            && let Some(command) = command
        {
            send_signal(command, signal);
        }
    }
    Ok(())
}

/// Kills the process group of each `berth exec` command whose channel the executor has closed.
fn kill_abandoned_sessions(sessions: &mut ExecSessions) {
    let is_closed = |_: &Pid, session: &mut Channel| matches!(session.receive::<()>(), Ok(None));
    for (pid, _session) in sessions.extract_if(.., is_closed) {
        let process_group = Pid::from_raw(-pid.as_raw());
        send_signal(process_group, Signal::SIGKILL);
    }
}

/// The command is a child of init, so it has all of the task's isolation, and no privileged process
/// ever has to enter the container.
fn start_exec_command(session: &Channel, task: &Process) -> Result<Pid, NotStarted> {
    let ExecCommand { command, environment, terminal } =
        ExecCommand::receive(session).context(|| "read the command")?;
    let mut process = task.clone();
    process.spec.command = command;
    process.spec.terminal = terminal;
    process.spec.environment.extend(environment);
    command::start(&process, None, session)
}

/// An error is ignored: it can only mean that the receiver has exited.
fn send_signal(to: Pid, signal: Signal) {
    kill(to, signal).ok();
}

/// Reaps every child that has ended, and reports those that the executor waits for. Returns whether
/// any child remains.
fn reap(
    command: &mut Option<Pid>,
    sessions: &mut ExecSessions,
    channel: &Channel,
) -> io::Result<bool> {
    loop {
        let (pid, status) = match wait(WaitOptions::NOHANG) {
            Ok(Some(ended)) => ended,
            Ok(None) => return Ok(true),
            Err(rustix::io::Errno::CHILD) => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        let report = if let Some(code) = status.exit_status() {
            Report::Exited { code }
        } else if let Some(signal) = status.terminating_signal() {
            Report::Signalled { signal }
        } else {
            continue;
        };
        let pid = Pid::from_raw(pid.as_raw_pid());
        if *command == Some(pid) {
            *command = None;
            channel.send(&report, None)?;
        } else if let Some(session) = sessions.remove(&pid) {
            // The client may have disconnected.
            session.send(&report, None).ok();
        }
    }
}
