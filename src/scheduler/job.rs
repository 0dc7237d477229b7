//! A job as the scheduler sees it: what it asks for, and which of its tasks wait or are placed.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::image_need::ImageNeed;
use crate::model::{
    Capabilities, GPUS, GpuGrant, GpuRequest, JobId, MIG_PREFIX, MonotonicTime, PORTS, Quantities,
    Scalar, TASK_SLOTS,
};

pub type AgentName = Arc<str>;

/// Boxed, because a B-tree that is filled in order leaves half of each node empty.
pub(super) type Jobs = BTreeMap<JobId, Box<Job>>;

/// Where one placement goes: each agent, with how many of the tasks it takes.
pub(super) type Allocation = Vec<(AgentName, u32)>;

/// Orders the jobs of one user in one queue: by precedence, then by priority, and then the oldest.
pub(super) type SortKey = (Reverse<u64>, Reverse<i32>, JobId);

/// That of a task which may be evicted. An idle one has `None`, and so goes first.
pub(super) type Priority = Option<i32>;

/// Each task has an executor, whose memory no limit counts. So even tiny tasks need a cap.
pub(super) const MAX_TASKS_ON_AGENT: u64 = 1000;

#[derive(Clone, Debug)]
pub struct JobRequest {
    /// The queue's full name, such as `root.research`.
    pub queue: String,
    pub uid: u32,
    pub priority: i32,
    /// A higher one goes before its user's other jobs, whatever their priority.
    pub precedence: u64,
    /// Whether the reservation that its shape names is for it.
    pub may_use_reservation: bool,
    /// How many of its tasks may be placed at a time.
    pub max_running: u32,
    pub shape: Arc<Shape>,
}

/// Everything that decides whether a job's tasks fit. If a job must wait, then so must its user's
/// other jobs of that shape in that queue, and a pass need not try them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    /// What one task needs.
    pub resources: Quantities,
    pub gpu: GpuRequest,
    /// How many ports one task needs.
    pub ports: u16,
    /// The only agent that it may run on, from `--on`.
    pub on: Option<String>,
    /// The agents that it may not run on.
    pub excluded: BTreeSet<String>,
    /// The longest that a task can run: its time limit plus its grace period.
    pub span: Option<Duration>,
    /// How many tasks are placed at once: all those of a gang, or else 1.
    pub together: u32,
    pub one_per_host: bool,
    /// What an agent must have.
    pub needs: Capabilities,
    /// No other task may be on a task's agent.
    pub is_exclusive: bool,
    /// The reservation that it runs in.
    pub reservation: Option<String>,
    pub image: Option<ImageNeed>,
    /// It has been evicted for CPUs or memory beyond what its queue's GPUs imply. If it could still
    /// preempt with that excess, it and its preemptor would evict each other for ever.
    pub was_evicted_for_excess: bool,
}

impl Shape {
    /// That of a task which asks for nothing else.
    pub fn of(resources: Quantities) -> Self {
        Self {
            resources,
            gpu: GpuRequest::default(),
            ports: 0,
            on: None,
            excluded: BTreeSet::new(),
            span: None,
            together: 1,
            one_per_host: false,
            needs: Capabilities::default(),
            is_exclusive: false,
            reservation: None,
            image: None,
            was_evicted_for_excess: false,
        }
    }

    /// What one task takes of an agent: its resources, its ports and a task slot, or all the slots.
    pub(super) fn footprint(&self) -> Quantities {
        let mut footprint = self.resources.clone();
        footprint.set(PORTS, Scalar::whole(self.ports.into()));
        let slots = if self.is_exclusive { MAX_TASKS_ON_AGENT } else { 1 };
        footprint.set(TASK_SLOTS, Scalar::whole(slots));
        footprint
    }
}

/// Where and when a task was placed, and what it was given there.
#[derive(Clone, Debug, PartialEq)]
pub struct Placed {
    pub agent: AgentName,
    pub ports: Vec<u16>,
    pub grant: GpuGrant,
    pub since: MonotonicTime,
    /// The waiting jobs that had a backfill hold on its agent or its quotas then.
    pub passed: Vec<JobId>,
}

/// How many of a job's tasks count against its queues.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct TaskCounts {
    pub current: u32,
    /// Without the stopping tasks, and with the promised ones.
    pub projected: u32,
}

