//! Init's main loop while the command runs: it reaps children, forwards signals, and starts the
//! commands of `berth exec`.

use std::{io, os::fd::AsFd};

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

use super::{
    exec, socket,
    stop::{self, Stop},
};
use crate::containerizer::{Channel, Order, Report, plan::Process};

/// Returns when no other process is left in the container, or the executor is gone. An idle task has
/// no `command`, and lasts until it is stopped. `command` also becomes `None` once it is reaped.
pub fn supervise(mut command: Option<Pid>, process: &Process, channel: &Channel) -> io::Result<()> {
    let signals =
        SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let mut is_idling = command.is_none();
    let mut stop = Stop::default();
    while reap(&mut command, channel)? || is_idling {
        stop.proceed(command.is_none());
        wait_for_event(&signals, channel, &stop)?;
        forward_signals(&signals, command)?;
        match channel.receive() {
            Ok(Some((Order::Stop, _))) => {
                is_idling = false;
                stop = Stop::begin(process.spec.stop, command);
            }
            Ok(Some((Order::Signal { signal, to_everyone }, _))) => {
                let receiver = if to_everyone { Some(stop::EVERYONE) } else { command };
                if let Some((receiver, signal)) = receiver.zip(Signal::try_from(signal).ok()) {
                    // This fails only if there is no such process any more.
                    kill(receiver, signal).ok();
                }
            }
            Ok(Some((Order::StopWorkers, _))) => stop.terminate_workers(),
            Ok(Some((Order::Terminate, _))) => stop::terminate_everyone(),
            Ok(Some((Order::Exec, Some(session)))) => exec::spawn(&Channel(session), process),
            Ok(Some((Order::OpenSocket { is_ipv6 }, Some(reply)))) => {
                socket::open(is_ipv6, &Channel(reply))
            }
            Ok(Some((Order::Exec | Order::OpenSocket { .. }, None))) => {}
            Ok(None) => break,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Blocks until there is a signal or an order, or a process that `stop` waits for has ended.
fn wait_for_event(signals: &SignalFd, channel: &Channel, stop: &Stop) -> io::Result<()> {
    let watched = [signals.as_fd(), channel.as_fd()].into_iter().chain(stop.watched());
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
            // This fails only if the command has exited.
            kill(command, signal).ok();
        }
    }
    Ok(())
}

/// Reaps every child that has ended, and reports the command's end. Returns whether any child
/// remains.
fn reap(command: &mut Option<Pid>, channel: &Channel) -> io::Result<bool> {
    loop {
        let (pid, status) = match wait(WaitOptions::NOHANG) {
            Ok(Some(ended)) => ended,
            Ok(None) => return Ok(true),
            Err(rustix::io::Errno::CHILD) => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        if *command == Some(Pid::from_raw(pid.as_raw_pid()))
            && let Some(report) = Report::of_end(status)
        {
            *command = None;
            channel.send(&report, None)?;
        }
    }
}
