//! The usage ledger: time by day, user and queue. It outlives the jobs that it counts.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Attempt, CPUS, GPUS, Job, MIG_PREFIX, RanWith, Time};

const DAY_MS: i64 = 86_400_000;

pub type Ledger = BTreeMap<LedgerKey, Charge>;

/// A day in UTC, counted from 1 January 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Day(pub i64);

impl Day {
    pub fn of(time: Time) -> Self {
        Self(time.0.div_euclid(DAY_MS))
    }

    pub fn start(self) -> Time {
        Time(self.0.saturating_mul(DAY_MS))
    }

    pub fn end(self) -> Time {
        Self(self.0 + 1).start()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LedgerKey {
    pub day: Day,
    pub user: String,
    pub queue: String,
}

/// The first four are seconds, times the number of GPUs or the share of one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Charge {
    pub granted_seconds: f64,
    /// The part of the granted time for which utilization is known.
    pub measured_seconds: f64,
    /// The measured time, times its utilization.
    pub busy_seconds: f64,
    /// MIG instances are counted here alone.
    pub mig_seconds: f64,
    /// Seconds times the CPUs that were asked for.
    pub cpu_seconds: f64,
    /// How many attempts were placed, and how long they had waited together.
    pub starts: f64,
    pub wait_seconds: f64,
}

impl Charge {
    pub fn add(&mut self, other: Self) {
        self.combine(other, |own, other| own + other);
    }

    pub fn subtract(&mut self, other: Self) {
        self.combine(other, |own, other| (own - other).max(0.0));
    }

    fn combine(&mut self, other: Self, with: fn(f64, f64) -> f64) {
        *self = Self {
            granted_seconds: with(self.granted_seconds, other.granted_seconds),
            measured_seconds: with(self.measured_seconds, other.measured_seconds),
            busy_seconds: with(self.busy_seconds, other.busy_seconds),
            mig_seconds: with(self.mig_seconds, other.mig_seconds),
            cpu_seconds: with(self.cpu_seconds, other.cpu_seconds),
            starts: with(self.starts, other.starts),
            wait_seconds: with(self.wait_seconds, other.wait_seconds),
        };
    }
}

/// The time of one attempt between `from` and `until`, day by day. One that never started has none.
pub fn charges(job: &Job, attempt: &Attempt, from: Time, until: Time) -> Vec<(LedgerKey, Charge)> {
    let (queue, resources) = match attempt.ran_with.as_deref() {
        Some(RanWith { queue, resources }) => (queue, resources),
        None => (&job.spec.queue, &job.spec.task.resources),
    };
    let gpus = resources.get(GPUS).thousandths() as f64 / 1000.0;
    let instances = resources.iter().filter(|(name, _)| name.starts_with(MIG_PREFIX)).count();
    if !attempt.started || until < from {
        return Vec::new();
    }
    // The store's first format has no time of placement.
    let placed = attempt.placed.max(job.status.submitted);
    let start = placed.max(from).min(until);
    let cpus = resources.get(CPUS).thousandths() as f64 / 1000.0;
    // The first release has not recorded the wait.
    let since_submission = (attempt.number == 1).then(|| placed.since(job.status.submitted));
    let wait = attempt.waited_ms.map(Duration::from_millis).or(since_submission);
    let utilization = attempt.usage.mean_gpu_utilization.map(|percent| f64::from(percent) / 100.0);
    let charge = |day: Day| {
        let seconds = until.min(day.end()).since(start.max(day.start())).as_secs_f64();
        let key = LedgerKey { day, user: job.user.name.clone(), queue: queue.clone() };
        let wait = wait.filter(|_| placed >= from && day == Day::of(start));
        let time = Charge {
            granted_seconds: gpus * seconds,
            measured_seconds: utilization.map_or(0.0, |_| gpus * seconds),
            busy_seconds: utilization.map_or(0.0, |busy| gpus * seconds * busy),
            mig_seconds: instances as f64 * seconds,
            cpu_seconds: cpus * seconds,
            starts: wait.map_or(0.0, |_| 1.0),
            wait_seconds: wait.unwrap_or_default().as_secs_f64(),
        };
        (key, time)
    };
    (Day::of(start).0..=Day::of(until).0).map(Day).map(charge).collect()
}
