//! A copy of the scheduler to run forward. Making it holds up placement, so it has only the jobs
//! that run and those at the front of each user's line.

use std::collections::{BTreeMap, BTreeSet};

use super::{job::Job, state::Scheduler, user_queue::UserQueueId};
use crate::model::JobId;

/// How many waiting jobs are copied. It is divided equally among the user queues.
const MAX_WAITING_JOBS: usize = 2000;

pub(super) struct Snapshot {
    pub scheduler: Scheduler,
    /// The user queues that have more jobs than were copied.
    pub truncated: Vec<UserQueueId>,
}

impl Scheduler {
    /// `also` names further jobs to copy.
    pub(super) fn snapshot(&self, also: impl Iterator<Item = JobId>) -> Snapshot {
        let user_queues = || self.tree.queues.iter().flat_map(|queue| &queue.user_queues);
        let each = (MAX_WAITING_JOBS / user_queues().count().max(1)).max(1);
        let promised = self.promises.iter().map(|(id, _)| *id);
        let mut ids: BTreeSet<JobId> =
            self.nodes.placed_jobs().chain(promised).chain(also).collect();
        let mut truncated = Vec::new();
        for (&id, user_queue) in user_queues() {
            let first = user_queue.first_jobs(each + 1);
            if first.len() > each {
                truncated.push(id);
            }
            ids.extend(first.into_iter().take(each).map(|(.., job)| job));
        }

        let mut tree = self.tree.without_waiting_jobs();
        let mut jobs = BTreeMap::new();
        for job in ids.iter().filter_map(|id| self.jobs.get(id)) {
            let mut job = Job { is_queued: false, next_search: None, ..Job::clone(job) };
            tree.sync_user_queue(&mut job);
            jobs.insert(job.id, Box::new(job));
        }
        let scheduler = Self {
            tree,
            nodes: self.nodes.clone(),
            mix: self.mix.clone(),
            // An estimate takes every image to be there.
            images: Default::default(),
            jobs,
            promises: self.promises.clone(),
            parked: Vec::new(),
            sequence: self.sequence,
            next_wake: None,
            now: self.now,
            reservations: self.reservations.clone(),
            idle_tasks: self.idle_tasks,
            evictions_wait: false,
            backs_off: false,
        };
        Snapshot { scheduler, truncated }
    }
}
