//! Whom a job may evict, and from when: borrowers by its queue's guarantee, lower priorities by its
//! `preempt_by_priority`, and idle tasks. A queue that uses more than its guarantee is *borrowing*.

use std::collections::BTreeMap;

use super::{
    job::{Job, Priority},
    queue_tree::{QueueState, ROOT},
    state::Scheduler,
};
use crate::model::{GPUS, MonotonicTime, Quantities, Scalar};

/// Where in the queue tree a job may look for victims.
pub(super) struct PreemptionScope {
    /// The job's queue and each queue above it, with whether the job may evict from the other
    /// branches beneath that queue.
    ancestors: BTreeMap<usize, bool>,
    /// The job's queue and priority, if it may evict lower priorities there.
    own: Option<(usize, i32)>,
    takes_idle_gpus: bool,
}

impl QueueState {
    /// Whether its projected use plus `demand` is within its guarantee of every resource.
    pub fn guarantee_covers(&self, demand: &Quantities) -> bool {
        self.config.guaranteed.iter().all(|(resource, guaranteed)| {
            self.total.projected.get(resource).plus(demand.get(resource)) <= guaranteed
        })
    }

    /// Whether its guarantee names a resource in `demand`. Without this test, a guarantee of GPUs
    /// would cover any number of tasks that want none.
    pub fn guarantees_some_of(&self, demand: &Quantities) -> bool {
        self.config.guaranteed.iter().any(|(resource, _)| demand.get(resource) > Scalar::ZERO)
    }

    /// A queue with no guarantee is always borrowing.
    fn is_borrowing(&self) -> bool {
        self.config.guaranteed.is_empty() || !self.guarantee_covers(&Quantities::default())
    }
}

impl Scheduler {
    /// `None` if there is nobody whom the job may evict.
    pub(super) fn preemption_scope(&self, job: &Job) -> Option<PreemptionScope> {
        let leaf = &self.tree.queues[job.leaf];
        let may_evict_own = leaf.config.rules.preempts_by_priority
            && leaf
                .placed_by_priority
                .keys()
                .next()
                .is_some_and(|lowest| *lowest < job.request.priority);
        let own = may_evict_own.then_some((job.leaf, job.request.priority));
        let takes_idle_gpus = self.idle_tasks > 0 && job.footprint.get(GPUS) > Scalar::ZERO;
        let ancestors = self.scope_of_guarantees(job).map(|scope| scope.ancestors);
        (ancestors.is_some() || own.is_some() || takes_idle_gpus).then(|| PreemptionScope {
            ancestors: ancestors.unwrap_or_default(),
            own,
            takes_idle_gpus,
        })
    }

    /// `None` if no guarantee covers the job, or no queue within its scope is borrowing.
    pub(super) fn scope_of_guarantees(&self, job: &Job) -> Option<PreemptionScope> {
        let demand = job.demand();
        // The loop goes from the leaf to the root, and both flags cover the queues visited so far.
        let mut is_guaranteed = false;
        let mut fits_guarantees = true;
        let mut ancestors = BTreeMap::new();
        for (index, queue) in self.tree.path_to_root(job.leaf) {
            ancestors.insert(index, is_guaranteed && fits_guarantees);
            is_guaranteed |= queue.guarantees_some_of(&demand);
            fits_guarantees &= queue.guarantee_covers(&demand);
        }
        if !ancestors.values().any(|may_evict| *may_evict) {
            return None;
        }
        let scope = PreemptionScope { ancestors, own: None, takes_idle_gpus: false };
        let has_victims = |(index, queue): (usize, &QueueState)| {
            queue.total.current != Quantities::default() && self.may_evict_from(&scope, index)
        };
        // A stopping task helps too, since its room can be promised.
        let cluster = &self.tree.queues[ROOT].total;
        let has_stopping_tasks = cluster.current != cluster.projected;
        let can_help = has_stopping_tasks || self.tree.queues.iter().enumerate().any(has_victims);
        can_help.then_some(scope)
    }

    /// Whether a task of that queue and priority may be the next victim.
    pub(super) fn may_evict(
        &self,
        scope: &PreemptionScope,
        queue: usize,
        priority: Priority,
    ) -> bool {
        (priority.is_none() && scope.takes_idle_gpus)
            || scope.own.is_some_and(|(own, above)| queue == own && priority < Some(above))
            || self.may_evict_from(scope, queue)
    }

    /// The same, by guarantees alone. Each queue from there up to the
    /// ancestor that it shares with the preemptor must be borrowing.
    fn may_evict_from(&self, scope: &PreemptionScope, victim_queue: usize) -> bool {
        for (index, queue) in self.tree.path_to_root(victim_queue) {
            if let Some(&may_evict) = scope.ancestors.get(&index) {
                return may_evict && index != victim_queue;
            }
            if !queue.is_borrowing() {
                return false;
            }
        }
        false
    }

    /// When the job will have waited for its queue's `preemption_delay`.
    pub(super) fn may_preempt_at(&self, job: &Job) -> MonotonicTime {
        job.waiting_since.plus(self.tree.queues[job.leaf].config.rules.preemption_delay)
    }

    /// Whether that agent runs a task that the job could evict now, by its guarantee.
    pub(super) fn could_preempt_on(&self, job: &Job, agent: &str, now: MonotonicTime) -> bool {
        if now < self.may_preempt_at(job) {
            return false;
        }
        let Some(scope) = self.scope_of_guarantees(job) else { return false };
        let Some(node) = self.nodes.get(agent) else { return false };
        node.tasks.iter().any(|task| self.may_evict_from(&scope, self.jobs[&task.job].leaf))
    }
}
