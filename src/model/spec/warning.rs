//! `--warn`: a signal that tells a command that it will soon be stopped.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::model::{
    pb,
    wire::{decode_duration, encode_duration},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    /// How long before the time limit.
    pub before: Duration,
}

impl Warning {
    /// `None` unless it is a signal that a program can catch.
    pub fn catchable_signal(self) -> Option<Signal> {
        let signal = Signal::try_from(self.signal).ok();
        signal.filter(|signal| !matches!(signal, Signal::SIGKILL | Signal::SIGSTOP))
    }
}

impl From<Warning> for pb::Warning {
    fn from(Warning { signal, before }: Warning) -> Self {
        Self { signal, before_ms: encode_duration(before) }
    }
}

impl From<pb::Warning> for Warning {
    fn from(pb::Warning { signal, before_ms }: pb::Warning) -> Self {
        Self { signal, before: decode_duration(before_ms) }
    }
}
