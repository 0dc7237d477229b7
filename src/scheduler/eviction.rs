//! Preemption: who has a claim on whom, and a plan that makes a whole placement fit, or none.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    Decision, Name, Scheduler, Spots,
    job::{Job, Shape},
    pass::Pass,
    share::Scale,
    tree::Branch,
    victims::{Cost, Goal, Victim},
};
use crate::model::{JobId, Quantities, Scalar, Time};

/// Each looks at every agent. Jobs that a pass does not get to are tried in the next.
const SEARCHES_IN_PASS: usize = 16;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// What a pass has learnt of the agents, so that a thousand askers do not each look at them all.
#[derive(Default)]
pub(super) struct Searches {
    by_asker: BTreeMap<(usize, Arc<Shape>), Prices>,
    begun: usize,
    /// Agents on which room may have become cheaper.
    changed: Vec<Name>,
}

struct Prices {
    /// What room for one task cost on each agent when last looked at.
    known: BTreeSet<(Cost, Name)>,
    changes_seen: usize,
}

/// The queues within which an asker may evict.
pub(super) struct Claim {
    /// The asker's queue and all above it, each with whether it may evict from beneath it.
    ancestors: BTreeMap<usize, bool>,
}

impl Branch {
    pub(super) fn guarantee_covers(&self, more: &Quantities) -> bool {
        let fits =
            |(name, amount): (&str, Scalar)| self.all.soon.get(name).plus(more.get(name)) <= amount;
        self.queue.guaranteed.iter().all(fits)
    }

    /// Otherwise a guarantee of GPUs would cover any number of tasks that want none.
    pub(super) fn guarantees_some_of(&self, wanted: &Quantities) -> bool {
        self.queue.guaranteed.iter().any(|(name, _)| wanted.get(name) > Scalar::ZERO)
    }

    fn is_over_guarantee(&self) -> bool {
        self.queue.guaranteed.is_empty() || !self.guarantee_covers(&Quantities::default())
    }
}

impl Scheduler {
    /// `None` if no queue that the job has a claim on has borrowed anything.
    pub(super) fn claim_of(&self, job: &Job) -> Option<Claim> {
        let (wanted, mut is_guaranteed, mut fits) = (job.wanted(), false, true);
        let mut ancestors = BTreeMap::new();
        for (index, branch) in self.tree.path(job.leaf) {
            ancestors.insert(index, is_guaranteed && fits);
            is_guaranteed |= branch.guarantees_some_of(&wanted);
            fits &= branch.guarantee_covers(&wanted);
        }
        let claim = ancestors.values().any(|may| *may).then_some(Claim { ancestors })?;
        let mut branches = self.tree.branches.iter().enumerate();
        let has_borrowed = |(index, branch): (usize, &Branch)| {
            branch.all.now != Quantities::default() && self.may_evict_from(&claim, index)
        };
        // One that is leaving already counts: its room can be promised.
        let is_leaving = self.tree.branches[0].all.now != self.tree.branches[0].all.soon;
        (is_leaving || branches.any(has_borrowed)).then_some(claim)
    }

    /// Whether a task of that queue may be the next victim.
    pub(super) fn may_evict_from(&self, claim: &Claim, queue: usize) -> bool {
        let verdict = |(index, branch): (usize, &Branch)| match claim.ancestors.get(&index) {
            Some(&may) => Some(may && index != queue),
            None => (!branch.is_over_guarantee()).then_some(false),
        };
        self.tree.path(queue).find_map(verdict).unwrap_or(false)
    }

    pub(super) fn evicts_from(&self, job: &Job) -> Time {
        job.waiting_since.plus(self.tree.branches[job.leaf].queue.rules.preemption_delay)
    }

    /// Says whether the job's next placement has been promised room.
    pub(super) fn evict_for(&mut self, id: JobId, pass: &mut Pass) -> bool {
        let job = &self.jobs[&id];
        let Some(claim) = self.claim_of(job) else { return false };
        let due = self.evicts_from(job).max(job.next_search);
        let key = (job.leaf, job.ask.shape.clone());
        let prices = (due <= pass.now).then(|| pass.searches.take(&key, self, job)).flatten();
        let Some(mut prices) = prices else {
            self.wake_by(due);
            return false;
        };
        let mut victims = Vec::new();
        let Some(spots) = self.plan(id, &claim, &mut prices, &mut victims, pass) else {
            victims.iter().for_each(|victim| self.set_evicted(victim, false));
            let next_search = pass.now.plus(PAUSE_AFTER_FAILURE);
            self.edit_job(id, |job| job.next_search = next_search);
            self.wake_by(next_search);
            return false;
        };
        pass.searches.by_asker.insert(key, prices);
        self.promise(id, spots);
        self.take_turn(id);
        let victims: Vec<_> = victims.into_iter().flat_map(|victim| victim.tasks).collect();
        pass.decisions
            .extend((!victims.is_empty()).then_some(Decision::Evict { victims, asker: id }));
        true
    }

