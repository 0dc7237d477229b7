//! Preemption: plans the evictions that make a job's whole next placement fit, or evicts nothing.
//!
//! `guarantees.rs` says which queues a job may evict from, and `victims.rs` finds the cheapest
//! victims on one agent. This file chooses the agents.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    dominant_share::ShareScale,
    images::Presence,
    job::{AgentName, Allocation, Job, Shape},
    state::Scheduler,
    victims::{Cost, Goal, Preemptor, Victim, VictimSet},
};
use crate::model::{JobId, MonotonicTime, TaskId};

/// How many searches over all agents one pass may begin. Jobs beyond that try in the next pass.
const MAX_SEARCHES_PER_PASS: usize = 16;
/// The backtracks that a pass's searches share, once each has used its `BACKTRACKS_PER_SEARCH`.
const SHARED_BACKTRACKS_PER_PASS: usize = 2000;
/// A job whose search has failed pauses before the next. The pause doubles from the minimum to the
/// maximum, so that jobs that cannot succeed do not use up `MAX_SEARCHES_PER_PASS`.
const MIN_SEARCH_BACKOFF: Duration = Duration::from_secs(1);
const MAX_SEARCH_BACKOFF: Duration = Duration::from_secs(30);

/// Plans the preemptions of one pass. It remembers what evicting costs on each agent, so that a
/// thousand similar preemptors do not each look at every agent.
pub(super) struct PreemptionPlanner<'a> {
    now: MonotonicTime,
    scale: &'a ShareScale,
    /// `None` where a search has failed, as it would for the next job with that key.
    searches: BTreeMap<SearchKey, Option<AgentCosts>>,
    searches_begun: usize,
    shared_backtracks: usize,
    /// A log of the agents that this pass's plans have touched. Room there may have become cheaper.
    changed_agents: Vec<AgentName>,
}

/// Jobs that are equal in this have the same victims.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SearchKey {
    leaf: usize,
    /// Set if the queue has `preempt_by_priority`.
    priority: Option<i32>,
    /// Without its time limit, unless there are reservations.
    shape: Shape,
}

struct AgentCosts {
    /// For each agent, the least that room for one more task can cost there.
    lower_bounds: BTreeSet<(Cost, AgentName)>,
    /// How many entries of `changed_agents` these take into account.
    changes_seen: usize,
}

impl<'a> PreemptionPlanner<'a> {
    pub fn new(now: MonotonicTime, scale: &'a ShareScale) -> Self {
        Self {
            now,
            scale,
            searches: BTreeMap::new(),
            searches_begun: 0,
            shared_backtracks: SHARED_BACKTRACKS_PER_PASS,
            changed_agents: Vec::new(),
        }
    }

    /// Tries to promise room to the job's next placement. Returns the tasks to evict, or `None` if
    /// there is no promise. The list is empty if tasks that were already stopping free enough.
    pub fn preempt_for(&mut self, scheduler: &mut Scheduler, id: JobId) -> Option<Vec<TaskId>> {
        let job = &scheduler.jobs[&id];
        if scheduler.evictions_wait || is_at_user_limit(scheduler, job) {
            return None;
        }
        let preemptor =
            Preemptor { job: id, scope: scheduler.preemption_scope(job)?, needs_image: true };
        let may_preempt_at = scheduler.may_preempt_at(job);
        let due = job.next_search.map_or(may_preempt_at, |next| next.max(may_preempt_at));
        if self.now < due {
            scheduler.wake_by(due);
            return None;
        }

        let by_priority = scheduler.tree.queues[job.leaf].config.rules.preempts_by_priority;
        let span = job.shape().span.filter(|_| !scheduler.reservations.is_empty());
        let key = SearchKey {
            leaf: job.leaf,
            priority: by_priority.then_some(job.request.priority),
            shape: Shape { span, ..job.shape().clone() },
        };
        let costs = match self.searches.remove(&key) {
            Some(costs) => costs,
            None if self.searches_begun < MAX_SEARCHES_PER_PASS => {
                Some(self.begin_search(scheduler, job))
            }
            None => {
                scheduler.wake_by(due);
                return None;
            }
        };

        let mut victims = Vec::new();
        let has_searched = costs.is_some();
        if let Some(mut costs) = costs
            && let Some(allocation) = self.plan(scheduler, &preemptor, &mut costs, &mut victims)
            && allocation.iter().all(|(agent, _)| self.has_image(scheduler, id, agent))
        {
            // A search for one task a host has dropped the hosts that it chose. Other jobs could
            // use those, so it is not cached.
            if !key.shape.one_per_host {
                self.searches.insert(key, Some(costs));
            }
            scheduler.note_evictions_for_excess(&preemptor.scope, &mut victims);
            scheduler.promise(id, allocation);
            scheduler.record_served(id);
            return Some(victims.into_iter().flat_map(|victim| victim.tasks).collect());
        }

        self.searches.insert(key, None);
        for victim in &victims {
            scheduler.set_evicted(victim, false);
        }
        if has_searched && scheduler.jobs[&id].awaited_image().is_some() {
            self.fetch_where_victims_are(scheduler, Preemptor { needs_image: false, ..preemptor });
        }
        if scheduler.backs_off {
            self.back_off(scheduler, id);
        }
        None
    }

