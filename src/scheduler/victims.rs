//! The search for the cheapest set of victims that meets one goal.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{
    Name, Scheduler,
    eviction::Claim,
    job::Job,
    pass::Pass,
    share::{Scale, Share},
};
use crate::model::{GPUS, GpuGrant, JobId, Quantities, Scalar, TaskId, Time};

/// Each search may meet this many dead ends, and then those that its pass has left to spare. After
/// that, the best set so far will do.
const OWN_DEAD_ENDS: usize = 32;

pub(super) enum Goal {
    /// For so many of the asker's tasks on that agent.
    Room((Name, u32)),
    /// Within each `max` above the asker.
    Quotas,
}

/// One task, or a whole gang.
#[derive(Clone)]
pub(super) struct Victim {
    pub tasks: Vec<TaskId>,
    pub agents: BTreeSet<Name>,
    pub priority: i32,
    pub share: Share,
    leaf: usize,
    /// What it gives back toward the goal.
    freed: Quantities,
    grant: GpuGrant,
    identity: Identity,
}

/// Of two that are otherwise equal, the one on the first agent by name goes, and then the newest.
type Identity = (Option<Name>, Reverse<(Time, TaskId)>);

/// The lowest is chosen. It only grows as victims are added.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    /// The share taken at each priority, the highest first.
    taken: Vec<(i32, Share)>,
    tasks: usize,
    identities: Vec<Identity>,
}

impl Cost {
    fn of<'a>(victims: impl Iterator<Item = &'a Victim>) -> Self {
        let (mut cost, mut taken) = (Self::default(), BTreeMap::<i32, Share>::new());
        for victim in victims {
            let sum = taken.entry(victim.priority).or_default();
            *sum = sum.saturating_add(victim.share);
            cost.tasks += victim.tasks.len();
            cost.identities.push(victim.identity.clone());
        }
        cost.identities.sort_unstable();
        Self { taken: taken.into_iter().rev().collect(), ..cost }
    }
}

impl Victim {
    /// Victims of one kind can stand in for each other. The smallest is first, since each must be
    /// over its queue's guarantee when its turn comes.
    fn kind(&self) -> (Share, i32, usize, usize, &Quantities, &GpuGrant) {
        (self.share, self.priority, self.tasks.len(), self.leaf, &self.freed, &self.grant)
    }
}

/// The end of a share may free a whole GPU.
fn with_whole_gpus(mut amounts: Quantities) -> Quantities {
    amounts.set(GPUS, Scalar::whole(amounts.get(GPUS).thousandths().div_ceil(1000)));
    amounts
}

impl Scheduler {
    pub(super) fn set_evicted(&mut self, victim: &Victim, is_evicted: bool) {
        victim.tasks.iter().for_each(|&task| _ = self.set_leaving(task, is_evicted));
    }

    /// Leaves all as it found it.
    pub(super) fn cheapest_victims(
        &mut self,
        asker: JobId,
        claim: &Claim,
        goal: Goal,
        pass: &mut Pass,
    ) -> Option<(Cost, Vec<Victim>)> {
        let job = &self.jobs[&asker];
        if !self.is_attainable(job, &goal) {
            return None;
        } else if self.missing(job, &goal).is_empty() {
            return Some(Default::default());
        }
        let mut candidates = self.candidates(claim, &goal, &pass.scale);
        candidates.sort_by(|a, b| (a.kind(), &a.identity).cmp(&(b.kind(), &b.identity)));
        let priorities: BTreeSet<i32> = candidates.iter().map(|victim| victim.priority).collect();
        let priorities = Vec::from_iter(priorities);
        let mut up_to = |highest: i32| {
            let allowed: Vec<&Victim> =
                candidates.iter().filter(|v| v.priority <= highest).collect();
            self.search(asker, claim, &goal, &allowed, &mut pass.searches.spare_dead_ends)
        };
        // A search may stop short of the best set, so bisect for the lowest priority that will do.
        let (mut best, mut low, mut high) = (up_to(i32::MAX)?, 0, priorities.len() - 1);
        while low < high {
            let middle = low.midpoint(high);
            match up_to(priorities[middle]) {
                Some(found) => {
                    (best, high) = (std::cmp::min_by(best, found, |a, b| a.0.cmp(&b.0)), middle)
                }
                None => low = middle + 1,
            }
        }
        Some(best)
    }

    fn is_attainable(&self, job: &Job, goal: &Goal) -> bool {
        let Goal::Room((name, count)) = goal else { return true };
        self.node_for(job, name)
            .is_some_and(|node| node.offer.count_in(&node.offer.whole(), job) >= *count)
    }