    fn wake_by(&mut self, time: Time) {
        self.next_wake = Some(self.next_wake.map_or(time, |wake| wake.min(time)));
    }

    /// First room on agents, task by task, and then within the queues' maxima. What it adds to
    /// `victims` it has marked as leaving.
    fn plan(
        &mut self,
        id: JobId,
        claim: &Claim,
        prices: &mut Prices,
        victims: &mut Vec<Victim>,
        pass: &mut Pass,
    ) -> Option<Spots> {
        let mut spots: BTreeMap<Name, u32> = BTreeMap::new();
        for _ in 0..self.jobs[&id].shape().together {
            let changed = &pass.searches.changed[prices.changes_seen..];
            prices.known.extend(changed.iter().map(|name| (Cost::default(), name.clone())));
            prices.changes_seen += changed.len();
            let (name, chosen) = self.cheapest_spot(id, claim, prices, &spots, &pass.scale)?;
            *spots.entry(name.clone()).or_default() += 1;
            pass.searches.changed.push(name);
            self.mark(chosen, victims, &mut pass.searches);
        }
        let (_, chosen) = self.cheapest_victims(id, claim, Goal::Quotas, &pass.scale)?;
        self.mark(chosen, victims, &mut pass.searches);
        Some(self.spare_needless(id, spots.into_keys(), victims))
    }

    fn mark(&mut self, chosen: Vec<Victim>, victims: &mut Vec<Victim>, searches: &mut Searches) {
        for victim in chosen {
            self.set_evicted(&victim, true);
            searches.changed.extend(victim.agents.iter().cloned());
            victims.push(victim);
        }
    }

    /// A known price may be too low by now, so the lowest is checked before it is believed.
    fn cheapest_spot(
        &mut self,
        id: JobId,
        claim: &Claim,
        prices: &mut Prices,
        spots: &BTreeMap<Name, u32>,
        scale: &Scale,
    ) -> Option<(Name, Vec<Victim>)> {
        loop {
            let (known, name) = prices.known.pop_first()?;
            let goal = Goal::Room((name.clone(), spots.get(&name).map_or(1, |count| count + 1)));
            match self.cheapest_victims(id, claim, goal, scale) {
                Some((cost, victims)) if cost <= known => return Some((name, victims)),
                Some((cost, _)) => _ = prices.known.insert((cost, name)),
                None => {}
            }
        }
    }

    /// A later victim may have made an earlier one needless. Gives the spots that are left then.
    fn spare_needless(
        &mut self,
        id: JobId,
        agents: impl Iterator<Item = Name>,
        victims: &mut Vec<Victim>,
    ) -> Spots {
        let together = self.jobs[&id].shape().together;
        let agents = agents.chain(victims.iter().flat_map(|victim| victim.agents.iter().cloned()));
        let mut places: BTreeMap<Name, u32> =
            agents.map(|name| (name.clone(), self.places_soon(&self.jobs[&id], &name))).collect();
        let mut total: u32 = places.values().sum();
        victims.sort_by_key(|victim| Reverse((victim.priority, victim.share)));
        victims.retain(|victim| {
            self.set_evicted(victim, false);
            let job = &self.jobs[&id];
            let fewer: Spots = victim
                .agents
                .iter()
                .map(|name| (name.clone(), self.places_soon(job, name)))
                .collect();
            let lost: u32 = fewer.iter().map(|(name, count)| places[name] - count).sum();
            let is_needed = total - lost < together || !self.will_fit_quotas(job);
            if is_needed {
                self.set_evicted(victim, true);
            } else {
                total -= lost;
                places.extend(fewer);
            }
            is_needed
        });
        let mut left = together;
        let take = |(name, count): (Name, u32)| {
            let count = count.min(left);
            left -= count;
            (count > 0).then_some((name, count))
        };
        places.into_iter().filter_map(take).collect()
    }
}

impl Searches {
    fn take(
        &mut self,
        key: &(usize, Arc<Shape>),
        scheduler: &Scheduler,
        job: &Job,
    ) -> Option<Prices> {
        self.by_asker.remove(key).or_else(|| {
            self.begun += 1;
            (self.begun <= SEARCHES_IN_PASS).then(|| Prices {
                known: scheduler
                    .nodes
                    .roomiest(job)
                    .map(|name| (Cost::default(), name.clone()))
                    .collect(),
                changes_seen: self.changed.len(),
            })
        })
    }
}
