//! Changes to queues, agents, jobs and tasks. Each one updates all the accounts that it touches:
//! the job's, its queues' and its agent's.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    job::{Allocation, Job, JobRequest, Placed, TaskCounts},
    nodes::{AgentOffer, Nodes},
    queue_tree::QueueTree,
    state::Scheduler,
};
use crate::model::{JobId, MonotonicTime, Queues, TaskId};

impl Scheduler {
    /// Replaces the queues, and counts every job again in the new ones.
    pub fn set_queues(&mut self, queues: Arc<Queues>) {
        self.tree = QueueTree::new(queues);
        self.parked.clear();
        for job in self.jobs.values_mut() {
            job.leaf = self.tree.leaf_for(&job.request.queue);
            job.is_queued = false;
            self.tree.recount(job, TaskCounts::default(), job.task_counts());
            for (&index, placed) in &job.placed {
                self.tree.add_placed(job, index, placed);
            }
            self.tree.sync_user_queue(job);
        }
    }

    /// Adds an agent, or updates what it offers.
    pub fn set_agent(&mut self, name: &str, agent: AgentOffer<'_>) {
        let is_open = agent.is_open;
        let open_offer = |nodes: &Nodes| {
            nodes.get(name).filter(|node| node.is_open).map(|node| node.offer.clone())
        };
        let before = open_offer(&self.nodes);
        self.nodes.set(name, agent, &self.jobs);
        if is_open && open_offer(&self.nodes) != before {
            for (id, shape) in self.parked.drain(..) {
                self.tree.edit_user_queue(id, |queue| queue.set_parked(&shape, false));
            }
        }
    }

    /// The agent's tasks must have been released first.
    pub fn remove_agent(&mut self, name: &str) {
        self.nodes.remove(name);
    }

    pub fn add_job(&mut self, id: JobId, request: JobRequest) {
        let leaf = self.tree.leaf_for(&request.queue);
        self.jobs.insert(id, Box::new(Job::new(id, request, leaf)));
    }

    /// The job's tasks must have been withdrawn or released first.
    pub fn remove_job(&mut self, id: JobId) {
        self.cancel_promises_to(id);
        self.jobs.remove(&id);
    }

    /// Replaces what the job asks for, but for its image and the agents that it excludes. Its queue and
    /// resources may differ only while none of its tasks is placed.
    pub fn update_job(&mut self, id: JobId, mut request: JobRequest) {
        let Some(job) = self.jobs.get(&id) else { return };
        let shape = Arc::make_mut(&mut request.shape);
        shape.excluded = job.shape().excluded.clone();
        shape.image = job.shape().image;
        if request.queue != job.request.queue || request.shape.resources != job.shape().resources {
            self.cancel_promises_to(id);
            self.end_protection(id);
        }
        let leaf = self.tree.leaf_for(&request.queue);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.tree.leave_user_queue(job);
        for (&index, placed) in &job.placed {
            self.tree.remove_placed(job, index, placed);
        }
        job.footprint = Arc::new(request.shape.footprint());
        job.request = request;
        job.leaf = leaf;
        for (&index, placed) in &job.placed {
            self.tree.add_placed(job, index, placed);
        }
        self.tree.sync_user_queue(job);
    }

