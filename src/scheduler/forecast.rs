//! When there will be room, going by the time limits of what runs.

use super::{
    Scheduler,
    job::Job,
    nodes::Node,
    offer::Load,
    share::{Scale, Share},
    tree::Quota,
};
use crate::model::{Quantities, TaskId, Time};

/// The start of a job that waits for a task with no time limit.
pub(super) const UNKNOWN: Time = Time(i64::MAX);

impl Scheduler {
    /// The agent, if it may be given a task of the job.
    pub(super) fn node_for(&self, job: &Job, name: &str) -> Option<&Node> {
        let shape = job.shape();
        self.nodes.get(name).filter(|node| {
            node.is_open
                && shape.on.as_deref().is_none_or(|on| on == name)
                && !(shape.one_per_host && node.has_task_of(job.id))
        })
    }

    /// How many of the job's tasks fit on that agent once evictions have run their course.
    pub(super) fn places_soon(&self, job: &Job, name: &str) -> u32 {
        let node = self.node_for(job, name);
        node.map_or(0, |node| node.offer.count_beside(&node.load_soon(&self.jobs), job))
    }

    pub(super) fn will_fit_quotas(&self, job: &Job) -> bool {
        let wanted = job.wanted();
        self.tree.quotas(job).all(|q| q.limits.passed_by(&q.account.soon, &wanted).is_none())
    }

    /// What the job's queue may use of the agent, once evictions have run their course.
    pub(super) fn room_soon(&self, node: &Node, job: &Job) -> Quantities {
        node.offer.open_to(&node.offer.room(&node.load_soon(&self.jobs)), job)
    }

    /// A resource that the agent has too little of for one task; empty if there is none.
    pub(super) fn lack(&self, node: &Node, job: &Job) -> String {
        self.room_soon(node, job).first_short_of(&job.footprint).unwrap_or_default().to_owned()
    }

    /// Its tasks that have a time limit and are not leaving already, the first to end first.
    pub(super) fn endings_on(&self, node: &Node) -> Vec<(Time, TaskId)> {
        let ending = |&task: &TaskId| {
            let job = &self.jobs[&task.job];
            Some((job.end_from(job.placed[&task.index].since)?, task))
        };
        let mut endings: Vec<_> = node.tasks.difference(&node.leaving).filter_map(ending).collect();
        endings.sort_unstable();
        endings
    }

    pub(super) fn take_off(&self, node: &Node, load: &mut Load, task: TaskId) {
        let job = &self.jobs[&task.job];
        node.offer.discharge(load, job, &job.placed[&task.index]);
    }

    /// For each of the job's tasks that the agent could take: when it will fit, and how much of what
    /// it needs is missing now.
    pub(super) fn openings(
        &self,
        node: &Node,
        job: &Job,
        now: Time,
        scale: &Scale,
    ) -> Vec<(Time, Share)> {
        let mut load = node.load_soon(&self.jobs);
        let most = node.offer.count_in(&node.offer.whole(), job) as usize;
        let mut times = vec![now; node.offer.count_beside(&load, job) as usize];
        for (end, task) in self.endings_on(node) {
            if times.len() == most {
                break;
            }
            self.take_off(node, &mut load, task);
            times.resize(node.offer.count_beside(&load, job) as usize, end.max(now));
        }
        times.resize(most, UNKNOWN);
        let room = self.room_soon(node, job);
        let opening = |(time, count): (Time, u32)| {
            let mut missing = job.footprint.times(count);
            missing.set_aside(&room);
            (time, scale.share(&missing))
        };
        times.into_iter().zip(1..).map(opening).collect()
    }

    pub(super) fn endings_within<'a>(
        &'a self,
        quota: Quota<'a>,
    ) -> impl Iterator<Item = (Time, &'a Quantities)> {
        quota.account.endings.iter().filter_map(|&(end, task)| {
            let job = &self.jobs[&task.job];
            (!job.leaving.contains(&task.index)).then_some((end, &job.shape().resources))
        })
    }

    /// When the quota will have room for `wanted`; `None` if it need not wait for any task.
    pub(super) fn start_within(&self, quota: Quota<'_>, wanted: &Quantities) -> Option<Time> {
        let mut used = quota.account.soon.clone();
        quota.limits.passed_by(&used, wanted)?;
        let enough = self.endings_within(quota).find(|(_, amounts)| {
            used.set_aside(amounts);
            quota.limits.passed_by(&used, wanted).is_none()
        });
        Some(enough.map_or(UNKNOWN, |(end, _)| end))
    }
}
