//! Decides which task goes where, and which must make room. No I/O, no clock, no hash order.
//! `docs/scheduling.md` states the rules.
//!
//! It is told of each change and keeps its indexes up to date, so a decision costs about the same
//! however many tasks wait and however many agents there are.

mod accounts;
mod cards;
mod eviction;
mod forecast;
mod job;
mod line;
mod nodes;
mod offer;
mod order;
mod pass;
mod reservation;
mod share;
mod tree;
mod victims;
mod wait;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use self::{job::Job, line::LineId, nodes::Nodes, tree::Tree};
pub use self::{
    job::{JobRequest, Placed, Shape},
    tree::QueueUse,
    wait::Wait,
};
use crate::model::{Gpu, JobId, Queues, Resources, TaskId, Time};

/// An agent's.
pub type Name = Arc<str>;
/// How many tasks go to which agents.
type Spots = Vec<(Name, u32)>;

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// One task, or a whole gang. The scheduler has counted them already.
    Place(Vec<(TaskId, Placed)>),
    /// The scheduler counts on the victims' end, and keeps their room for the asker.
    Evict { victims: Vec<TaskId>, asker: JobId },
}

pub struct Scheduler {
    tree: Tree,
    nodes: Nodes,
    jobs: BTreeMap<JobId, Job>,
    /// Room that evicted tasks are leaving, and who gets it. The oldest comes first.
    promises: Vec<(JobId, Spots)>,
    /// Groups that no agent could run, set aside until the agents change.
    parked: Vec<(LineId, Arc<Shape>)>,
    /// Numbers turns and seniority.
    counter: u64,
    next_wake: Option<Time>,
    /// Set while agents that are expected back may change who should go.
    pub evictions_wait: bool,
}

impl Scheduler {
    pub fn new(queues: Arc<Queues>) -> Self {
        Self {
            tree: Tree::new(queues),
            nodes: Nodes::default(),
            jobs: BTreeMap::new(),
            promises: Vec::new(),
            parked: Vec::new(),
            counter: 0,
            next_wake: None,
            evictions_wait: false,
        }
    }

    pub fn set_queues(&mut self, queues: Arc<Queues>) {
        self.tree = Tree::new(queues);
        self.parked.clear();
        for job in self.jobs.values_mut() {
            (job.leaf, job.is_in_line) = (self.tree.leaf_for(&job.ask.queue), false);
            let (now, soon) = job.counts();
            self.tree.charge(job, now.into(), soon.into());
            job.placed
                .iter()
                .for_each(|(&at, placed)| self.tree.note_ending(job, at, placed, true));
            self.tree.follow(job);
        }
    }

    /// Each of `gpus` comes with whether it is withheld, and `closed` are the share groups that no
    /// task may join. Only an open agent gets tasks.
    pub fn set_agent(
        &mut self,
        name: &str,
        offered: &Resources,
        gpus: &[(&Gpu, bool)],
        closed: BTreeSet<u64>,
        is_open: bool,
    ) {
        let open_offer =
            |nodes: &Nodes| nodes.get(name).filter(|n| n.is_open).map(|n| n.offer.clone());
        let before = open_offer(&self.nodes);
        self.nodes.set(name, offered, gpus, closed, is_open, &self.jobs);
        if is_open && open_offer(&self.nodes) != before {
            self.parked.drain(..).for_each(|(line, shape)| self.tree.unpark(line, &shape));
        }
    }

    /// Once its tasks are released.
    pub fn remove_agent(&mut self, name: &str) {
        self.nodes.remove(name);
    }

    pub fn add_job(&mut self, id: JobId, ask: JobRequest) {
        let leaf = self.tree.leaf_for(&ask.queue);
        self.jobs.insert(id, Job::new(id, ask, leaf));
    }

    /// Once its tasks are withdrawn or released.
    pub fn remove_job(&mut self, id: JobId) {
        self.break_promises_to(id);
        self.jobs.remove(&id);
    }

    /// From now on its tasks are placed one by one.
    pub fn disband(&mut self, id: JobId) {
        self.break_promises_to(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.tree.leave_line(job);
        Arc::make_mut(&mut job.ask.shape).together = 1;
        self.tree.follow(job);
    }

    /// `since` is when its job began to wait.
    pub fn enqueue(&mut self, task: TaskId, since: Time) {
        self.edit_job(task.job, |job| {
            job.ready.insert(task.index);
            job.waiting_since = since;
        });
    }

    pub fn withdraw(&mut self, task: TaskId) {
        self.edit_job(task.job, |job| _ = job.ready.remove(&task.index));
    }

    /// How many of its tasks wait for room.
    pub fn waiting(&self, id: JobId) -> usize {
        self.jobs.get(&id).map_or(0, |job| job.ready.len())
    }

    pub fn has_promised_room(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.promised > 0)
    }

    /// When there may be something to decide even if nothing changes.
    pub fn next_wake(&self) -> Option<Time> {
        self.next_wake
    }
}

#[cfg(test)]
mod tests;
