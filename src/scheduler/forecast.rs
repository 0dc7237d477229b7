//! Looks ahead: what will be free once stopping tasks have ended, and when running tasks will have
//! reached their time limits.

use super::{
    dominant_share::{Share, ShareScale},
    job::Job,
    nodes::Node,
    offer::Load,
    queue_tree::Quota,
    state::Scheduler,
};
use crate::model::{MonotonicTime, Quantities, TaskId};

/// The start time of a job that waits for a task with no time limit. It sorts after any other.
pub(super) const UNKNOWN_START: MonotonicTime = MonotonicTime(i64::MAX);

/// When a node will have room for one more task of a job. The best opening sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Opening {
    pub start: MonotonicTime,
    /// The dominant share of what has yet to be freed for it.
    shortfall: Share,
}

impl Scheduler {
    /// How many tasks of the job's next placement fit on that agent, as projected.
    pub(super) fn projected_fit(&self, job: &Job, agent: &str) -> u32 {
        let Some(node) = self.nodes.get_eligible(agent, job) else { return 0 };
        let fitting = node.offer.tasks_that_fit_beside(&node.projected_load(&self.jobs), job);
        fitting.min(self.allowed_by_reservations(job, agent))
    }

    /// Whether the job's next placement fits within all its quotas, as projected.
    pub(super) fn will_fit_quotas(&self, job: &Job) -> bool {
        let demand = job.demand();
        self.tree.quotas(job).all(|quota| quota.will_allow(&demand))
    }

    /// What the job may use of the node, as projected.
    pub(super) fn projected_room(&self, node: &Node, job: &Job) -> Quantities {
        node.offer.usable_by(&node.offer.room(&node.projected_load(&self.jobs)), job)
    }

    /// A resource that the node will have too little of for one of the job's tasks.
    pub(super) fn scarce_resource(&self, node: &Node, job: &Job) -> Option<String> {
        self.projected_room(node, job).first_short_of(&job.footprint).map(str::to_owned)
    }

    /// The node's tasks that have a time limit and are not stopping, the earliest deadline first.
    pub(super) fn deadlines_on(&self, node: &Node) -> Vec<(MonotonicTime, TaskId)> {
        let with_deadline = |&task: &TaskId| {
            let job = &self.jobs[&task.job];
            Some((job.deadline_from(job.placed[&task.index].since)?, task))
        };
        let mut deadlines: Vec<_> =
            node.tasks.difference(&node.stopping).filter_map(with_deadline).collect();
        deadlines.sort_unstable();
        deadlines
    }

    /// Takes one of the node's tasks out of `load`, as if that task had ended.
    pub(super) fn assume_ended(&self, node: &Node, load: &mut Load, task: TaskId) {
        let job = &self.jobs[&task.job];
        node.offer.remove_task(load, job, &job.placed[&task.index]);
    }

    /// One opening for each task of the job's next placement that the node could take when idle.
    pub(super) fn openings(
        &self,
        node: &Node,
        job: &Job,
        now: MonotonicTime,
        scale: &ShareScale,
    ) -> Vec<Opening> {
        let most = node.offer.tasks_that_fit_when_idle(job) as usize;
        let mut load = node.projected_load(&self.jobs);
        let mut starts = vec![now; node.offer.tasks_that_fit_beside(&load, job) as usize];
        for (deadline, task) in self.deadlines_on(node) {
            if starts.len() == most {
                break;
            }
            self.assume_ended(node, &mut load, task);
            starts.resize(node.offer.tasks_that_fit_beside(&load, job) as usize, deadline.max(now));
        }
        starts.resize(most, UNKNOWN_START);
        let room = self.projected_room(node, job);
        let opening = |(start, tasks): (MonotonicTime, u32)| {
            let mut missing = job.footprint.times(tasks);
            missing.saturating_subtract(&room);
            Opening { start, shortfall: scale.share(&missing) }
        };
        starts.into_iter().zip(1..).map(opening).collect()
    }

    /// What each task within the quota will free, and by when, the earliest first. Stopping tasks
    /// and those with no time limit are left out.
    pub(super) fn deadlines_within<'a>(
        &'a self,
        quota: Quota<'a>,
    ) -> impl Iterator<Item = (MonotonicTime, &'a Quantities)> {
        quota.account.deadlines.iter().filter_map(|&(deadline, task)| {
            let job = &self.jobs[&task.job];
            (!job.stopping.contains(&task.index)).then_some((deadline, &job.shape().resources))
        })
    }

    /// When the quota is sure to allow `demand`. `None` if it does already, as projected.
    pub(super) fn start_within(
        &self,
        quota: Quota<'_>,
        demand: &Quantities,
    ) -> Option<MonotonicTime> {
        if quota.will_allow(demand) {
            return None;
        }
        let mut used = quota.account.projected.clone();
        for (deadline, freed) in self.deadlines_within(quota) {
            used.saturating_subtract(freed);
            if quota.allows_beside(&used, demand) {
                return Some(deadline);
            }
        }
        Some(UNKNOWN_START)
    }
}
