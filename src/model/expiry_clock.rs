//! The time by which old records are deleted. A clock that is briefly wrong must not delete them
//! all, so this believes a jump forward only once that has lasted.

use std::time::Duration;

use super::{MonotonicTime, Now, Time};

/// A wall clock that is ahead by less than this is believed at once.
const TOLERANCE: Duration = Duration::from_secs(60);
/// Longer than NTP or an operator usually takes to put a clock right.
const CONFIRMATION_TIME: Duration = Duration::from_secs(3600);

pub struct ExpiryClock {
    /// The last reading that was believed.
    trusted: Now,
    /// Since when the wall clock has been ahead.
    ahead_since: Option<MonotonicTime>,
}

impl ExpiryClock {
    /// The clock may be wrong from the start, and the latest records may have been made by it. So
    /// this counts on from an older record. `newest_before` gives the time of the newest before a time.
    pub fn new(now: Now, newest_before: impl FnOnce(Time) -> Option<Time>) -> Self {
        let wall = newest_before(now.wall.minus(CONFIRMATION_TIME)).unwrap_or(now.wall);
        Self { trusted: Now { wall, ..now }, ahead_since: None }
    }

    pub fn read(&mut self, now: Now) -> Time {
        let expected = self.trusted.wall.plus(now.monotonic.since(self.trusted.monotonic));
        if now.wall > expected.plus(TOLERANCE) {
            let since = *self.ahead_since.get_or_insert(now.monotonic);
            if now.monotonic.since(since) < CONFIRMATION_TIME {
                return expected;
            }
        }
        self.ahead_since = None;
        self.trusted = now;
        now.wall
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;
    const YEAR: i64 = 365 * 24 * HOUR;

    fn at(monotonic: i64, wall: i64) -> Now {
        Now { wall: Time(wall), monotonic: MonotonicTime(monotonic) }
    }

    #[test]
    fn a_jump_forward_is_believed_only_after_it_has_lasted_an_hour() {
        let mut clock = ExpiryClock::new(at(0, 5), |_| None);
        assert_eq!(clock.read(at(10, YEAR)), Time(15));
        assert_eq!(clock.read(at(HOUR, 5 + HOUR)), Time(5 + HOUR));
        assert_eq!(clock.read(at(2 * HOUR, YEAR)), Time(5 + 2 * HOUR));
        assert_eq!(clock.read(at(3 * HOUR, YEAR + HOUR)), Time(YEAR + HOUR));
    }

    #[test]
    fn a_clock_that_is_ahead_at_the_start_is_not_believed_either() {
        let newest_before = |time| [Time(7), Time(YEAR - 1)].into_iter().rfind(|&t| t < time);
        assert_eq!(ExpiryClock::new(at(0, YEAR), newest_before).read(at(1, YEAR)), Time(8));
    }
}
