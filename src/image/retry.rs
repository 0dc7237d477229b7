//! Retries a request after a transient error, with exponential backoff. The total wait is limited,
//! because the task holds its GPUs meanwhile.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use super::progress::Progress;
use crate::model::units::format_duration;

/// The delay between tries doubles from the first of these to the second.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
/// The total delay without progress after which the first connection is given up. It is short,
/// since a registry that has never answered is more likely misspelled than down.
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(4);
/// The same for any later fault. `--pull-timeout` may end the pull before any of these three.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// The same for the delays that the registry asks for with `Retry-After`.
const RETRY_AFTER_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The first connection failed.
    Unreachable,
    /// A later connection failed or broke.
    Broken,
    /// The status was 408, 429 or 5xx.
    Busy { retry_after: Option<Duration> },
}

/// An error after which a retry may succeed. It travels inside an `io::Error`.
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
    /// This is a mirror, and its registry can be tried next, so do not wait for it to recover.
    pub has_fallback: bool,
}

impl Retry<'_> {
    /// Calls `work` until it succeeds or fails for good. It sets its argument to true when it has
    /// made progress, which resets the backoff.
    pub fn run<T>(&self, mut work: impl FnMut(&mut bool) -> io::Result<T>) -> io::Result<T> {
        let mut backoff = Backoff::default();
        loop {
            let mut made_progress = false;
            let error = match work(&mut made_progress) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let Some(fault) = Transient::fault_of(&error) else { return Err(error) };
            if made_progress {
                backoff = Backoff::default();
            } else if self.has_fallback {
                return Err(error);
            }
            let give_up = |why: &str| io::Error::other(format!("{error}\n  note: {why}"));
            let delay = backoff.next_delay(fault).map_err(|why| give_up(&why))?;
            if Instant::now() + delay >= self.deadline {
                return Err(give_up("the next try would be past the agent's --pull-timeout"));
            }
            match fault {
                Fault::Busy { .. } => self.progress.wait_for_registry(delay),
                Fault::Unreachable | Fault::Broken => thread::sleep(delay),
            }
        }
    }
}

#[derive(Default)]
struct Backoff {
    failures: u32,
    /// The sum of the delays that the registry has asked for.
    requested_total: Duration,
    /// The sum of the other delays.
    backoff_total: Duration,
}

impl Backoff {
    /// Returns the delay before the next try, or the reason to give up.
    fn next_delay(&mut self, fault: Fault) -> Result<Duration, String> {
        let delay =
            MAX_RETRY_DELAY.min(MIN_RETRY_DELAY.saturating_mul(2u32.saturating_pow(self.failures)));
        self.failures += 1;
        if let Fault::Busy { retry_after: Some(asked) } = fault {
            let delay = delay.max(asked);
            self.requested_total = self.requested_total.saturating_add(delay);
            if self.requested_total > RETRY_AFTER_TIMEOUT {
                return Err(format!(
                    "it asks for a wait of {}, and a pull waits {} in all",
                    format_duration(asked),
                    format_duration(RETRY_AFTER_TIMEOUT)
                ));
            }
            return Ok(delay);
        }
        self.backoff_total += delay;
        let limit =
            if matches!(fault, Fault::Unreachable) { UNREACHABLE_TIMEOUT } else { RETRY_TIMEOUT };
        if self.backoff_total > limit {
            return Err(format!("it was tried {} times", self.failures));
        }
        Ok(delay)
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
            let waited: Duration = std::iter::from_fn(|| backoff.next_delay(fault).ok()).sum();
            assert_eq!(waited.as_secs_f64(), seconds, "{fault:?}");
        }
    }
}