    /// The job loses what it has earned by waiting.
    pub fn end_protection(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.protection_order = None;
            job.backfill_agents = Vec::new();
            job.search_backoff = Duration::ZERO;
        }
    }

    /// Turns a gang into an ordinary job, whose tasks are placed one by one.
    pub fn disband(&mut self, id: JobId) {
        self.cancel_promises_to(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.tree.leave_user_queue(job);
        Arc::make_mut(&mut job.request.shape).together = 1;
        self.tree.sync_user_queue(job);
    }

    /// Replaces the agents that the job may not run on.
    pub fn set_excluded(&mut self, id: JobId, excluded: BTreeSet<String>) {
        if self.jobs.get(&id).is_none_or(|job| job.shape().excluded == excluded) {
            return;
        }
        self.cancel_promises_to(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.tree.leave_user_queue(job);
        Arc::make_mut(&mut job.request.shape).excluded = excluded;
        self.tree.sync_user_queue(job);
    }

    /// Whether the agents that pass `filter` could take the job's next placement, were they all open
    /// and idle. It ignores what the job excludes.
    pub fn could_run_on(&self, id: JobId, filter: impl Fn(&str) -> bool) -> bool {
        let Some(job) = self.jobs.get(&id) else { return false };
        let mut tasks: u32 = 0;
        self.nodes.candidates(job).filter(|(name, _)| filter(name)).any(|(_, node)| {
            tasks = tasks.saturating_add(node.registered.tasks_that_fit_when_idle(job));
            tasks >= job.shape().together
        })
    }

    /// Has the task's next placement prefer any other agent.
    pub fn set_failed_on(&mut self, task: TaskId, agent: &str) {
        if let Some(job) = self.jobs.get_mut(&task.job) {
            job.failed_on.insert(task.index, agent.into());
        }
    }

    /// Makes a task wait to be placed. `since` is when its job began to wait.
    pub fn enqueue(&mut self, task: TaskId, since: MonotonicTime) {
        // A typo such as `--mem 64T` would skew the mean of its kind. Just after a restart, no agent
        // is open to tell.
        if let Some(job) = self.jobs.get(&task.job)
            && (self.nodes.are_all_closed() || self.nodes.could_run(job))
        {
            self.mix.learn((&*job.footprint).into());
        }

        if let Some(job) = self.jobs.get_mut(&task.job)
            && std::mem::take(&mut job.is_evicted_for_excess)
        {
            self.tree.leave_user_queue(job);
            Arc::make_mut(&mut job.request.shape).was_evicted_for_excess = true;
        }
        self.edit_job(task.job, |job| {
            job.pending.insert(task.index);
            job.waiting_since = since;
        });
    }

    /// Undoes `enqueue`.
    pub fn withdraw(&mut self, task: TaskId) {
        self.edit_job(task.job, |job| job.pending.remove(&task.index));
    }

    /// Counts a task as placed. A pass does this for the tasks that it places, so the master calls
    /// it only for others, such as those that it loads from the store.
    pub fn occupy(&mut self, task: TaskId, placed: Placed) {
        self.edit_job(task.job, |job| {
            job.pending.remove(&task.index);
            job.failed_on.remove(&task.index);
            job.placed.insert(task.index, placed.clone());
        });
        let Some(job) = self.jobs.get(&task.job) else { return };
        self.tree.add_placed(job, task.index, &placed);
        self.nodes.edit(&placed.agent, |node| {
            node.tasks.insert(task);
            node.used_ports.extend(&placed.ports);
            node.last_port = placed.ports.last().copied().unwrap_or(node.last_port);
            node.offer.add_task(&mut node.load, job, &placed);
        });
    }

    /// Frees the resources of a task whose attempt has ended.
    pub fn release(&mut self, task: TaskId) {
        self.set_stopping_and_reachable(task, false, true);
        self.set_idle(task, false);
        let removed = self.edit_job(task.job, |job| job.placed.remove(&task.index));
        let Some(placed) = removed.flatten() else { return };
        let job = &self.jobs[&task.job];
        self.tree.remove_placed(job, task.index, &placed);
        self.nodes.edit(&placed.agent, |node| {
            node.tasks.remove(&task);
            for port in &placed.ports {
                node.used_ports.remove(port);
            }
            node.offer.remove_task(&mut node.load, job, &placed);
        });
    }

    /// Records whether a placed task has been told to stop, and whether its agent is reachable.
    ///
    /// A stopping task's room can be promised without an eviction. That holds only while its agent
    /// is reachable, because otherwise nobody knows when the task will end.
    pub fn set_stopping_and_reachable(
        &mut self,
        task: TaskId,
        is_stopping: bool,
        is_reachable: bool,
    ) {
        self.edit_job(task.job, |job| set_member(&mut job.unreachable, task.index, !is_reachable));
        self.set_stopping(task, is_stopping && is_reachable);
    }

    /// Lets any job that wants GPUs evict the placed task, or undoes that. Returns true for a change.
    pub fn set_idle(&mut self, task: TaskId, is_idle: bool) -> bool {
        let Some(job) = self.jobs.get_mut(&task.job) else { return false };
        let before = job.idle.len();
        set_member(&mut job.idle, task.index, is_idle && job.placed.contains_key(&task.index));
        self.idle_tasks = self.idle_tasks + job.idle.len() - before;
        job.idle.len() != before
    }

    /// Does nothing unless the task is placed.
    pub(super) fn set_stopping(&mut self, task: TaskId, is_stopping: bool) {
        let agent = self.edit_job(task.job, |job| {
            let agent = job.placed.get(&task.index)?.agent.clone();
            set_member(&mut job.stopping, task.index, is_stopping);
            Some(agent)
        });
        if let Some(node) = agent.flatten().and_then(|agent| self.nodes.get_mut(&agent)) {
            set_member(&mut node.stopping, task, is_stopping);
        }
    }

    /// Keeps `allocation` for the job's next placement.
    pub(super) fn promise(&mut self, id: JobId, allocation: Allocation) {
        self.edit_job(id, |job| job.promised += job.shape().together);
        for (name, count) in &allocation {
            if let Some(node) = self.nodes.get_mut(name) {
                *node.promised.entry(id).or_default() += count;
            }
        }
        self.promises.push((id, allocation));
    }

    /// Undoes `promise` in the accounts. The caller has taken the promise out of `self.promises`.
    pub(super) fn undo_promise(&mut self, id: JobId, allocation: &Allocation) {
        self.edit_job(id, |job| job.promised -= job.shape().together);
        for (name, count) in allocation {
            let Some(node) = self.nodes.get_mut(name) else { continue };
            match node.promised.get_mut(&id) {
                Some(promised) if *promised > *count => *promised -= count,
                _ => _ = node.promised.remove(&id),
            }
        }
    }

    fn cancel_promises_to(&mut self, id: JobId) {
        if !self.has_promised_room(id) {
            return;
        }
        let cancelled: Vec<_> = self.promises.extract_if(.., |(job, _)| *job == id).collect();
        for (_, allocation) in &cancelled {
            self.undo_promise(id, allocation);
        }
    }

    /// Records that the job was placed or promised room. Its queues and its user then lose ties to
    /// those that were served earlier, and the job loses what it had earned by waiting.
    pub(super) fn record_served(&mut self, id: JobId) {
        self.end_protection(id);
        let Some(job) = self.jobs.get(&id) else { return };
        self.sequence += 1;
        self.tree.edit_accounts(job, |account| {
            account.last_served = self.sequence;
            account.active_at = self.now;
        });
    }

    /// Changes a job, and then brings its queues' accounts and its user queue up to date. Returns
    /// `None` if there is no such job.
    pub(super) fn edit_job<T>(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut Job) -> T,
    ) -> Option<T> {
        let job = self.jobs.get_mut(&id)?;
        let before = job.task_counts();
        let had_no_pending = job.pending.is_empty();
        let result = change(job);
        if job.pending.is_empty() != had_no_pending {
            self.images.recount(job);
        }
        let after = job.task_counts();
        if before != after {
            self.tree.recount(job, before, after);
        }
        self.tree.sync_user_queue(job);
        Some(result)
    }
}

fn set_member<T: Ord>(set: &mut BTreeSet<T>, item: T, is_member: bool) {
    if is_member {
        set.insert(item);
    } else {
        set.remove(&item);
    }
}
