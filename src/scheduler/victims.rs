//! The search for the cheapest set of victims that frees enough on one agent, or within quotas.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{
    dominant_share::{Share, ShareScale},
    guarantees::PreemptionScope,
    job::{AgentName, Job, Priority},
    queue_tree::ROOT,
    state::Scheduler,
};
use crate::model::{GPUS, GpuGrant, JobId, MonotonicTime, Quantities, Scalar, TaskId};

/// How often each search may backtrack. After that it draws on a budget that all searches of the
/// pass share. When that is spent too, it settles for the best set so far.
const BACKTRACKS_PER_SEARCH: usize = 32;

/// The job that room is made for.
pub(super) struct Preemptor {
    pub job: JobId,
    pub scope: PreemptionScope,
    /// Only agents that have its image will do. Elsewhere the victims may as well work on during the pull.
    pub needs_image: bool,
}

/// What the victims must free.
pub(super) enum Goal {
    /// Room for that many of the preemptor's tasks on that agent.
    RoomOn { agent: AgentName, tasks: u32 },
    /// Room for the preemptor's next placement within each of its quotas.
    Quotas,
}

/// An amount that is still needed to reach a goal.
struct Shortfall {
    /// Only a victim in this queue, or beneath it, helps.
    queue: usize,
    resource: String,
    amount: Scalar,
}

/// What is evicted as a unit: one task, or a whole gang.
#[derive(Clone)]
pub(super) struct Victim {
    pub tasks: Vec<TaskId>,
    pub agents: BTreeSet<AgentName>,
    pub priority: Priority,
    /// The dominant share of all its tasks.
    pub share: Share,
    /// The GPU time that it has had, in thousandths of a GPU times milliseconds.
    pub lost_gpu_time: u128,
    /// CPUs or memory, if it has more of that than goes with its GPUs on the goal's agent.
    excess: Vec<&'static str>,
    leaf: usize,
    /// What its end frees toward the goal.
    freed: Quantities,
    grant: GpuGrant,
    tie_break: TieBreak,
}

/// Of two equal victims, the one on the first agent by name is evicted, or else the newer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct TieBreak {
    first_agent: Option<AgentName>,
    started: Reverse<(MonotonicTime, TaskId)>,
}

/// The cost of a set of victims, compared field by field. Adding a victim never lowers it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    /// The GPU time that is lost and the share that is evicted, at each priority, the highest first.
    by_priority: Vec<(Priority, (u128, Share))>,
    tasks: usize,
    tie_breaks: Vec<TieBreak>,
}

#[derive(Default)]
pub(super) struct VictimSet {
    pub cost: Cost,
    pub victims: Vec<Victim>,
}

impl Cost {
    fn of<'a>(victims: impl Iterator<Item = &'a Victim>) -> Self {
        let mut shares = BTreeMap::<Priority, (u128, Share)>::new();
        let mut tasks = 0;
        let mut tie_breaks = Vec::new();
        for victim in victims {
            let (lost, share) = shares.entry(victim.priority).or_default();
            *lost = lost.saturating_add(victim.lost_gpu_time);
            *share = share.saturating_add(victim.share);
            tasks += victim.tasks.len();
            tie_breaks.push(victim.tie_break.clone());
        }
        tie_breaks.sort_unstable();
        Self { by_priority: shares.into_iter().rev().collect(), tasks, tie_breaks }
    }
}

impl Victim {
    /// Victims of one class free the same, so the search takes them in the order of their cost.
    ///
    /// The smallest share sorts first. A victim's queue must still be borrowing when that victim is
    /// chosen, and small victims keep their queue over its guarantee the longest.
    fn class(&self) -> (Share, Priority, usize, usize, &Quantities, &GpuGrant, &[&str]) {
        (
            self.share,
            self.priority,
            self.tasks.len(),
            self.leaf,
            &self.freed,
            &self.grant,
            &self.excess,
        )
    }
}

/// The end of a task that shares a GPU may free the whole GPU.
fn round_up_gpus(mut amounts: Quantities) -> Quantities {
    amounts.set(GPUS, Scalar::whole(amounts.get(GPUS).ceil()));
    amounts
}

impl Scheduler {
    /// Counts the victim's tasks as stopping, or undoes that.
    pub(super) fn set_evicted(&mut self, victim: &Victim, is_evicted: bool) {
        for &task in &victim.tasks {
            self.set_stopping(task, is_evicted);
        }
    }

