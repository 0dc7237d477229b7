//! More time for a running task. One that was backfilled got in by promising to end in time, and
//! must keep that promise to the jobs that it passed.

use std::{collections::BTreeSet, time::Duration};

use super::{
    backfill::Backfill,
    dominant_share::ShareScale,
    forecast::UNKNOWN_START,
    job::{Job, JobRequest},
    state::Scheduler,
};
use crate::model::{JobId, MonotonicTime};

/// Of each user's line, so many jobs may take the place of one that was passed and has gone.
const SUCCESSORS_PER_USER: usize = 4;
const MAX_SUCCESSORS: usize = 64;

/// A waiting job that a longer time limit would delay.
#[derive(Debug, PartialEq)]
pub struct Delay {
    pub job: JobId,
    /// How much the limit could grow without that. Unknown while an agent of the job is closed.
    pub spare: Option<Duration>,
}

impl Scheduler {
    /// Whom the job would delay if it had `request`, of the jobs that its tasks have passed.
    pub fn delay_by(
        &mut self,
        id: JobId,
        request: JobRequest,
        now: MonotonicTime,
    ) -> Option<Delay> {
        let job = self.jobs.get(&id).filter(|job| request.shape.span > job.shape().span)?;
        let old_request = job.request.clone();
        let mut passed = BTreeSet::new();
        let mut last_deadline = now;
        let backfilled = job.placed.values().filter(|placed| !placed.passed.is_empty());
        let mut successors = None;
        for placed in backfilled {
            last_deadline = last_deadline.max(job.deadline_from(placed.since)?);
            // The placement that it passed is over if that job has been given room since.
            let still_waiting = |others: &[JobId]| -> Vec<JobId> {
                let still_waits = |other: &&Job| {
                    other.needs_placement()
                        && other.placed.values().all(|its| its.since <= placed.since)
                };
                let others =
                    others.iter().filter_map(|other| self.jobs.get(other)).map(Box::as_ref);
                others.filter(still_waits).map(|other| other.id).collect()
            };
            let mut waiting = still_waiting(&placed.passed);
            if waiting.is_empty() {
                waiting = still_waiting(successors.get_or_insert_with(|| self.next_in_line(job)));
            }
            if let Some(&job) = waiting.first()
                && self.nodes.get(&placed.agent).is_none_or(|node| !node.is_open)
            {
                return Some(Delay { job, spare: None });
            }
            passed.extend(waiting);
        }
        let starts = |scheduler: &Self| -> Vec<MonotonicTime> {
            passed
                .iter()
                .map(|other| scheduler.earliest_start(&scheduler.jobs[other], now))
                .collect()
        };
        let before = starts(self);
        self.update_job(id, request);
        let after = starts(self);
        self.update_job(id, old_request);

        let delayed = passed.into_iter().zip(before).zip(after).filter(|((_, old), new)| new > old);
        let (job, start) = delayed.map(|(delayed, _)| delayed).min_by_key(|(_, start)| *start)?;
        Some(Delay { job, spare: Some(start.since(last_deadline)) })
    }

    /// Earlier jobs of at least its priority. Only the first job that waits for a resource has a
    /// hold, so a backfilled task has passed these too, without a record of it.
    fn next_in_line(&self, job: &Job) -> Vec<JobId> {
        let lines = self.tree.queues.iter().flat_map(|queue| queue.user_queues.values());
        let first = lines.flat_map(|line| line.first_jobs(SUCCESSORS_PER_USER)).map(|(.., id)| id);
        let is_ahead =
            |id: &JobId| *id < job.id && self.jobs[id].request.priority >= job.request.priority;
        first.filter(is_ahead).take(MAX_SUCCESSORS).collect()
    }

    /// When the job's next placement is sure to have room, if no other job takes that.
    fn earliest_start(&self, job: &Job, now: MonotonicTime) -> MonotonicTime {
        let scale = ShareScale::new(&self.nodes.total);
        let on_agents = Backfill::default().earliest_allocation(self, job, now, &scale);
        let demand = job.demand();
        let in_quotas = self.tree.quotas(job).filter_map(|quota| self.start_within(quota, &demand));
        in_quotas.fold(on_agents.map_or(UNKNOWN_START, |(start, _)| start), MonotonicTime::max)
    }
}
