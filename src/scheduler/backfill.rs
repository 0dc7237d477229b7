//! Backfill: lets later jobs start while an earlier one waits, as long as they do not delay it.
//!
//! A job that must wait gets a *hold* on the agents where it can start soonest, and in its quotas.
//! A later job may use what the hold leaves over, or anything at all if its time limit ends before
//! the waiting job can start. Holds last for one pass.

use std::collections::BTreeMap;

use super::{
    dominant_share::ShareScale,
    forecast::UNKNOWN_START,
    job::{AgentName, Allocation, Job},
    offer::Load,
    queue_tree::QuotaId,
    state::Scheduler,
    user_queue::Blocker,
};
use crate::model::{GPUS, JobId, MonotonicTime, Quantities, Scalar};

/// How many jobs may hold agents in one pass.
const MAX_JOBS_HOLDING_AGENTS: usize = 8;
/// How many jobs may look for agents to hold in one pass, whether or not they find any.
const MAX_AGENT_SEARCHES: usize = 64;
/// How many agents a search compares, beyond one for each task.
const EXTRA_CANDIDATE_AGENTS: usize = 16;

#[derive(Default)]
pub(super) struct Backfill {
    /// The jobs that must wait and have no hold yet. Holds are made only when a later job fits
    /// somewhere, so a pass over a full cluster makes none.
    requested: Vec<JobId>,
    jobs_holding_agents: Vec<JobId>,
    agent_searches: usize,
    on_agents: BTreeMap<AgentName, Vec<AgentHold>>,
    in_quotas: BTreeMap<QuotaId, QuotaHold>,
}

struct AgentHold {
    holder: Blocker,
    /// The agent's load when the holder starts, the holder included.
    load: Load,
    /// The resource that the holder waits for on this agent.
    scarce_resource: Option<String>,
    /// The reservation that the holder runs in. Jobs outside that do not compete with it.
    reservation: Option<String>,
    /// Whether it waits for its part of an agent that a reservation divides.
    awaits_part: bool,
}

struct QuotaHold {
    holder: Blocker,
    /// What is used of the quota when the holder starts, the holder included.
    used: Quantities,
}

/// Whether a task with that deadline is sure to have ended by `start`.
fn ends_by(deadline: Option<MonotonicTime>, start: MonotonicTime) -> bool {
    start != UNKNOWN_START && deadline.is_some_and(|deadline| deadline <= start)
}

fn wants_gpus(job: &Job) -> bool {
    job.footprint.get(GPUS) > Scalar::ZERO
}

impl Backfill {
    pub fn request_hold(&mut self, job: JobId) {
        self.requested.push(job);
    }

    pub fn holds_no_agent(&self) -> bool {
        self.on_agents.is_empty()
    }

    pub fn make_requested_holds(
        &mut self,
        scheduler: &mut Scheduler,
        now: MonotonicTime,
        scale: &ShareScale,
    ) {
        for id in std::mem::take(&mut self.requested) {
            let job = &scheduler.jobs[&id];
            let demand = job.demand();
            let quotas = || scheduler.tree.quotas(job);
            let quota_starts = quotas().filter_map(|quota| scheduler.start_within(quota, &demand));
            let mut start = quota_starts.fold(now, MonotonicTime::max);
            let mut allocation = Allocation::new();
            // A job that a quota stops holds no agent, since it could not use one.
            if quotas().all(|quota| quota.allows(&demand))
                && self.jobs_holding_agents.len() < MAX_JOBS_HOLDING_AGENTS
                && self.agent_searches < MAX_AGENT_SEARCHES
            {
                self.agent_searches += 1;
                if let Some(found) = self.earliest_allocation(scheduler, job, now, scale) {
                    (start, allocation) = found;
                    start = start.max(scheduler.images.expected(job, &allocation, now));
                    self.jobs_holding_agents.push(id);
                }
            }
            self.hold_agents(scheduler, job, start, &allocation);
            self.hold_quotas(scheduler, job, start, !allocation.is_empty());
            let backfill_agents = allocation.into_iter().map(|(agent, _)| agent).collect();
            scheduler.edit_job(id, |job| job.backfill_agents = backfill_agents);
        }
    }