    /// The cheapest set that was found to reach the goal. It is empty if the goal is met already.
    ///
    /// The search marks tasks as stopping to see the effect, and unmarks them before it returns.
    pub(super) fn cheapest_victims(
        &mut self,
        preemptor: &Preemptor,
        goal: &Goal,
        scale: &ShareScale,
        shared_backtracks: &mut usize,
    ) -> Option<VictimSet> {
        let job = &self.jobs[&preemptor.job];
        if !self.is_attainable(job, goal) {
            return None;
        }
        if self.shortfalls(job, goal).is_empty() {
            return Some(VictimSet::default());
        }
        let mut candidates = self.candidates(&preemptor.scope, goal, scale);
        candidates.sort_by(|a, b| {
            (a.class(), a.lost_gpu_time, &a.tie_break).cmp(&(
                b.class(),
                b.lost_gpu_time,
                &b.tie_break,
            ))
        });
        let priorities: BTreeSet<Priority> =
            candidates.iter().map(|victim| victim.priority).collect();
        let priorities = Vec::from_iter(priorities);
        let mut search_up_to = |priority: Priority| {
            let allowed: Vec<&Victim> =
                candidates.iter().filter(|victim| victim.priority <= priority).collect();
            self.branch_and_bound(preemptor, goal, &allowed, shared_backtracks)
        };

        // A search may give up before it finds the best set. Priority matters most, so bisect for
        // the lowest priority up to which the victims are enough.
        let mut best = search_up_to(Some(i32::MAX))?;
        let mut low = 0;
        let mut high = priorities.len() - 1;
        while low < high {
            let middle = low.midpoint(high);
            if let Some(found) = search_up_to(priorities[middle]) {
                if found.cost < best.cost {
                    best = found;
                }
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        Some(best)
    }

    /// Whether the goal would be met if every task were evicted.
    fn is_attainable(&self, job: &Job, goal: &Goal) -> bool {
        let Goal::RoomOn { agent, tasks } = goal else { return true };
        let node = self.nodes.get_eligible(agent, job);
        node.is_some_and(|node| node.offer.tasks_that_fit_when_idle(job) >= *tasks)
            && self.allowed_when_idle(job, agent) >= *tasks
    }

    /// What the goal still needs, beyond what the stopping tasks will free.
    fn shortfalls(&self, job: &Job, goal: &Goal) -> Vec<Shortfall> {
        let mut shortfalls = Vec::new();
        let mut compare = |queue: usize, resource: &str, needed: Scalar, available: Scalar| {
            let amount = needed.checked_sub(available).unwrap_or_default();
            if amount > Scalar::ZERO {
                shortfalls.push(Shortfall { queue, resource: resource.to_owned(), amount });
            }
        };
        match goal {
            Goal::RoomOn { agent, tasks } => {
                let node = self.nodes.get(agent);
                let room = node.map(|node| self.projected_room(node, job)).unwrap_or_default();
                let parts = self.parts_left(job, agent).unwrap_or_default();
                for (resource, amount) in job.footprint.iter() {
                    let parts = parts.iter().filter(|(need, _)| need.get(resource) > Scalar::ZERO);
                    let available = parts
                        .map(|(_, left)| left.get(resource))
                        .fold(room.get(resource), Scalar::min);
                    compare(ROOT, resource, amount.times(*tasks), available);
                }
            }
            Goal::Quotas => {
                let demand = job.demand();
                for quota in self.tree.quotas(job) {
                    for (resource, limit) in quota.limits.iter() {
                        let wanted = demand.get(resource);
                        if wanted > Scalar::ZERO {
                            let needed = quota.account.projected.get(resource).plus(wanted);
                            compare(quota.id.queue, resource, needed, limit);
                        }
                    }
                }
            }
        }
        shortfalls
    }

    /// Every victim that is within `scope` and has a task where the goal is.
    fn candidates(&self, scope: &PreemptionScope, goal: &Goal, scale: &ShareScale) -> Vec<Victim> {
        let nodes: Vec<_> = match goal {
            Goal::RoomOn { agent, .. } => self.nodes.get(agent).into_iter().collect(),
            Goal::Quotas => self.nodes.open().collect(),
        };
        let mut victims = Vec::new();
        let mut gangs_seen = BTreeSet::new();
        for &task in nodes.into_iter().flat_map(|node| node.tasks.difference(&node.stopping)) {
            let job = &self.jobs[&task.job];
            let excess = match goal {
                Goal::RoomOn { agent, .. } => self.excess_of(job, agent),
                Goal::Quotas => Vec::new(),
            };
            let is_within_scope =
                self.may_evict(scope, job.leaf, job.eviction_priority(task.index))
                    || excess.iter().any(|name| self.may_evict_for(scope, job.leaf, name));
            if job.unreachable.contains(&task.index) || !is_within_scope {
                continue;
            }
            let is_gang = job.shape().together > 1;
            if !is_gang || gangs_seen.insert(job.id) {
                victims.push(Victim { excess, ..victim_for(job, task, goal, scale, self.now) });
            }
        }
        victims
    }

    /// Notes which of the `victims`, which are marked as stopping, go only for their excess.
    pub(super) fn note_evictions_for_excess(
        &mut self,
        scope: &PreemptionScope,
        victims: &mut [Victim],
    ) {
        victims.iter().for_each(|victim| self.set_evicted(victim, false));
        victims.sort_by_key(|victim| victim.share);
        for victim in victims {
            if !victim.excess.is_empty()
                && !self.may_evict(scope, victim.leaf, victim.priority)
                && let Some(task) = victim.tasks.first()
            {
                self.edit_job(task.job, |job| job.is_evicted_for_excess = true);
            }
            self.set_evicted(victim, true);
        }
    }

    /// A victim that is within its guarantee of GPUs goes only for the CPUs or memory that are lacking.
    fn may_be_next(
        &self,
        scope: &PreemptionScope,
        victim: &Victim,
        shortfalls: &[Shortfall],
    ) -> bool {
        let is_lacking = |name: &&&str| shortfalls.iter().any(|short| short.resource == **name);
        self.may_evict(scope, victim.leaf, victim.priority)
            || victim
                .excess
                .iter()
                .filter(is_lacking)
                .any(|name| self.may_evict_for(scope, victim.leaf, name))
    }

    /// Searches the subsets of `candidates` depth first, and leaves a branch as soon as it costs as
    /// much as the best set so far. `candidates` must be sorted by class.
    fn branch_and_bound(
        &mut self,
        preemptor: &Preemptor,
        goal: &Goal,
        candidates: &[&Victim],
        shared_backtracks: &mut usize,
    ) -> Option<VictimSet> {
        let mut shortfalls = self.shortfalls(&self.jobs[&preemptor.job], goal);
        let mut freed_by_all = Quantities::default();
        for victim in candidates {
            freed_by_all.add(&victim.freed);
        }
        if shortfalls.iter().any(|short| freed_by_all.get(&short.resource) < short.amount) {
            return None;
        }

        let next_class_after = |index: usize| {
            candidates.partition_point(|victim| victim.class() <= candidates[index].class())
        };
        let mut best: Option<VictimSet> = None;
        // `chosen` is the current branch, and `next` may extend it. Both index `candidates`.
        let mut chosen: Vec<usize> = Vec::new();
        let mut next = 0;
        let mut backtracks = 0;
        loop {
            let has_budget = backtracks < BACKTRACKS_PER_SEARCH || *shared_backtracks > 0;
            if has_budget && let Some(victim) = candidates.get(next) {
                let helps = shortfalls.iter().any(|shortfall| self.reduces(victim, shortfall));
                if !helps || !self.may_be_next(&preemptor.scope, victim, &shortfalls) {
                    next = next_class_after(next);
                    continue;
                }
                self.set_evicted(victim, true);
                chosen.push(next);
                shortfalls = self.shortfalls(&self.jobs[&preemptor.job], goal);
                let victims = || chosen.iter().map(|&index| candidates[index]);
                if best.as_ref().is_none_or(|best| Cost::of(victims()) < best.cost) {
                    if !shortfalls.is_empty() {
                        next += 1;
                        continue;
                    }
                    let cost = Cost::of(victims());
                    best = Some(VictimSet { cost, victims: victims().cloned().collect() });
                }
            }

            // Backtrack: put the last victim back, and try the next class in its place.
            let Some(last) = chosen.pop() else { return best };
            self.set_evicted(candidates[last], false);
            shortfalls = self.shortfalls(&self.jobs[&preemptor.job], goal);
            next = next_class_after(last);
            backtracks += 1;
            if backtracks > BACKTRACKS_PER_SEARCH {
                *shared_backtracks = shared_backtracks.saturating_sub(1);
            }
        }
    }

    fn reduces(&self, victim: &Victim, shortfall: &Shortfall) -> bool {
        victim.freed.get(&shortfall.resource) > Scalar::ZERO
            && self.tree.path_to_root(victim.leaf).any(|(index, _)| index == shortfall.queue)
    }
}

/// The victim that `task` belongs to: itself, or its gang's tasks that can still be told to stop.
fn victim_for(
    job: &Job,
    task: TaskId,
    goal: &Goal,
    scale: &ShareScale,
    now: MonotonicTime,
) -> Victim {
    let is_gang = job.shape().together > 1;
    let indexes = if is_gang { 0..=u32::MAX } else { task.index..=task.index };
    let mut tasks = Vec::new();
    let mut agents = BTreeSet::new();
    let mut helping_tasks = 0;
    for (&index, placed) in job.placed.range(indexes) {
        if job.stopping.contains(&index) || job.unreachable.contains(&index) {
            continue;
        }
        tasks.push(TaskId { job: job.id, index });
        agents.insert(placed.agent.clone());
        helping_tasks += match goal {
            Goal::RoomOn { agent, .. } => u32::from(placed.agent == *agent),
            Goal::Quotas => 1,
        };
    }
    let placed = &job.placed[&task.index];
    Victim {
        priority: job.eviction_priority(task.index),
        share: scale.share(&job.shape().resources).saturating_mul(tasks.len() as u128),
        lost_gpu_time: u128::from(job.gpus_and_instances().thousandths())
            * tasks.len() as u128
            * now.since(placed.since).as_millis(),
        excess: Vec::new(),
        leaf: job.leaf,
        freed: round_up_gpus(job.footprint.times(helping_tasks)),
        grant: placed.grant.clone(),
        tie_break: TieBreak {
            first_agent: agents.first().cloned(),
            started: Reverse((placed.since, task)),
        },
        tasks,
        agents,
    }
}
