//! The cycle that the engine drives: set the time, apply a batch of inputs, and take their effects.

use std::{mem::take, time::Duration};

use super::{Change, Cluster, Effects};
use crate::scheduler::QueueUse;

impl Cluster {
    /// Fires the timers that are due. `elapsed` is the time in which agents could have been heard.
    /// It is not taken from a clock, so that a master which has stalled does not think them silent.
    pub fn tick(&mut self, elapsed: Duration) {
        let now = self.now.monotonic;
        self.count_silence(elapsed);
        while let Some(&(_, id)) = self.retry_timers.first().filter(|(due, _)| *due <= now) {
            self.retry_timers.pop_first();
            self.enqueue(id);
        }
        self.begin_due_jobs();
        self.time_out_gangs();
        self.run_reservations();
        self.review_avoidances();
        self.batch.needs_scheduling |= self.scheduler.next_wake().is_some_and(|due| due <= now);
    }

    pub fn queue_use(&self) -> impl Iterator<Item = QueueUse<'_>> {
        self.scheduler.queue_use()
    }

    /// Ends a batch of inputs: schedules, and gives all that must be stored and sent.
    pub fn finish_batch(&mut self) -> Effects {
        self.schedule_until_stable();
        for id in take(&mut self.batch.changed_tasks) {
            if let Some(task) = self.task(id) {
                self.store(Change::Task(task.clone()));
            }
        }
        for id in take(&mut self.batch.changed_jobs) {
            let Some(job) = self.job(id).cloned() else { continue };
            if job.status.state.has_ended() {
                self.remove_job(id);
            }
            self.store(Change::Job(job.into()));
        }
        for key in take(&mut self.batch.changed_ledger) {
            if let Some(&time) = self.ledger.get(&key) {
                self.store(Change::Ledger(key, time));
            }
        }
        if self.batch.effects.events().next().is_some() {
            self.store(Change::Head(self.head.clone()));
        }
        take(&mut self.batch).effects
    }

    /// The end of a job can let others start, or make them fail.
    fn schedule_until_stable(&mut self) {
        while self.batch.needs_scheduling || !self.batch.stale_jobs.is_empty() {
            if take(&mut self.batch.needs_scheduling) {
                self.update_exclusions();
                self.schedule();
            }
            // This also takes jobs that become stale meanwhile, so a chain of dependent jobs fails
            // without a scheduling pass for each.
            while let Some(id) = self.batch.stale_jobs.pop_first() {
                self.update_job_state(id);
            }
        }
    }
}
