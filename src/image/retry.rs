//! Tries a request again after a fault that may pass, within bounds, since the task holds its GPUs.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use super::progress::Progress;
use crate::model::units::format_duration;

/// Each pause is twice the last, up to `LONGEST_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// The sum of the pauses, with no byte gained, after which each kind of fault is final. A registry
/// that has never answered is more likely misspelled than down.
const MAX_WAIT_UNREACHABLE: Duration = Duration::from_secs(4);
const MAX_WAIT: Duration = Duration::from_secs(60);
const MAX_WAIT_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The first connection failed.
    Unreachable,
    /// A later one did.
    Broken,
    /// The answer was 408, 429 or 5xx.
    Busy { retry_after: Option<Duration> },
}

/// What an `io::Error` has in it if trying again may help.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Transient {
    pub fault: Fault,
    pub message: String,
}

impl Transient {
    fn fault_of(error: &io::Error) -> Option<Fault> {
        Some(error.get_ref()?.downcast_ref::<Self>()?.fault)
    }

    pub fn is(error: &io::Error) -> bool {
        Self::fault_of(error).is_some()
    }
}

impl From<Transient> for io::Error {
    fn from(transient: Transient) -> Self {
        Self::other(transient)
    }
}

pub struct Retry<'a> {
    pub progress: &'a Progress,
    /// When the agent's `--pull-timeout` ends the pull.
    pub deadline: Instant,
    /// Another source has the image too, so waiting for this one is not worth it.
    pub has_fallback: bool,
}

impl Retry<'_> {
    /// `work` sets its argument when it has come further, which earns it the whole wait again.
    pub fn run<T>(&self, mut work: impl FnMut(&mut bool) -> io::Result<T>) -> io::Result<T> {
        let mut backoff = Backoff::default();
        loop {
            let mut has_gained = false;
            let error = match work(&mut has_gained) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let Some(fault) = Transient::fault_of(&error) else { return Err(error) };
            if has_gained {
                backoff = Backoff::default();
            } else if self.has_fallback {
                return Err(error);
            }
            let give_up = |why: &str| io::Error::other(format!("{error}\n  note: {why}"));
            let pause = backoff.next_pause(fault).map_err(|why| give_up(&why))?;
            if Instant::now() + pause >= self.deadline {
                return Err(give_up("the next try would be past the agent's --pull-timeout"));
            }
            match fault {
                Fault::Busy { .. } => self.progress.wait_for_registry(pause),
                Fault::Unreachable | Fault::Broken => thread::sleep(pause),
            }
        }
    }
}

#[derive(Default)]
struct Backoff {
    failures: u32,
    /// The sum of the pauses that the registry has asked for.
    asked: Duration,
    /// The sum of the others.
    guessed: Duration,
}

impl Backoff {
    /// The error says why it is time to give up.
    fn next_pause(&mut self, fault: Fault) -> Result<Duration, String> {
        let pause =
            LONGEST_PAUSE.min(FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.failures)));
        self.failures += 1;
        if let Fault::Busy { retry_after: Some(asked) } = fault {
            let pause = pause.max(asked);
            self.asked = self.asked.saturating_add(pause);
            if self.asked > MAX_WAIT_RETRY_AFTER {
                return Err(format!(
                    "it asks for a wait of {}, and a pull waits {} in all",
                    format_duration(asked),
                    format_duration(MAX_WAIT_RETRY_AFTER)
                ));
            }
            return Ok(pause);
        }
        self.guessed += pause;
        let limit =
            if matches!(fault, Fault::Unreachable) { MAX_WAIT_UNREACHABLE } else { MAX_WAIT };
        if self.guessed > limit {
            return Err(format!("it was tried {} times", self.failures));
        }
        Ok(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_is_waited_for_up_to_its_bound() {
        let busy = |seconds| Fault::Busy { retry_after: Some(Duration::from_secs(seconds)) };
        for (fault, seconds) in [
            (Fault::Unreachable, 3.75),
            (Fault::Broken, 55.75),
            (Fault::Busy { retry_after: None }, 55.75),
            (busy(0), 295.75),
            (busy(100), 300.0),
            (busy(u64::MAX), 0.0),
        ] {
            let mut backoff = Backoff::default();
            let waited: Duration = std::iter::from_fn(|| backoff.next_pause(fault).ok()).sum();
            assert_eq!(waited.as_secs_f64(), seconds, "{fault:?}");
        }
    }
}
