//! Init's life while the command runs.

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

/// The commands of `berth exec`, each with its own channel.
type Guests = BTreeMap<Pid, Channel>;

/// Returns when no other process is left, or the executor is gone.
pub fn supervise(command: Pid, process: &Process, channel: &Channel) -> io::Result<()> {
    let signals =
        SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let (mut command, mut guests) = (Some(command), Guests::new());
    while reap(&mut command, &mut guests, channel)? {
        let watched =
            [signals.as_fd(), channel.as_fd()].into_iter().chain(guests.values().map(AsFd::as_fd));
        let mut ready: Vec<PollFd<'_>> =
            watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut ready, PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        while let Some(info) = signals.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32).ok();
            if let Some((command, signal)) = command.zip(signal.filter(|s| *s != Signal::SIGCHLD)) {
                send(command, signal);
            }
        }
        for (left, _) in
            guests.extract_if(.., |_, channel| matches!(channel.receive::<()>(), Ok(None)))
        {
            send(Pid::from_raw(-left.as_raw()), Signal::SIGKILL);
        }
        match channel.receive() {
            Ok(Some((Order::Terminate, _))) => {
                let everyone = Pid::from_raw(-1);
                send(everyone, Signal::SIGTERM);
                // A stopped process could not act on it.
                send(everyone, Signal::SIGCONT);
            }
            Ok(Some((Order::Admit, own))) => {
                guests.extend(own.and_then(|own| admit(Channel(own), process)))
            }
            Ok(None) => break,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// As init's child, a guest has the task's whole fence, and no privileged process ever enters it.
fn admit(channel: Channel, task: &Process) -> Option<(Pid, Channel)> {
    let guest =
        ExecCommand::receive(&channel).context(|| "read the command").map_err(NotStarted::from);
    let started = guest.and_then(|ExecCommand { command, environment, terminal }| {
        let mut process = Process { command, terminal, ..task.clone() };
        process.environment.extend(environment);
        command::start(&process, None, &channel)
    });
    let pid = started.map_err(|not_started| not_started.report(&channel)).ok()?;
    Some((pid, channel))
}

/// It can fail only because nobody is left to receive it.
fn send(to: Pid, signal: Signal) {
    kill(to, signal).ok();
}

/// Collects every child that has ended, and says whether any remains.
fn reap(command: &mut Option<Pid>, guests: &mut Guests, channel: &Channel) -> io::Result<bool> {
    loop {
        let (pid, status) = match wait(WaitOptions::NOHANG) {
            Ok(Some(ended)) => ended,
            Ok(None) => return Ok(true),
            Err(rustix::io::Errno::CHILD) => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        let exited = status.exit_status().map(|code| Report::Exited { code });
        let end = exited.or(status.terminating_signal().map(|signal| Report::Signalled { signal }));
        let (Some(end), pid) = (end, Pid::from_raw(pid.as_raw_pid())) else { continue };
        if command.take_if(|command| *command == pid).is_some() {
            channel.send(&end, None)?;
        } else if let Some(guest) = guests.remove(&pid) {
            // Its caller may have left.
            guest.send(&end, None).ok();
        }
    }
}
