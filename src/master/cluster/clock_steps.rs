//! Keeps the durations of live jobs true when the wall clock is stepped, by moving their recorded
//! times along with it.

use std::ops::RangeInclusive;

use super::Cluster;
use crate::model::{JobId, Now, Task, Time, ledger::Charge};

/// A smaller difference between the two clocks is drift, or the rounding of their readings.
const MIN_STEP_MS: i64 = 2000;

impl Cluster {
    /// Call this before each batch of inputs.
    pub fn set_time(&mut self, now: Now) {
        let step_ms = now.wall_step_since(self.now);
        let last_time = self.record_time;
        self.now = now;
        if step_ms.abs() < MIN_STEP_MS {
            self.record_time = self.record_time.max(now.wall);
            return;
        }
        tracing::warn!("the wall clock has been stepped by {} s", step_ms / 1000);
        self.record_time = now.wall;
        self.sync_reservations();
        // A step that explains most of the downtime corrects a clock that was wrong from the start.
        // The times from before the start were right all along then.
        let downtime_ms = self.apparent_downtime_ms.saturating_add(step_ms);
        let wrong_times =
            if downtime_ms.unsigned_abs() < self.apparent_downtime_ms.unsigned_abs() / 2 {
                self.apparent_downtime_ms = downtime_ms;
                self.restored_at..=last_time
            } else {
                Time(i64::MIN)..=Time(i64::MAX)
            };
        self.restored_at.0 = self.restored_at.0.saturating_add(step_ms);
        // A job that has only waited has no duration to keep, and there may be very many of those.
        let affected = self.jobs.iter().filter(|(_, live)| {
            live.job.status.submitted > now.wall
                || live.tasks.iter().any(|task| !task.attempts.is_empty())
        });
        for id in affected.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.apply_charges(id, Charge::subtract);
            self.shift_times(id, &wrong_times, step_ms);
            self.apply_charges(id, Charge::add);
        }
    }

    fn shift_times(&mut self, id: JobId, wrong: &RangeInclusive<Time>, step_ms: i64) {
        let shift = |time: &mut Time| {
            if wrong.contains(time) {
                time.0 = time.0.saturating_add(step_ms);
            }
        };
        if let Some(status) = self.status_mut(id) {
            shift(&mut status.submitted);
            status.started.iter_mut().chain(&mut status.waiting_since).for_each(shift);
        }
        let has_times = |task: &Task| !task.attempts.is_empty() || task.ended.is_some();
        for task in self.tasks_where(id, has_times) {
            let Some(task) = self.task_mut(task) else { continue };
            let times = [&mut task.started, &mut task.ended, &mut task.not_before];
            times.into_iter().flatten().for_each(shift);
            for attempt in &mut task.attempts {
                shift(&mut attempt.placed);
                attempt.ended.iter_mut().for_each(shift);
            }
        }
    }
}