    /// Keeps room that is free now for a job that waits only for its image.
    pub fn hold_for_image(
        &mut self,
        scheduler: &mut Scheduler,
        id: JobId,
        mut allocation: Allocation,
        now: MonotonicTime,
    ) {
        let job = &scheduler.jobs[&id];
        allocation.retain(|(agent, _)| scheduler.images.may_hold(job, agent, now));
        if allocation.is_empty() {
            return;
        }
        let start = scheduler.images.expected(job, &allocation, now);
        self.count_placement(scheduler, job, job.deadline_from(start), &allocation);
        for part in allocation.chunks(if job.shape().together > 1 { allocation.len() } else { 1 }) {
            let part = part.to_vec();
            self.hold_agents(scheduler, job, scheduler.images.expected(job, &part, now), &part);
        }
        self.hold_quotas(scheduler, job, start, true);
        let backfill_agents = allocation.into_iter().map(|(agent, _)| agent).collect();
        scheduler.edit_job(id, |job| job.backfill_agents = backfill_agents);
    }

    /// Ends a pass. The jobs that are next in line get their images fetched on the agents that they hold.
    pub fn fetch_ahead(
        mut self,
        scheduler: &mut Scheduler,
        now: MonotonicTime,
        scale: &ShareScale,
    ) {
        self.requested.truncate(MAX_JOBS_HOLDING_AGENTS);
        if self.requested.iter().any(|id| scheduler.jobs[id].awaited_image().is_some()) {
            self.make_requested_holds(scheduler, now, scale);
        }
        for id in &self.jobs_holding_agents {
            let job = &scheduler.jobs[id];
            for agent in &job.backfill_agents {
                scheduler.images.fetch_ahead(job, agent, now);
            }
        }
    }

    /// Where the job's next placement can start soonest, and when. The agents that it held in the
    /// last pass win ties, so that its hold moves only to a better place.
    pub fn earliest_allocation(
        &self,
        scheduler: &Scheduler,
        job: &Job,
        now: MonotonicTime,
        scale: &ShareScale,
    ) -> Option<(MonotonicTime, Allocation)> {
        let tasks = job.shape().together as usize;
        let candidate_count = tasks + EXTRA_CANDIDATE_AGENTS + self.on_agents.len();
        let allowed = |agent: &AgentName| scheduler.allowed_when_idle(job, agent) as usize;
        let emptiest = scheduler
            .nodes
            .emptiest_first(job)
            .filter(|agent| allowed(agent) > 0)
            .take(candidate_count);
        let mut candidates = BTreeMap::new();
        for (preference, agent) in job.backfill_agents.iter().chain(emptiest).enumerate() {
            candidates.entry(agent).or_insert(preference);
        }

        let mut openings = Vec::new();
        for (agent, preference) in candidates {
            let Some(node) = scheduler.nodes.get_eligible(agent, job) else { continue };
            // Two jobs that wait for the same resource on an agent would start one after the other,
            // so only the first gets a hold there.
            let mut holds = self
                .on_agents
                .get(agent)
                .into_iter()
                .flatten()
                .filter(|hold| hold.reservation == job.shape().reservation);
            if !holds.any(|hold| hold.scarce_resource == scheduler.scarce_resource(node, job)) {
                let found = scheduler.openings(node, job, now, scale);
                openings.extend(
                    found
                        .into_iter()
                        .take(allowed(agent))
                        .map(|opening| (opening, preference, agent)),
                );
            }
        }
        openings.sort_unstable();

        let chosen = openings.get(..tasks)?;
        let (latest, ..) = chosen.last()?;
        let mut allocation = BTreeMap::new();
        for &(.., agent) in chosen {
            *allocation.entry(agent.clone()).or_default() += 1;
        }
        Some((latest.start, allocation.into_iter().collect()))
    }

    fn hold_agents(
        &mut self,
        scheduler: &Scheduler,
        job: &Job,
        start: MonotonicTime,
        allocation: &Allocation,
    ) {
        for (agent, count) in allocation {
            let Some(node) = scheduler.nodes.get(agent) else { continue };
            let mut load = node.projected_load(&scheduler.jobs);
            for (deadline, task) in scheduler.deadlines_on(node) {
                if ends_by(Some(deadline), start) {
                    scheduler.assume_ended(node, &mut load, task);
                }
            }
            node.offer.add_planned_tasks(&mut load, job, *count);
            self.on_agents.entry(agent.clone()).or_default().push(AgentHold {
                holder: Blocker { job: job.id, start },
                load,
                reservation: job.shape().reservation.clone(),
                awaits_part: scheduler.allowed_by_reservations(job, agent) < *count,
                scarce_resource: scheduler.scarce_resource(node, job),
            });
        }
    }

