//! The usage ledger: GPU time by day, user and queue. It outlives the jobs that it counts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Attempt, GPUS, Job, MIG_PREFIX, RanWith, Time};

const DAY_MS: i64 = 86_400_000;

pub type Ledger = BTreeMap<LedgerKey, GpuTime>;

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

/// Each field is seconds, times the number of GPUs or the share of one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuTime {
    pub granted_seconds: f64,
    /// The part of the granted time for which utilization is known.
    pub measured_seconds: f64,
    /// The measured time, times its utilization.
    pub busy_seconds: f64,
    /// MIG instances are counted here alone.
    pub mig_seconds: f64,
}

impl GpuTime {
    pub fn add(&mut self, other: Self) {
        self.granted_seconds += other.granted_seconds;
        self.measured_seconds += other.measured_seconds;
        self.busy_seconds += other.busy_seconds;
        self.mig_seconds += other.mig_seconds;
    }

    pub fn subtract(&mut self, other: Self) {
        let less = |own: f64, other: f64| (own - other).max(0.0);
        self.granted_seconds = less(self.granted_seconds, other.granted_seconds);
        self.measured_seconds = less(self.measured_seconds, other.measured_seconds);
        self.busy_seconds = less(self.busy_seconds, other.busy_seconds);
        self.mig_seconds = less(self.mig_seconds, other.mig_seconds);
    }
}

/// The GPU time of one attempt between `from` and `until`, day by day. An attempt that never
/// started, or has no GPU, has none.
pub fn charges(job: &Job, attempt: &Attempt, from: Time, until: Time) -> Vec<(LedgerKey, GpuTime)> {
    let (queue, resources) = match attempt.ran_with.as_deref() {
        Some(RanWith { queue, resources }) => (queue, resources),
        None => (&job.spec.queue, &job.spec.task.resources),
    };
    let gpus = resources.get(GPUS).thousandths() as f64 / 1000.0;
    let instances = resources.iter().filter(|(name, _)| name.starts_with(MIG_PREFIX)).count();
    if !attempt.started || (gpus == 0.0 && instances == 0) || until < from {
        return Vec::new();
    }
    // The store's first format has no time of placement.
    let start = attempt.placed.max(job.status.submitted).max(from).min(until);
    let utilization = attempt.usage.mean_gpu_utilization.map(|percent| f64::from(percent) / 100.0);
    let charge = |day: Day| {
        let seconds = until.min(day.end()).since(start.max(day.start())).as_secs_f64();
        let key = LedgerKey { day, user: job.user.name.clone(), queue: queue.clone() };
        let time = GpuTime {
            granted_seconds: gpus * seconds,
            measured_seconds: utilization.map_or(0.0, |_| gpus * seconds),
            busy_seconds: utilization.map_or(0.0, |busy| gpus * seconds * busy),
            mig_seconds: instances as f64 * seconds,
        };
        (key, time)
    };
    (Day::of(start).0..=Day::of(until).0).map(Day).map(charge).collect()
}
