//! The two clocks: wall time for records, and monotonic time for waits.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

/// Wall time, in milliseconds since the Unix epoch. It can step either way, so no wait uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64);

impl Time {
    /// The state machines never call this. They are told the time.
    pub fn now() -> Self {
        Self(jiff::Timestamp::now().as_millisecond())
    }

    pub fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as i64))
    }

    pub fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis() as i64))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

/// Monotonic time, in milliseconds from an arbitrary start. It means nothing to another process, so
/// it is never stored or sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MonotonicTime(pub i64);

impl MonotonicTime {
    pub fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as i64))
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

/// One reading of both clocks, which is what a state machine is given with each event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    pub wall: Time,
    pub monotonic: MonotonicTime,
}

impl Now {
    pub fn read() -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self { wall: Time::now(), monotonic: MonotonicTime::default().plus(START.elapsed()) }
    }

    /// How many milliseconds the wall clock has gained on the monotonic one. Negative if it has lost.
    pub fn wall_step_since(self, earlier: Self) -> i64 {
        let elapsed = self.monotonic.0.saturating_sub(earlier.monotonic.0);
        self.wall.0.saturating_sub(earlier.wall.0).saturating_sub(elapsed)
    }

    /// Where a stored or received wall time lies on the monotonic clock, as the clocks now stand.
    pub fn to_monotonic(self, time: Time) -> MonotonicTime {
        MonotonicTime(self.monotonic.0.saturating_add(time.0.saturating_sub(self.wall.0)))
    }
}