    /// What is still needed: each resource, with the queue that a victim must be in to give it.
    fn missing(&self, job: &Job, goal: &Goal) -> Vec<(usize, String, Scalar)> {
        let short = |queue: usize, name: &str, needed: Scalar, present: Scalar| {
            let amount = needed.checked_sub(present).filter(|amount| *amount > Scalar::ZERO)?;
            Some((queue, name.to_owned(), amount))
        };
        match goal {
            Goal::Room((name, count)) => {
                let room =
                    self.nodes.get(name).map(|node| self.room_soon(node, job)).unwrap_or_default();
                let needs = job.footprint.iter();
                needs
                    .filter_map(|(name, n)| short(0, name, n.times(*count), room.get(name)))
                    .collect()
            }
            Goal::Quotas => {
                let (wanted, mut missing) = (job.wanted(), Vec::new());
                for quota in self.tree.quotas(job) {
                    let limits =
                        quota.limits.iter().filter(|(name, _)| wanted.get(name) > Scalar::ZERO);
                    missing.extend(limits.filter_map(|(name, limit)| {
                        let needed = quota.account.soon.get(name).plus(wanted.get(name));
                        short(quota.scope.0, name, needed, limit)
                    }));
                }
                missing
            }
        }
    }

    fn candidates(&self, claim: &Claim, goal: &Goal, scale: &Scale) -> Vec<Victim> {
        let nodes: Vec<_> = match goal {
            Goal::Room((name, _)) => self.nodes.get(name).into_iter().collect(),
            Goal::Quotas => self.nodes.open().collect(),
        };
        let (mut victims, mut gangs) = (Vec::new(), BTreeSet::new());
        for task in nodes.into_iter().flat_map(|node| node.tasks.difference(&node.leaving)) {
            let job = &self.jobs[&task.job];
            let is_gang = job.shape().together > 1;
            if job.out_of_reach.contains(&task.index)
                || !self.may_evict_from(claim, job.leaf)
                || (is_gang && !gangs.insert(job.id))
            {
                continue;
            }
            let indexes = if is_gang { 0..=u32::MAX } else { task.index..=task.index };
            let members = || {
                job.placed
                    .range(indexes.clone())
                    .filter(|(at, _)| !job.leaving.contains(at) && !job.out_of_reach.contains(at))
            };
            let helping = members().filter(|(_, placed)| match goal {
                Goal::Room((name, _)) => placed.agent == *name,
                Goal::Quotas => true,
            });
            let agents: BTreeSet<Name> =
                members().map(|(_, placed)| placed.agent.clone()).collect();
            victims.push(Victim {
                tasks: members().map(|(&index, _)| TaskId { job: job.id, index }).collect(),
                priority: job.ask.priority,
                share: scale
                    .share(&job.shape().resources)
                    .saturating_mul(members().count() as u128),
                leaf: job.leaf,
                freed: with_whole_gpus(job.footprint.times(helping.count() as u32)),
                grant: job.placed[&task.index].grant.clone(),
                identity: (
                    agents.first().cloned(),
                    Reverse((job.placed[&task.index].since, *task)),
                ),
                agents,
            });
        }
        victims
    }

    /// Depth first, and never down a branch that costs more than the best set so far.
    fn search(
        &mut self,
        asker: JobId,
        claim: &Claim,
        goal: &Goal,
        candidates: &[&Victim],
        spare_dead_ends: &mut usize,
    ) -> Option<(Cost, Vec<Victim>)> {
        let mut missing = self.missing(&self.jobs[&asker], goal);
        let mut all = Quantities::default();
        candidates.iter().for_each(|victim| all.add(&victim.freed));
        if missing.iter().any(|(_, resource, amount)| all.get(resource) < *amount) {
            return None;
        }
        let next_kind =
            |at: usize| candidates.partition_point(|v| v.kind() <= candidates[at].kind());
        let mut best: Option<(Cost, Vec<Victim>)> = None;
        let (mut chosen, mut next, mut dead_ends) = (Vec::<usize>::new(), 0, 0);
        loop {
            let may_go_on = dead_ends < OWN_DEAD_ENDS || *spare_dead_ends > 0;
            if let Some(victim) = candidates.get(next).filter(|_| may_go_on) {
                let helps = missing.iter().any(|(queue, resource, _)| {
                    victim.freed.get(resource) > Scalar::ZERO
                        && self.tree.path(victim.leaf).any(|(index, _)| index == *queue)
                });
                if !helps || !self.may_evict_from(claim, victim.leaf) {
                    next = next_kind(next);
                    continue;
                }
                self.set_evicted(victim, true);
                chosen.push(next);
                missing = self.missing(&self.jobs[&asker], goal);
                let victims = || chosen.iter().map(|&at| candidates[at]);
                if best.as_ref().is_none_or(|(lowest, _)| Cost::of(victims()) < *lowest) {
                    if !missing.is_empty() {
                        next += 1;
                        continue;
                    }
                    best = Some((Cost::of(victims()), victims().cloned().collect()));
                }
            }
            let Some(last) = chosen.pop() else { return best };
            self.set_evicted(candidates[last], false);
            missing = self.missing(&self.jobs[&asker], goal);
            (next, dead_ends) = (next_kind(last), dead_ends + 1);
            *spare_dead_ends = spare_dead_ends.saturating_sub((dead_ends > OWN_DEAD_ENDS).into());
        }
    }
}
