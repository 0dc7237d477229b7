//! The signals at which `run` and `exec` end what they have started.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// A SIGINT this soon after another is not a second Ctrl-C: `timeout` signals its child, and then
/// the whole process group.
const DUPLICATE_INTERRUPT_WINDOW: Duration = Duration::from_millis(200);

pub struct Signals {
    interrupt: Signal,
    last_interrupt: Option<Instant>,
    terminate: Signal,
    /// `None` under `nohup`, or if the caller does not handle SIGHUP.
    hangup: Option<Signal>,
}

impl Signals {
    pub fn new(handles_hangup: bool) -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            last_interrupt: None,
            terminate: signal(SignalKind::terminate())?,
            hangup: (handles_hangup && !ignores_hangup()?)
                .then(|| signal(SignalKind::hangup()))
                .transpose()?,
        })
    }

    /// Waits for a signal, and returns its number.
    pub async fn next(&mut self) -> u8 {
        let hangup = async { self.hangup.as_mut()?.recv().await };
        let interrupt = async {
            self.interrupt.recv().await;
            while is_duplicate(&mut self.last_interrupt, Instant::now()) {
                self.interrupt.recv().await;
            }
        };
        tokio::select! {
            () = interrupt => libc::SIGINT as u8,
            _ = self.terminate.recv() => libc::SIGTERM as u8,
            Some(()) = hangup => libc::SIGHUP as u8,
        }
    }
}

fn is_duplicate(last: &mut Option<Instant>, now: Instant) -> bool {
    let is_duplicate = last.is_some_and(|last| now < last + DUPLICATE_INTERRUPT_WINDOW);
    if !is_duplicate {
        *last = Some(now);
    }
    is_duplicate
}

fn ignores_hangup() -> Result<bool> {
    use procfs_core::{FromRead, process::Status};
    Ok(Status::from_file("/proc/self/status")?.sigign & 1 << (libc::SIGHUP - 1) != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupt_sent_twice_counts_once_and_a_held_key_still_counts_again() {
        let start = Instant::now();
        let mut last = None;
        let duplicates = [0, 1, 150, 210, 211]
            .map(|ms| is_duplicate(&mut last, start + Duration::from_millis(ms)));
        assert_eq!(duplicates, [false, true, true, false, true]);
    }
}