    fn has_image(&self, scheduler: &Scheduler, id: JobId, agent: &str) -> bool {
        scheduler.images.presence(&scheduler.jobs[&id], agent, self.now) == Presence::Ready
    }

    /// Has the image fetched on the agents where the job would preempt if they had it.
    fn fetch_where_victims_are(&mut self, scheduler: &mut Scheduler, preemptor: Preemptor) {
        let id = preemptor.job;
        let job = &scheduler.jobs[&id];
        // The cheapest victims change as tasks come and go, and the pulls must not follow them.
        // As many again may be under way on the agents of the job's backfill hold.
        if scheduler.images.under_way(job).count() <= job.shape().together as usize {
            let (mut costs, mut victims) = (self.begin_search(scheduler, job), Vec::new());
            let allocation = self.plan(scheduler, &preemptor, &mut costs, &mut victims);
            victims.iter().for_each(|victim| scheduler.set_evicted(victim, false));
            for (agent, _) in allocation.unwrap_or_default() {
                scheduler.images.fetch_ahead(&scheduler.jobs[&id], &agent, self.now);
            }
        }
        if scheduler.images.under_way(&scheduler.jobs[&id]).next().is_some() {
            scheduler.edit_job(id, |job| job.search_backoff = Duration::ZERO);
        }
    }

    /// Starts with a lower bound of zero for each agent that is large enough.
    fn begin_search(&mut self, scheduler: &Scheduler, job: &Job) -> AgentCosts {
        self.searches_begun += 1;
        let agents = scheduler.nodes.emptiest_first(job);
        AgentCosts {
            lower_bounds: agents.map(|agent| (Cost::default(), agent.clone())).collect(),
            changes_seen: self.changed_agents.len(),
        }
    }

    /// Puts off the job's next search, after one that has failed.
    fn back_off(&self, scheduler: &mut Scheduler, id: JobId) {
        let doubled = scheduler.jobs[&id].search_backoff * 2;
        let backoff = doubled.clamp(MIN_SEARCH_BACKOFF, MAX_SEARCH_BACKOFF);
        let next_search = self.now.plus(backoff);
        scheduler.edit_job(id, |job| {
            job.search_backoff = backoff;
            job.next_search = Some(next_search);
        });
        scheduler.wake_by(next_search);
    }

    /// Makes room on agents, task by task, and then within quotas. Whether or not it succeeds, all
    /// that it has added to `victims` are marked as stopping.
    fn plan(
        &mut self,
        scheduler: &mut Scheduler,
        preemptor: &Preemptor,
        costs: &mut AgentCosts,
        victims: &mut Vec<Victim>,
    ) -> Option<Allocation> {
        let mut planned: BTreeMap<AgentName, u32> = BTreeMap::new();
        for _ in 0..scheduler.jobs[&preemptor.job].shape().together {
            for agent in &self.changed_agents[costs.changes_seen..] {
                costs.lower_bounds.insert((Cost::default(), agent.clone()));
            }
            costs.changes_seen = self.changed_agents.len();
            let (agent, chosen) = self.cheapest_agent(scheduler, preemptor, costs, &planned)?;
            *planned.entry(agent.clone()).or_default() += 1;
            self.changed_agents.push(agent);
            self.mark_evicted(scheduler, chosen, victims);
        }
        let chosen = self.cheapest_victims(scheduler, preemptor, &Goal::Quotas)?;
        self.mark_evicted(scheduler, chosen, victims);
        Some(drop_needless_victims(scheduler, preemptor.job, planned.into_keys(), victims))
    }

