//! A job, as the scheduler sees it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{Name, line::LineId};
use crate::model::{GPUS, GpuGrant, GpuWish, JobId, PORTS, Quantities, Scalar, TASK_SLOTS, Time};

#[derive(Clone, Debug)]
pub struct JobRequest {
    pub queue: String,
    pub uid: u32,
    pub priority: i32,
    pub max_running: u32,
    pub shape: Arc<Shape>,
}

/// All that decides whether tasks fit. If one of a shape must wait, so must the others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub resources: Quantities,
    pub gpu: GpuWish,
    pub ports: u16,
    pub on: Option<String>,
    /// The longest that a task can stay: its time limit and its grace period.
    pub span: Option<Duration>,
    /// How many tasks are placed at once.
    pub together: u32,
    pub one_per_host: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placed {
    pub agent: Name,
    pub ports: Vec<u16>,
    pub grant: GpuGrant,
    pub since: Time,
}

/// Within one user's line: the highest priority, and then the oldest.
pub(super) type Place = (Reverse<i32>, JobId);

pub(super) struct Job {
    pub id: JobId,
    pub ask: JobRequest,
    pub leaf: usize,
    /// What one task takes of an agent.
    pub footprint: Quantities,
    pub ready: BTreeSet<u32>,
    pub placed: BTreeMap<u32, Placed>,
    /// Those of `placed` that have been told to stop.
    pub leaving: BTreeSet<u32>,
    /// Those of `placed` whose agent is unreachable, so that their end cannot be counted on.
    pub out_of_reach: BTreeSet<u32>,
    /// How many of `ready` have been promised room.
    pub promised: u32,
    pub is_in_line: bool,
    pub waiting_since: Time,
    /// The search for victims is costly, so one that failed is not repeated at once.
    pub next_search: Time,
    pub search_pause: Duration,
    /// Set once its reservation has kept another task out. The lowest goes first.
    pub seniority: Option<u64>,
    /// Where it last reserved.
    pub reserved: Vec<Name>,
}

impl Job {
    pub fn new(id: JobId, ask: JobRequest, leaf: usize) -> Self {
        let mut footprint = ask.shape.resources.clone();
        footprint.set(PORTS, Scalar::whole(ask.shape.ports.into()));
        footprint.set(TASK_SLOTS, Scalar::ONE);
        Self {
            id,
            ask,
            leaf,
            footprint,
            ready: BTreeSet::new(),
            placed: BTreeMap::new(),
            leaving: BTreeSet::new(),
            out_of_reach: BTreeSet::new(),
            promised: 0,
            is_in_line: false,
            waiting_since: Time::default(),
            next_search: Time::default(),
            search_pause: Duration::ZERO,
            seniority: None,
            reserved: Vec::new(),
        }
    }

    pub fn shape(&self) -> &Shape {
        &self.ask.shape
    }

    pub fn place(&self) -> Place {
        (Reverse(self.ask.priority), self.id)
    }

    pub fn line(&self) -> LineId {
        (self.leaf, (self.ask.uid, self.footprint.get(GPUS) > Scalar::ZERO))
    }

    /// What its next placement takes of its queue.
    pub fn wanted(&self) -> Quantities {
        self.shape().resources.times(self.shape().together)
    }

    /// How many tasks it has now, and once evictions have run their course.
    pub fn counts(&self) -> (u32, u32) {
        let now = self.placed.len() as u32;
        (now, now - self.leaving.len() as u32 + self.promised)
    }

    pub fn is_throttled(&self) -> bool {
        self.placed.len() as u32 + self.promised + self.shape().together > self.ask.max_running
    }

    pub fn wants_room(&self) -> bool {
        self.ready.len() as u32 >= self.promised + self.shape().together && !self.is_throttled()
    }

    /// When a task that starts at `start` is sure to have ended.
    pub fn end_from(&self, start: Time) -> Option<Time> {
        self.shape().span.map(|span| start.plus(span))
    }

    /// How many of its tasks an agent with that much room may take.
    pub fn count_in(&self, room: &Quantities) -> u32 {
        let most = if self.shape().one_per_host { 1 } else { self.shape().together };
        room.count_of(&self.footprint).min(most)
    }
}
