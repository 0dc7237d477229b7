//! Init's life while the command runs.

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

use crate::containerizer::{Order, Report, report::Channel};

/// Returns when no other process is left, or the executor is gone.
pub fn supervise(command: Pid, channel: &Channel) -> io::Result<()> {
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
    let mut command = Some(command);
    while reap(&mut command, channel)? {
        let mut ready =
            [signals.as_fd(), channel.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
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
        match channel.receive() {
            Ok(Some((Order::Terminate, _))) => {
                let everyone = Pid::from_raw(-1);
                send(everyone, Signal::SIGTERM);
                // A stopped process could not act on it.
                send(everyone, Signal::SIGCONT);
            }
            Ok(None) => break,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// It can fail only because nobody is left to receive it.
fn send(to: Pid, signal: Signal) {
    kill(to, signal).ok();
}

/// Collects every child that has ended, and says whether any remains.
fn reap(command: &mut Option<Pid>, channel: &Channel) -> io::Result<bool> {
    loop {
        let (pid, status) = match wait(WaitOptions::NOHANG) {
            Ok(Some(ended)) => ended,
            Ok(None) => return Ok(true),
            Err(rustix::io::Errno::CHILD) => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        let exited = status.exit_status().map(|code| Report::Exited { code });
        let end = exited.or(status.terminating_signal().map(|signal| Report::Signalled { signal }));
        if let Some(end) = end
            && command.take_if(|command| command.as_raw() == pid.as_raw_pid()).is_some()
        {
            channel.send(&end, None)?;
        }
    }
}