    /// The agent where room for one more task is cheapest, beside those that are `planned`.
    ///
    /// It computes the true cost of the agent with the lowest bound. If that is no higher than the
    /// bound, no other agent can be cheaper. Otherwise it raises the bound and tries again.
    fn cheapest_agent(
        &mut self,
        scheduler: &mut Scheduler,
        preemptor: &Preemptor,
        costs: &mut AgentCosts,
        planned: &BTreeMap<AgentName, u32>,
    ) -> Option<(AgentName, VictimSet)> {
        loop {
            let (bound, agent) = costs.lower_bounds.pop_first()?;
            if preemptor.needs_image && !self.has_image(scheduler, preemptor.job, &agent) {
                continue;
            }
            let tasks = planned.get(&agent).map_or(1, |count| count + 1);
            let goal = Goal::RoomOn { agent: agent.clone(), tasks };
            let Some(found) = self.cheapest_victims(scheduler, preemptor, &goal) else { continue };
            if found.cost <= bound {
                return Some((agent, found));
            }
            costs.lower_bounds.insert((found.cost, agent));
        }
    }

    fn cheapest_victims(
        &mut self,
        scheduler: &mut Scheduler,
        preemptor: &Preemptor,
        goal: &Goal,
    ) -> Option<VictimSet> {
        scheduler.cheapest_victims(preemptor, goal, self.scale, &mut self.shared_backtracks)
    }

    /// Marks the `chosen` victims as stopping, and adds them to `victims`.
    fn mark_evicted(
        &mut self,
        scheduler: &mut Scheduler,
        chosen: VictimSet,
        victims: &mut Vec<Victim>,
    ) {
        for victim in chosen.victims {
            scheduler.set_evicted(&victim, true);
            self.changed_agents.extend(victim.agents.iter().cloned());
            victims.push(victim);
        }
    }
}

/// Evicting other queues' tasks cannot help a user who is at their own `max_per_user`.
fn is_at_user_limit(scheduler: &Scheduler, job: &Job) -> bool {
    let of_user = scheduler.tree.quotas(job).find(|quota| quota.id.uid.is_some());
    of_user.is_some_and(|quota| !quota.will_allow(&job.demand()))
}

/// Takes out of `victims` each one that the job can do without, the most valuable first. A victim
/// that was chosen late, such as a gang, may free so much that an earlier one is not needed.
///
/// Returns where the job's tasks go once the remaining victims have ended.
fn drop_needless_victims(
    scheduler: &mut Scheduler,
    id: JobId,
    planned_agents: impl Iterator<Item = AgentName>,
    victims: &mut Vec<Victim>,
) -> Allocation {
    let fit_on = |scheduler: &Scheduler, agent: AgentName| {
        let tasks = scheduler.projected_fit(&scheduler.jobs[&id], &agent);
        (agent, tasks)
    };
    let needed = scheduler.jobs[&id].shape().together;
    let victims_agents = victims.iter().flat_map(|victim| victim.agents.iter().cloned());
    // How many of the job's tasks will fit on each agent, and on all of them together.
    let mut fits: BTreeMap<AgentName, u32> =
        planned_agents.chain(victims_agents).map(|agent| fit_on(scheduler, agent)).collect();
    let mut total: u32 = fits.values().sum();

    victims.sort_by_key(|victim| Reverse((victim.priority, victim.lost_gpu_time, victim.share)));
    for victim in std::mem::take(victims) {
        scheduler.set_evicted(&victim, false);
        let fits_if_spared: Vec<_> =
            victim.agents.iter().map(|agent| fit_on(scheduler, agent.clone())).collect();
        let lost: u32 = fits_if_spared.iter().map(|(agent, tasks)| fits[agent] - tasks).sum();
        if total - lost >= needed && scheduler.will_fit_quotas(&scheduler.jobs[&id]) {
            total -= lost;
            fits.extend(fits_if_spared);
        } else {
            scheduler.set_evicted(&victim, true);
            victims.push(victim);
        }
    }

    let mut allocation = Allocation::new();
    let mut remaining = needed;
    for (agent, tasks) in fits {
        let count = tasks.min(remaining);
        if count > 0 {
            allocation.push((agent, count));
            remaining -= count;
        }
    }
    allocation
}
