//! What the scheduler remembers between passes, and the questions that it answers from that.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    images::Images,
    job::{Allocation, Jobs, Shape},
    nodes::Nodes,
    queue_tree::{QueueTree, QueueUse},
    request_mix::RequestMix,
    user_queue::UserQueueId,
};
use crate::model::{JobId, MonotonicTime, Quantities, Queues, Rules, TaskId};

/// A reservation, on the scheduler's clock.
#[derive(Clone)]
pub struct Reserved {
    pub name: String,
    pub from: MonotonicTime,
    pub until: MonotonicTime,
    pub is_maintenance: bool,
    /// By agent. `None` is all of it.
    pub room: BTreeMap<String, Option<Quantities>>,
}

pub struct Scheduler {
    pub(super) tree: QueueTree,
    pub(super) nodes: Nodes,
    pub(super) jobs: Jobs,
    pub(super) mix: RequestMix,
    pub images: Images,
    /// Each preemptor, with the room that is kept for it. The oldest promise comes first.
    pub(super) promises: Vec<(JobId, Allocation)>,
    /// The groups of jobs that no agent could run. Passes skip them until the agents change.
    pub(super) parked: Vec<(UserQueueId, Arc<Shape>)>,
    /// Counts up, to give an order to `Account::last_served` and to `Job::protection_order`.
    pub(super) sequence: u64,
    pub(super) next_wake: Option<MonotonicTime>,
    /// The time of the latest pass.
    pub(super) now: MonotonicTime,
    pub(super) reservations: Vec<Reserved>,
    /// How many tasks are in the `idle` of their jobs.
    pub(super) idle_tasks: usize,
    /// While this is set, nothing is evicted. The master sets it while it expects an agent to
    /// reconnect, because that agent's tasks may be better victims.
    pub evictions_wait: bool,
    /// Whether a job pauses after a failed search for victims. An estimate does without, or it would
    /// wake for each pause of a job that can never preempt.
    pub(super) backs_off: bool,
}

impl Scheduler {
    pub fn new(queues: Arc<Queues>) -> Self {
        Self {
            tree: QueueTree::new(queues),
            nodes: Nodes::default(),
            jobs: BTreeMap::new(),
            mix: RequestMix::default(),
            images: Images::default(),
            promises: Vec::new(),
            parked: Vec::new(),
            sequence: 0,
            next_wake: None,
            now: MonotonicTime::default(),
            reservations: Vec::new(),
            idle_tasks: 0,
            evictions_wait: false,
            backs_off: true,
        }
    }

    /// How many of the job's tasks wait to be placed.
    pub fn waiting(&self, id: JobId) -> usize {
        self.jobs.get(&id).map_or(0, |job| job.pending.len())
    }

    /// Whether the job has preempted, and now waits for its victims to end.
    pub fn has_promised_room(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.promised > 0)
    }

    /// Why that agent has just failed to fetch the job's image.
    pub fn fetch_failure(&self, id: JobId, agent: &str) -> Option<&str> {
        self.images.failure(self.jobs.get(&id)?, agent, self.now)
    }

    pub fn is_idle(&self, task: TaskId) -> bool {
        self.jobs.get(&task.job).is_some_and(|job| job.idle.contains(&task.index))
    }

    /// The rules of the job's queue.
    pub fn rules_of(&self, id: JobId) -> Option<&Rules> {
        Some(&self.tree.queues[self.jobs.get(&id)?.leaf].config.rules)
    }

    /// Each queue of the queue file, and then each that was removed from it and still has tasks.
    pub fn queue_use(&self) -> impl Iterator<Item = QueueUse<'_>> {
        self.tree.usage(self.jobs.values().map(Box::as_ref))
    }

    /// When a pass may decide something new even if nothing changes, as when a job's
    /// `preemption_delay` runs out.
    pub fn next_wake(&self) -> Option<MonotonicTime> {
        self.next_wake
    }

    /// Asks for another pass at `time` or sooner.
    pub(super) fn wake_by(&mut self, time: MonotonicTime) {
        self.next_wake = Some(self.next_wake.map_or(time, |wake| wake.min(time)));
    }
}
