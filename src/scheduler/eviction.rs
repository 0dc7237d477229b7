//! Preemption: who has a claim on whom, and a plan that makes a whole placement fit, or none.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Decision, Name, Scheduler, Spots,
    job::{Job, Shape},
    pass::Pass,
    tree::Branch,
    victims::{Cost, Goal, Victim},
};
use crate::model::{JobId, Quantities, Scalar, Time};

/// Each looks at every agent. Jobs that a pass does not get to are tried in the next.
const SEARCHES_IN_PASS: usize = 16;
const SPARE_DEAD_ENDS_IN_PASS: usize = 2000;
/// After a search that failed. It doubles, so that hopeless jobs do not take every search.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What a pass has learnt of the agents, so that a thousand askers do not each look at them all.
pub(super) struct Searches {
    /// By the asker's queue and shape. `None` where a search has failed.
    by_asker: BTreeMap<(usize, Shape), Option<Prices>>,
    begun: usize,
    pub spare_dead_ends: usize,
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

    /// Whether the job has waited out its delay, and that agent runs a task that it could evict.
    pub(super) fn outranks_borrower_on(&self, job: &Job, name: &str, now: Time) -> bool {
        let claim = (self.evicts_from(job) <= now).then(|| self.claim_of(job)).flatten();
        claim.zip(self.nodes.get(name)).is_some_and(|(claim, node)| {
            node.tasks.iter().any(|task| self.may_evict_from(&claim, self.jobs[&task.job].leaf))
        })
    }

    /// Says whether the job's next placement has been promised room.
    pub(super) fn evict_for(&mut self, id: JobId, pass: &mut Pass) -> bool {
        let job = &self.jobs[&id];
        // Nobody is evicted for a user who is at their own limit.
        let of_user = self.tree.quotas(job).find(|quota| quota.scope.1.is_some());
        let is_at_limit =
            of_user.is_some_and(|q| q.limits.passed_by(&q.account.soon, &job.wanted()).is_some());
        let Some(claim) = self.claim_of(job).filter(|_| !is_at_limit && !self.evictions_wait)
        else {
            return false;
        };
        let due = self.evicts_from(job).max(job.next_search);
        let key = (job.leaf, Shape { span: None, ..job.shape().clone() });
        let Some(mut prices) =
            (due <= pass.now).then(|| pass.searches.take(&key, self, job)).flatten()
        else {
            self.wake_by(due);
            return false;
        };
        let mut victims = Vec::new();
        let spots =
            prices.as_mut().and_then(|prices| self.plan(id, &claim, prices, &mut victims, pass));
        // Prices for one task to a host leave out the hosts that this job has taken.
        if spots.is_none() || !key.1.one_per_host {
            pass.searches.by_asker.insert(key, prices.filter(|_| spots.is_some()));
        }
        let Some(spots) = spots else {
            victims.iter().for_each(|victim| self.set_evicted(victim, false));
            self.edit_job(id, |job| {
                job.search_pause = (job.search_pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                job.next_search = pass.now.plus(job.search_pause);
            });
            self.wake_by(self.jobs[&id].next_search);
            return false;
        };
        self.promise(id, spots);
        self.take_turn(id);
        let victims: Vec<_> = victims.into_iter().flat_map(|victim| victim.tasks).collect();
        pass.decisions
            .extend((!victims.is_empty()).then_some(Decision::Evict { victims, asker: id }));
        true
    }

    pub(super) fn wake_by(&mut self, time: Time) {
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
            let (name, chosen) = self.cheapest_spot(id, claim, prices, &spots, pass)?;
            *spots.entry(name.clone()).or_default() += 1;
            pass.searches.changed.push(name);
            self.mark(chosen, victims, &mut pass.searches);
        }
        let (_, chosen) = self.cheapest_victims(id, claim, Goal::Quotas, pass)?;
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
        pass: &mut Pass,
    ) -> Option<(Name, Vec<Victim>)> {
        loop {
            let (known, name) = prices.known.pop_first()?;
            let goal = Goal::Room((name.clone(), spots.get(&name).map_or(1, |count| count + 1)));
            match self.cheapest_victims(id, claim, goal, pass) {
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
    pub fn new() -> Self {
        let (by_asker, changed) = Default::default();
        Self { by_asker, begun: 0, spare_dead_ends: SPARE_DEAD_ENDS_IN_PASS, changed }
    }

    /// `None` if this pass has searched enough.
    fn take(
        &mut self,
        key: &(usize, Shape),
        scheduler: &Scheduler,
        job: &Job,
    ) -> Option<Option<Prices>> {
        self.by_asker.remove(key).or_else(|| {
            self.begun += 1;
            let unpriced =
                scheduler.nodes.roomiest(job).map(|name| (Cost::default(), name.clone()));
            let changes_seen = self.changed.len();
            (self.begun <= SEARCHES_IN_PASS)
                .then(|| Some(Prices { known: unpriced.collect(), changes_seen }))
        })
    }
}
