//! The queues: what each uses, who waits in it, and which limits apply.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Scheduler,
    job::{Job, Shape},
    line::{Line, LineId, LineKey},
};
use crate::model::{JobId, Limits, Quantities, Queue, Queues, Rules, TaskId, Time};

pub(super) struct Tree {
    config: Arc<Queues>,
    /// Those of `config`, and after them those that are gone from it and have had jobs since.
    pub branches: Vec<Branch>,
    leaves: BTreeMap<String, usize>,
}

pub(super) struct Branch {
    pub queue: Queue,
    pub all: Account,
    pub users: BTreeMap<u32, Account>,
    pub lines: BTreeMap<LineKey, Line>,
}

#[derive(Default)]
pub(super) struct Account {
    pub now: Quantities,
    /// Once evictions have run their course.
    pub soon: Quantities,
    /// When it was last given room. Of two with equal shares, the lower goes first.
    pub turn: u64,
    /// Its tasks that have a time limit, by when they are sure to have ended.
    pub endings: BTreeSet<(Time, TaskId)>,
}

/// A queue's `max`, or its `max_per_user` for one uid.
#[derive(Clone, Copy)]
pub(super) struct Quota<'a> {
    pub scope: Scope,
    pub limits: &'a Limits,
    pub account: &'a Account,
}

pub(super) type Scope = (usize, Option<u32>);

pub struct QueueUse<'a> {
    pub queue: &'a Queue,
    pub takes_jobs: bool,
    /// It is no longer in the queue file.
    pub is_removed: bool,
    pub used: &'a Quantities,
    pub pending: Quantities,
}

impl Branch {
    fn new(queue: Queue) -> Self {
        let (users, lines) = Default::default();
        Self { queue, all: Account::default(), users, lines }
    }
}

impl Tree {
    pub fn new(config: Arc<Queues>) -> Self {
        let branches = config.0.iter().cloned().map(Branch::new).collect();
        Self { config, branches, leaves: BTreeMap::new() }
    }

    /// Where the jobs of that queue are counted. Those of a queue that is gone stay under the limits
    /// of the nearest one above it that is left.
    pub fn leaf_for(&mut self, name: &str) -> usize {
        if let Some(&leaf) = self.leaves.get(name) {
            return leaf;
        }
        let mut names = std::iter::successors(Some(name), |name| Some(name.rsplit_once('.')?.0));
        let mut leaf = names.find_map(|name| self.config.find(name)).unwrap_or(0);
        if !self.config.is_leaf(leaf) || self.config.find(name).is_none() {
            let queue = Queue::new(name, Some(leaf), self.branches[leaf].queue.rules.clone());
            leaf = self.branches.len();
            self.branches.push(Branch::new(queue));
        }
        self.leaves.insert(name.to_owned(), leaf);
        leaf
    }

    /// From that queue up to the root.
    pub fn path(&self, index: usize) -> impl Iterator<Item = (usize, &Branch)> {
        let indexes = std::iter::successors(Some(index), |&at| self.branches[at].queue.parent);
        indexes.map(|index| (index, &self.branches[index]))
    }

    pub fn edit_accounts(&mut self, job: &Job, mut change: impl FnMut(&mut Account)) {
        let mut next = Some(job.leaf);
        while let Some(branch) = next.map(|index| &mut self.branches[index]) {
            change(&mut branch.all);
            change(branch.users.entry(job.ask.uid).or_default());
            next = branch.queue.parent;
        }
    }

    /// Counts so many more of the job's tasks, or so many fewer.
    pub fn charge(&mut self, job: &Job, now: i64, soon: i64) {
        let change = |count: i64| {
            let amounts = job.shape().resources.times(count.unsigned_abs() as u32);
            move |sum: &mut Quantities| {
                if count < 0 { sum.debit(&amounts) } else { sum.add(&amounts) }
            }
        };
        let (change_now, change_soon) = (change(now), change(soon));
        self.edit_accounts(job, |account| {
            change_now(&mut account.now);
            change_soon(&mut account.soon);
        });
    }

    /// The narrowest comes first.
    pub fn quotas(&self, job: &Job) -> impl Iterator<Item = Quota<'_>> {
        let uid = job.ask.uid;
        let maxima = self.path(job.leaf).map(|(index, Branch { queue, all, .. })| Quota {
            scope: (index, None),
            limits: &queue.max,
            account: all,
        });
        let per_user = self.path(job.leaf).find(|(_, branch)| branch.queue.max_per_user.is_some());
        let per_user = per_user.and_then(|(index, Branch { queue, users, .. })| {
            let (limits, account) = (queue.max_per_user.as_ref()?, users.get(&uid)?);
            Some(Quota { scope: (index, Some(uid)), limits, account })
        });
        per_user.into_iter().chain(maxima.filter(|quota| !quota.limits.is_empty()))
    }

    /// Puts the job in line or takes it out, by whether it wants room.
    pub fn follow(&mut self, job: &mut Job) {
        if !job.wants_room() {
            self.leave_line(job);
        } else if !std::mem::replace(&mut job.is_in_line, true) {
            // So that `quotas` finds an account for its user.
            self.edit_accounts(job, |_| ());
            let (leaf, key) = job.line();
            self.branches[leaf].lines.entry(key).or_default().insert(&job.ask.shape, job.place());
        }
    }

    pub fn leave_line(&mut self, job: &mut Job) {
        if std::mem::take(&mut job.is_in_line) {
            self.edit_line(job.line(), |line| line.remove(&job.ask.shape, job.place()));
        }
    }

    pub fn line(&self, (leaf, key): LineId) -> Option<&Line> {
        self.branches[leaf].lines.get(&key)
    }

    pub fn edit_line(&mut self, (leaf, key): LineId, change: impl FnOnce(&mut Line)) {
        let lines = &mut self.branches[leaf].lines;
        let Some(line) = lines.get_mut(&key) else { return };
        change(line);
        if line.is_empty() {
            lines.remove(&key);
        }
    }

    pub fn unpark(&mut self, line: LineId, shape: &Arc<Shape>) {
        self.edit_line(line, |line| line.set_parked(shape, false));
    }
}

impl Quota<'_> {
    pub fn has_room_for(&self, wanted: &Quantities) -> bool {
        let Account { now, soon, .. } = self.account;
        [now, soon].into_iter().all(|used| self.limits.passed_by(used, wanted).is_none())
    }
}

impl Scheduler {
    pub fn rules_of(&self, job: JobId) -> Option<&Rules> {
        Some(&self.tree.branches[self.jobs.get(&job)?.leaf].queue.rules)
    }

    /// Each queue of the file, and then each that is gone from it and still has tasks.
    pub fn queue_use(&self) -> impl Iterator<Item = QueueUse<'_>> {
        let Tree { config, branches, .. } = &self.tree;
        let mut pending = vec![Quantities::default(); branches.len()];
        for job in self.jobs.values().filter(|job| !job.ready.is_empty()) {
            let amounts = job.shape().resources.times(job.ready.len() as u32);
            self.tree.path(job.leaf).for_each(|(index, _)| pending[index].add(&amounts));
        }
        let all = branches.iter().zip(pending).enumerate().map(|(index, (branch, pending))| {
            let is_removed = index >= config.0.len();
            let takes_jobs = !is_removed && config.is_leaf(index);
            QueueUse {
                queue: &branch.queue,
                takes_jobs,
                is_removed,
                used: &branch.all.now,
                pending,
            }
        });
        all.filter(|queue| {
            !queue.is_removed || [queue.used, &queue.pending] != [&Quantities::default(); 2]
        })
    }
}
