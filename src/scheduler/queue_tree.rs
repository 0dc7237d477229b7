//! The tree of queues: what each queue and each user in it uses, which jobs wait there, and which
//! quotas apply. A queue is named by its index in [`QueueTree::queues`].

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    job::{Job, Placed, TaskCounts},
    user_queue::{UserQueue, UserQueueId},
};
use crate::model::{Limits, MonotonicTime, Quantities, Queue, Queues, TaskId};

/// The index of the root queue.
pub(super) const ROOT: usize = 0;

pub(super) struct QueueTree {
    pub config: Arc<Queues>,
    /// The queues of `config`, followed by those that it no longer has but that jobs still name.
    pub queues: Vec<QueueState>,
    /// What [`Self::leaf_for`] has returned for each name.
    leaves: BTreeMap<String, usize>,
}

pub(super) struct QueueState {
    pub config: Queue,
    /// What all users together use, in this queue and those beneath it.
    pub total: Account,
    /// The same for each user, by uid.
    pub users: BTreeMap<u32, Account>,
    /// The jobs that wait. Only a leaf has any.
    pub user_queues: BTreeMap<UserQueueId, UserQueue>,
    /// For a leaf: how many placed tasks have each priority.
    pub placed_by_priority: BTreeMap<i32, u32>,
}

#[derive(Clone, Default)]
pub(super) struct Account {
    /// What the placed tasks use.
    pub current: Quantities,
    /// The same without the stopping tasks, and with the promised ones.
    pub projected: Quantities,
    /// A sequence number from when it was last given room. Of two with equal shares, the one with
    /// the lower number goes first.
    pub last_served: u64,
    /// Past use in hours, as far as it has not faded. Fair share counts an hour of something like one
    /// more of it in use now.
    pub past: Quantities,
    /// When it was last seen to have a task.
    pub active_at: MonotonicTime,
    /// The placed tasks that have a time limit, by when they are sure to have ended.
    pub deadlines: BTreeSet<(MonotonicTime, TaskId)>,
}

/// A queue's `max`, or its `max_per_user` for one user, with the account that it limits.
#[derive(Clone, Copy)]
pub(super) struct Quota<'a> {
    pub id: QuotaId,
    pub limits: &'a Limits,
    pub account: &'a Account,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QuotaId {
    pub queue: usize,
    /// The user for a `max_per_user`, and `None` for a `max`.
    pub uid: Option<u32>,
}

/// One row of `berth queues`.
pub struct QueueUse<'a> {
    pub queue: &'a Queue,
    pub takes_jobs: bool,
    /// It is no longer in the queue file.
    pub is_removed: bool,
    pub used: &'a Quantities,
    /// What its waiting tasks ask for.
    pub pending: Quantities,
}

impl QueueState {
    fn new(config: Queue) -> Self {
        Self {
            config,
            total: Account::default(),
            users: BTreeMap::new(),
            user_queues: BTreeMap::new(),
            placed_by_priority: BTreeMap::new(),
        }
    }
}

impl QueueTree {
    pub fn new(config: Arc<Queues>) -> Self {
        let queues = config.0.iter().cloned().map(QueueState::new).collect();
        Self { config, queues, leaves: BTreeMap::new() }
    }

    /// A copy in which no job waits.
    pub fn without_waiting_jobs(&self) -> Self {
        let copy = |queue: &QueueState| QueueState {
            total: queue.total.clone(),
            users: queue.users.clone(),
            placed_by_priority: queue.placed_by_priority.clone(),
            ..QueueState::new(queue.config.clone())
        };
        let queues = self.queues.iter().map(copy).collect();
        Self { config: self.config.clone(), queues, leaves: self.leaves.clone() }
    }

    /// The leaf in which the jobs of the named queue are counted.
    ///
    /// If a new queue file has removed that queue, or has given it children, a leaf is added
    /// beneath the nearest queue that is left. The jobs then stay within that queue's limits.
    pub fn leaf_for(&mut self, name: &str) -> usize {
        if let Some(&leaf) = self.leaves.get(name) {
            return leaf;
        }
        let mut names_to_root =
            std::iter::successors(Some(name), |name| Some(name.rsplit_once('.')?.0));
        let nearest = names_to_root.find_map(|name| self.config.find(name)).unwrap_or(ROOT);
        let leaf = if self.config.is_leaf(nearest) && self.config.find(name).is_some() {
            nearest
        } else {
            let rules = self.queues[nearest].config.rules.clone();
            self.queues.push(QueueState::new(Queue::new(name, Some(nearest), rules)));
            self.queues.len() - 1
        };
        self.leaves.insert(name.to_owned(), leaf);
        leaf
    }

    /// That queue, its parent, and so on up to the root, each with its index.
    pub fn path_to_root(&self, index: usize) -> impl Iterator<Item = (usize, &QueueState)> {
        let indexes = std::iter::successors(Some(index), |&child| self.queues[child].config.parent);
        indexes.map(|index| (index, &self.queues[index]))
    }

    /// Changes each account that the job counts in: the total and its user's, from leaf to root.
    pub fn edit_accounts(&mut self, job: &Job, mut change: impl FnMut(&mut Account)) {
        let mut next = Some(job.leaf);
        while let Some(index) = next {
            let queue = &mut self.queues[index];
            change(&mut queue.total);
            change(queue.users.entry(job.request.uid).or_default());
            next = queue.config.parent;
        }
    }

