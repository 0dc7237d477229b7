//! Whom a job may evict, and from when: borrowers by its queue's guarantee, lower priorities by its
//! `preempt_by_priority`, and idle tasks. A queue that uses more than its guarantee is *borrowing*.

use std::collections::BTreeMap;

use super::{
    job::{Job, Priority},
    queue_tree::{QueueState, ROOT},
    state::Scheduler,
};
use crate::model::{CPUS, GPUS, MEM, MonotonicTime, Quantities, Scalar};

/// A guarantee of a tenth of the GPUs implies one of a tenth of these, unless it names them itself.
const IMPLIED: [&str; 2] = [CPUS, MEM];

/// Where in the queue tree a job may look for victims.
#[derive(Default)]
pub(super) struct PreemptionScope {
    /// The job's queue and each queue above it, with what the job may claim from the other branches
    /// beneath that queue.
    ancestors: BTreeMap<usize, Claim>,
    /// The job's queue and priority, if it may evict lower priorities there.
    own: Option<(usize, i32)>,
    takes_idle_gpus: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Nothing,
    /// What they have borrowed.
    Borrowed,
    /// Also their excess of [`IMPLIED`], since the job's own queues would have none.
    Excess,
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
        let scope = self
            .scope_of_guarantees(job)
            .or_else(|| (own.is_some() || takes_idle_gpus).then(PreemptionScope::default))?;
        Some(PreemptionScope { own, takes_idle_gpus, ..scope })
    }

    /// Whether the job could preempt once some other task has started, whatever runs now.
    pub(super) fn may_come_to_preempt(&self, job: &Job) -> bool {
        self.tree.queues[job.leaf].config.rules.preempts_by_priority
            || self.claims_of(job).is_some()
    }

    /// `None` if no guarantee covers the job.
    fn claims_of(&self, job: &Job) -> Option<BTreeMap<usize, Claim>> {
        let demand = job.demand();
        // The loop goes from the leaf to the root, and the flags cover the queues visited so far.
        let (mut is_guaranteed, mut has_guaranteed_gpus) = (false, false);
        let (mut fits_guarantees, mut fits_implied) = (true, true);
        let mut ancestors = BTreeMap::new();
        for (index, queue) in self.tree.path_to_root(job.leaf) {
            let claim = if !(is_guaranteed && fits_guarantees)
                || (job.shape().was_evicted_for_excess && !fits_implied)
            {
                Claim::Nothing
            } else if has_guaranteed_gpus && fits_implied {
                Claim::Excess
            } else {
                Claim::Borrowed
            };
            ancestors.insert(index, claim);
            is_guaranteed |= queue.guarantees_some_of(&demand);
            has_guaranteed_gpus |= demand.get(GPUS) > Scalar::ZERO
                && queue.config.guaranteed.iter().any(|(name, _)| name == GPUS);
            fits_guarantees &= queue.guarantee_covers(&demand);
            fits_implied &=
                !IMPLIED.iter().any(|name| self.exceeds_implied(queue, name, demand.get(name)));
        }
        ancestors.values().any(|claim| *claim > Claim::Nothing).then_some(ancestors)
    }

    /// `None` if no guarantee covers the job, or no queue has anything that it may claim.
    pub(super) fn scope_of_guarantees(&self, job: &Job) -> Option<PreemptionScope> {
        let scope = PreemptionScope { ancestors: self.claims_of(job)?, ..Default::default() };
        let has_victims = |(index, queue): (usize, &QueueState)| {
            queue.total.current != Quantities::default()
                && (self.may_evict_from(&scope, index)
                    || IMPLIED.iter().any(|name| self.may_evict_for(&scope, index, name)))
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

    /// The same, by guarantees alone.
    fn may_evict_from(&self, scope: &PreemptionScope, victim_queue: usize) -> bool {
        self.is_branch_over(scope, Claim::Borrowed, victim_queue, QueueState::is_borrowing)
    }

    /// Whether a task of that queue may be evicted to free `resource`, which is one of [`IMPLIED`].
    pub(super) fn may_evict_for(
        &self,
        scope: &PreemptionScope,
        victim_queue: usize,
        resource: &str,
    ) -> bool {
        let is_over = |queue: &QueueState| {
            queue.is_borrowing() || self.exceeds_implied(queue, resource, Scalar::ZERO)
        };
        self.is_branch_over(scope, Claim::Excess, victim_queue, is_over)
    }

    /// Whether each queue from the victim's up to the ancestor that it shares with the preemptor is over
    /// its guarantee.
    fn is_branch_over(
        &self,
        scope: &PreemptionScope,
        needed: Claim,
        victim_queue: usize,
        is_over: impl Fn(&QueueState) -> bool,
    ) -> bool {
        for (index, queue) in self.tree.path_to_root(victim_queue) {
            if let Some(&claim) = scope.ancestors.get(&index) {
                return claim >= needed && index != victim_queue;
            }
            if !is_over(queue) {
                return false;
            }
        }
        false
    }

    /// Whether the queue, with `more`, has more of `resource` than goes with its guaranteed GPUs.
    fn exceeds_implied(&self, queue: &QueueState, resource: &str, more: Scalar) -> bool {
        let guaranteed =
            |wanted: &str| queue.config.guaranteed.iter().find(|(name, _)| *name == wanted);
        let Some((_, gpus)) = guaranteed(GPUS).filter(|_| guaranteed(resource).is_none()) else {
            return false;
        };
        exceeds_part(
            queue.total.projected.get(resource).plus(more),
            gpus,
            resource,
            &self.nodes.total_with_gpus,
        )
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
        node.tasks.iter().map(|task| &self.jobs[&task.job]).any(|other| {
            self.may_evict_from(&scope, other.leaf)
                || self
                    .excess_of(other, agent)
                    .iter()
                    .any(|name| self.may_evict_for(&scope, other.leaf, name))
        })
    }

    /// Those of [`IMPLIED`] of which one of the job's tasks has more than goes with its GPUs there.
    pub(super) fn excess_of(&self, job: &Job, agent: &str) -> Vec<&'static str> {
        let Some(node) = self.nodes.get(agent) else { return Vec::new() };
        let exceeds = |name: &&str| {
            exceeds_part(job.footprint.get(name), job.gpus_and_instances(), name, &node.total)
        };
        IMPLIED.into_iter().filter(exceeds).collect()
    }
}

/// Whether `amount` is a larger part of the `resource` in `whole` than `gpus` is of its GPUs.
fn exceeds_part(amount: Scalar, gpus: Scalar, resource: &str, whole: &Quantities) -> bool {
    let product = |a: Scalar, b: Scalar| u128::from(a.thousandths()) * u128::from(b.thousandths());
    product(amount, whole.get(GPUS)) > product(gpus, whole.get(resource))
}