    /// A job that holds agents holds all its quotas too, or other jobs would fill them while it
    /// waits. Any other job holds its quotas only up to the first that stops it. A quota has at
    /// most one hold: the first job's.
    fn hold_quotas(
        &mut self,
        scheduler: &Scheduler,
        job: &Job,
        start: MonotonicTime,
        holds_agents: bool,
    ) {
        let demand = job.demand();
        let quota_count = if holds_agents {
            usize::MAX
        } else {
            let first_full = scheduler.tree.quotas(job).position(|quota| !quota.allows(&demand));
            first_full.map_or(0, |position| position + 1)
        };
        for quota in scheduler.tree.quotas(job).take(quota_count) {
            self.in_quotas.entry(quota.id).or_insert_with(|| {
                let mut used = quota.account.projected.clone();
                for (deadline, freed) in scheduler.deadlines_within(quota) {
                    if !ends_by(Some(deadline), start) {
                        break;
                    }
                    used.saturating_subtract(freed);
                }
                used.add(&demand);
                QuotaHold { holder: Blocker { job: job.id, start }, used }
            });
        }
    }

    /// The waiting jobs that this job would delay by using their quota until `deadline`.
    pub fn blockers_in_quotas(
        &self,
        scheduler: &Scheduler,
        job: &Job,
        deadline: Option<MonotonicTime>,
    ) -> Vec<Blocker> {
        let mut blockers = Vec::new();
        for quota in scheduler.tree.quotas(job) {
            if let Some(hold) = self.in_quotas.get(&quota.id)
                && !ends_by(deadline, hold.holder.start)
                && !quota.allows_beside(&hold.used, &job.demand())
            {
                blockers.push(hold.holder);
            }
        }
        blockers
    }

    /// How many of `count` tasks can run on that agent until `deadline` and delay no waiting job.
    /// Adds to `blockers` each job whose hold lowers that number.
    pub fn limit_on_agent(
        &self,
        scheduler: &Scheduler,
        agent: &AgentName,
        job: &Job,
        deadline: Option<MonotonicTime>,
        mut count: u32,
        blockers: &mut Vec<Blocker>,
    ) -> u32 {
        let Some(holds) = self.on_agents.get(agent) else { return count };
        let Some(node) = scheduler.nodes.get(agent) else { return count };
        for hold in holds.iter().filter(|hold| hold.reservation == job.shape().reservation) {
            let left_over = if hold.awaits_part
                && scheduler.allowed_when_idle(job, agent) < u32::MAX
                && wants_gpus(job) == wants_gpus(&scheduler.jobs[&hold.holder.job])
            {
                0
            } else if ends_by(deadline, hold.holder.start) {
                continue;
            } else {
                node.offer.tasks_that_fit_beside(&hold.load, job)
            };
            if left_over < count {
                blockers.push(hold.holder);
                count = left_over;
            }
        }
        count
    }

    /// The waiting jobs that have a hold on those agents, or in the job's quotas.
    pub fn holders(&self, scheduler: &Scheduler, job: &Job, allocation: &Allocation) -> Vec<JobId> {
        let on_agents = allocation.iter().filter_map(|(agent, _)| self.on_agents.get(agent));
        let in_quotas =
            scheduler.tree.quotas(job).filter_map(|quota| self.in_quotas.get(&quota.id));
        let mut holders: Vec<JobId> = on_agents.flatten().map(|hold| hold.holder.job).collect();
        holders.extend(in_quotas.map(|hold| hold.holder.job));
        holders.sort_unstable();
        holders.dedup();
        holders
    }

    /// Adds a placement to each hold that it may outlast, so that what a hold leaves over is given
    /// out only once.
    pub fn count_placement(
        &mut self,
        scheduler: &Scheduler,
        job: &Job,
        deadline: Option<MonotonicTime>,
        allocation: &Allocation,
    ) {
        for (agent, count) in allocation {
            let Some(holds) = self.on_agents.get_mut(agent) else { continue };
            let Some(node) = scheduler.nodes.get(agent) else { continue };
            for hold in holds.iter_mut().filter(|hold| !ends_by(deadline, hold.holder.start)) {
                node.offer.add_planned_tasks(&mut hold.load, job, *count);
            }
        }
        for quota in scheduler.tree.quotas(job) {
            if let Some(hold) = self.in_quotas.get_mut(&quota.id)
                && !ends_by(deadline, hold.holder.start)
            {
                hold.used.add(&job.demand());
            }
        }
    }
}