/// Its tasks are named by their indexes.
#[derive(Clone)]
pub(super) struct Job {
    pub id: JobId,
    pub request: JobRequest,
    /// The index of its queue in the queue tree.
    pub leaf: usize,
    /// See [`Shape::footprint`].
    pub footprint: Arc<Quantities>,
    /// The tasks that wait to be placed.
    pub pending: BTreeSet<u32>,
    pub placed: BTreeMap<u32, Placed>,
    /// Those of `placed` that have been told to stop.
    pub stopping: BTreeSet<u32>,
    /// Those of `placed` whose agent is unreachable. Evicting one would free nothing.
    pub unreachable: BTreeSet<u32>,
    /// Those of `placed` whose GPUs are idle, and which any job that wants GPUs may evict.
    pub idle: BTreeSet<u32>,
    /// How many of `pending` have been promised room.
    pub promised: u32,
    /// Whether it is in its user queue, where passes find it.
    pub is_queued: bool,
    pub waiting_since: MonotonicTime,
    /// A search for victims is costly. After one has failed, the next waits until this time.
    pub next_search: Option<MonotonicTime>,
    /// The pause that followed the last failed search.
    pub search_backoff: Duration,
    /// Set when its backfill hold first keeps another job waiting. It then goes before jobs with a
    /// higher number or none, so that the room that was left idle for it is not wasted.
    pub protection_order: Option<u64>,
    /// The agents on which backfill last held room for it.
    pub backfill_agents: Vec<AgentName>,
    /// For each pending task that has failed, where it did. It goes there only if nowhere else fits.
    pub failed_on: BTreeMap<u32, AgentName>,
    /// Sets its shape's `was_evicted_for_excess` once a task waits again. A shape cannot change in a pass.
    pub is_evicted_for_excess: bool,
}

impl Job {
    pub fn new(id: JobId, request: JobRequest, leaf: usize) -> Self {
        let footprint = Arc::new(request.shape.footprint());
        Self {
            id,
            request,
            leaf,
            footprint,
            pending: BTreeSet::new(),
            placed: BTreeMap::new(),
            stopping: BTreeSet::new(),
            unreachable: BTreeSet::new(),
            idle: BTreeSet::new(),
            promised: 0,
            is_queued: false,
            waiting_since: MonotonicTime::default(),
            next_search: None,
            search_backoff: Duration::ZERO,
            protection_order: None,
            backfill_agents: Vec::new(),
            failed_on: BTreeMap::new(),
            is_evicted_for_excess: false,
        }
    }

    pub fn takes_host_without_gpus(&self) -> bool {
        self.shape().is_exclusive && self.footprint.get(GPUS) == Scalar::ZERO
    }

    pub fn shape(&self) -> &Shape {
        &self.request.shape
    }

    /// What one task has, with each MIG instance as one GPU.
    pub fn gpus_and_instances(&self) -> Scalar {
        let amounts =
            self.footprint.iter().filter(|(name, _)| *name == GPUS || name.starts_with(MIG_PREFIX));
        amounts.fold(Scalar::ZERO, |sum, (_, amount)| sum.plus(amount))
    }

    /// The image that an agent must have before it gets a task. A task with no GPU wastes little by
    /// pulling once it is placed.
    pub fn awaited_image(&self) -> Option<ImageNeed> {
        self.shape().image.filter(|_| self.gpus_and_instances() > Scalar::ZERO)
    }

    pub fn eviction_priority(&self, index: u32) -> Priority {
        (!self.idle.contains(&index)).then_some(self.request.priority)
    }

    pub fn sort_key(&self) -> SortKey {
        (Reverse(self.request.precedence), Reverse(self.request.priority), self.id)
    }

    /// What its next placement takes of its queue.
    pub fn demand(&self) -> Quantities {
        self.shape().resources.times(self.shape().together)
    }

    pub fn task_counts(&self) -> TaskCounts {
        let current = self.placed.len() as u32;
        TaskCounts { current, projected: current - self.stopping.len() as u32 + self.promised }
    }

    /// Whether one more placement would exceed `--max-running`.
    pub fn is_at_max_running(&self) -> bool {
        self.placed.len() as u32 + self.promised + self.shape().together > self.request.max_running
    }

    /// Whether a whole placement is pending that has no promise yet, and `--max-running` allows it.
    pub fn needs_placement(&self) -> bool {
        self.pending.len() as u32 >= self.promised + self.shape().together
            && !self.is_at_max_running()
    }

    /// The agents on which the tasks of its next placement have last failed.
    pub fn agents_to_avoid(&self) -> Vec<&AgentName> {
        if self.failed_on.is_empty() {
            return Vec::new();
        }
        let next_tasks = self.pending.iter().take(self.shape().together as usize);
        next_tasks.filter_map(|index| self.failed_on.get(index)).collect()
    }

    /// When a task that starts at `start` is sure to have ended. `None` if it has no time limit.
    pub fn deadline_from(&self, start: MonotonicTime) -> Option<MonotonicTime> {
        self.shape().span.map(|span| start.plus(span))
    }

    /// How many tasks of one placement an agent can take, if it has `free` for them.
    pub fn tasks_that_fit(&self, free: &Quantities) -> u32 {
        let most = if self.shape().one_per_host { 1 } else { self.shape().together };
        free.count_of(&self.footprint).min(most)
    }
}
