//! The signals at which `run` and `exec` end what they have started.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    /// Never under `nohup`.
    hangup: Option<Signal>,
}

impl Signals {
    pub fn new(heeds_hangup: bool) -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (heeds_hangup && !ignores_hangup()?)
                .then(|| signal(SignalKind::hangup()))
                .transpose()?,
        })
    }

    pub async fn next(&mut self) -> u8 {
        let hangup = async { self.hangup.as_mut()?.recv().await };
        tokio::select! {
            _ = self.interrupt.recv() => libc::SIGINT as u8,
            _ = self.terminate.recv() => libc::SIGTERM as u8,
            Some(()) = hangup => libc::SIGHUP as u8,
        }
    }
}

fn ignores_hangup() -> Result<bool> {
    use procfs_core::{FromRead, process::Status};
    Ok(Status::from_file("/proc/self/status")?.sigign & 1 << (libc::SIGHUP - 1) != 0)
}