    /// Updates the accounts after the job's number of tasks has gone from `before` to `after`.
    pub fn recount(&mut self, job: &Job, before: TaskCounts, after: TaskCounts) {
        let adjuster = |before: u32, after: u32| {
            let difference = job.shape().resources.times(before.abs_diff(after));
            move |sum: &mut Quantities| match after.cmp(&before) {
                Ordering::Greater => sum.add(&difference),
                Ordering::Less => sum.debit(&difference),
                Ordering::Equal => {}
            }
        };
        let adjust_current = adjuster(before.current, after.current);
        let adjust_projected = adjuster(before.projected, after.projected);
        self.edit_accounts(job, |account| {
            adjust_current(&mut account.current);
            adjust_projected(&mut account.projected);
        });
    }

    /// Records the priority of the job's task `index`, and when it is sure to have ended.
    pub fn add_placed(&mut self, job: &Job, index: u32, placed: &Placed) {
        *self.queues[job.leaf].placed_by_priority.entry(job.request.priority).or_default() += 1;
        if let Some(deadline) = job.deadline_from(placed.since) {
            let entry = (deadline, TaskId { job: job.id, index });
            self.edit_accounts(job, |account| _ = account.deadlines.insert(entry));
        }
    }

    pub fn remove_placed(&mut self, job: &Job, index: u32, placed: &Placed) {
        let counts = &mut self.queues[job.leaf].placed_by_priority;
        match counts.get_mut(&job.request.priority) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = counts.remove(&job.request.priority),
        }
        if let Some(deadline) = job.deadline_from(placed.since) {
            let entry = (deadline, TaskId { job: job.id, index });
            self.edit_accounts(job, |account| _ = account.deadlines.remove(&entry));
        }
    }

    /// The quotas that apply to the job: the nearest `max_per_user`, and then each `max` from its
    /// leaf up to the root.
    pub fn quotas(&self, job: &Job) -> impl Iterator<Item = Quota<'_>> {
        let uid = job.request.uid;
        let nearest_with_user_limit =
            self.path_to_root(job.leaf).find(|(_, queue)| queue.config.max_per_user.is_some());
        let of_user = nearest_with_user_limit.and_then(|(index, queue)| {
            Some(Quota {
                id: QuotaId { queue: index, uid: Some(uid) },
                limits: queue.config.max_per_user.as_ref()?,
                account: queue.users.get(&uid)?,
            })
        });
        let of_queues = self.path_to_root(job.leaf).map(|(index, queue)| Quota {
            id: QuotaId { queue: index, uid: None },
            limits: &queue.config.max,
            account: &queue.total,
        });
        of_user.into_iter().chain(of_queues.filter(|quota| !quota.limits.is_empty()))
    }

    /// Puts the job in its user queue if it needs a placement, and otherwise takes it out.
    pub fn sync_user_queue(&mut self, job: &mut Job) {
        if !job.needs_placement() {
            self.leave_user_queue(job);
        } else if !job.is_queued {
            job.is_queued = true;
            // This creates the user's accounts, which `quotas` and the order of jobs look up.
            self.edit_accounts(job, |_| ());
            self.queues[job.leaf].user_queues.entry(UserQueueId::of(job)).or_default().insert(job);
        }
    }

    pub fn leave_user_queue(&mut self, job: &mut Job) {
        if job.is_queued {
            job.is_queued = false;
            self.edit_user_queue(UserQueueId::of(job), |queue| queue.remove(job));
        }
    }

    pub fn user_queue(&self, id: UserQueueId) -> Option<&UserQueue> {
        self.queues[id.leaf].user_queues.get(&id)
    }

    /// Changes a user queue if it exists, and drops it if it is left empty.
    pub fn edit_user_queue(&mut self, id: UserQueueId, change: impl FnOnce(&mut UserQueue)) {
        let user_queues = &mut self.queues[id.leaf].user_queues;
        let Some(user_queue) = user_queues.get_mut(&id) else { return };
        change(user_queue);
        if user_queue.is_empty() {
            user_queues.remove(&id);
        }
    }

    /// Each queue of the queue file, and then each that was removed from it and still has tasks.
    pub fn usage<'a>(
        &'a self,
        jobs: impl Iterator<Item = &'a Job>,
    ) -> impl Iterator<Item = QueueUse<'a>> {
        let mut pending = vec![Quantities::default(); self.queues.len()];
        for job in jobs.filter(|job| !job.pending.is_empty()) {
            let amounts = job.shape().resources.times(job.pending.len() as u32);
            for (index, _) in self.path_to_root(job.leaf) {
                pending[index].add(&amounts);
            }
        }
        self.queues.iter().zip(pending).enumerate().filter_map(|(index, (queue, pending))| {
            let used = &queue.total.current;
            let is_removed = index >= self.config.0.len();
            let takes_jobs = !is_removed && self.config.is_leaf(index);
            let has_tasks = *used != Quantities::default() || pending != Quantities::default();
            let usage = QueueUse { queue: &queue.config, takes_jobs, is_removed, used, pending };
            (!is_removed || has_tasks).then_some(usage)
        })
    }
}

impl Quota<'_> {
    /// Whether `demand` fits within it both now and as projected. A task that fitted only now
    /// would take what is promised to a preemptor.
    pub fn allows(&self, demand: &Quantities) -> bool {
        self.allows_beside(&self.account.current, demand) && self.will_allow(demand)
    }

    /// Whether `demand` fits within it as projected.
    pub fn will_allow(&self, demand: &Quantities) -> bool {
        self.allows_beside(&self.account.projected, demand)
    }

    pub fn allows_beside(&self, used: &Quantities, demand: &Quantities) -> bool {
        self.limits.exceeded_by(used, demand).is_none()
    }
}
