//! Finds out why a job's tasks cannot be placed. It works from the current state when it is asked,
//! so that a pass spends no time on it. `model/waiting.rs` puts the answer into words.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    forecast::UNKNOWN_START,
    job::{AgentName, Job, Shape},
    queue_tree::Quota,
    state::Scheduler,
    user_queue::{Blocker, UserQueueId},
};
use crate::model::{
    GPUS, GpuKind, GpuRequest, JobId, MonotonicTime, Need, Obstacle, Quantities, QuotaUse,
    TASK_SLOTS, Unschedulable,
};

/// How many of the kinds of GPU that a job does not accept are named in its explanation.
const MAX_OTHER_KINDS: usize = 5;

impl Scheduler {
    /// Answers for each of `jobs` that has a task waiting to be placed.
    pub fn explain(
        &self,
        jobs: impl Iterator<Item = JobId>,
        now: MonotonicTime,
    ) -> BTreeMap<JobId, Unschedulable> {
        // Jobs of one queue, user and shape have the same obstacle, so it is looked for once.
        let mut obstacles: BTreeMap<(&str, u32, &Shape), Obstacle> = BTreeMap::new();
        let mut answers = BTreeMap::new();
        for job in jobs.filter_map(|id| self.jobs.get(&id)).filter(|job| !job.pending.is_empty()) {
            let answer = if job.promised > 0 {
                Unschedulable {
                    obstacle: Obstacle::VictimsStopping,
                    may_preempt_in: None,
                    fetch_ahead: None,
                }
            } else if job.is_at_max_running() {
                let obstacle = Obstacle::MaxRunning { limit: job.request.max_running };
                Unschedulable { obstacle, may_preempt_in: None, fetch_ahead: None }
            } else {
                let group = obstacles.entry((&job.request.queue, job.request.uid, job.shape()));
                let obstacle = group.or_insert_with(|| self.obstacle(job, now)).clone();
                let fetch_ahead = self
                    .images
                    .describe(job)
                    .filter(|_| !matches!(obstacle, Obstacle::Image(_)))
                    .map(Box::new);
                Unschedulable {
                    obstacle,
                    may_preempt_in: self.may_preempt_in(job, now),
                    fetch_ahead,
                }
            };
            answers.insert(job.id, answer);
        }
        answers
    }

    /// What is left of the job's `preemption_delay`, rounded up to a second. `None` if that is
    /// over, or if the job could not preempt anyway.
    fn may_preempt_in(&self, job: &Job, now: MonotonicTime) -> Option<Duration> {
        let seconds = self.may_preempt_at(job).since(now).as_millis().div_ceil(1000) as u64;
        (seconds > 0 && self.nodes.could_run(job) && self.preemption_scope(job).is_some())
            .then_some(Duration::from_secs(seconds))
    }

    /// If there are several obstacles, this gives the one that will last longest.
    fn obstacle(&self, job: &Job, now: MonotonicTime) -> Obstacle {
        let could_run = self.nodes.could_run(job);
        if !could_run && let Some(obstacle) = self.why_no_agent_fits(job) {
            return obstacle;
        }
        let demand = job.demand();
        if let Some(full) = self.tree.quotas(job).find_map(|quota| self.exceeded(quota, &demand)) {
            return Obstacle::Quota(full);
        }
        if !could_run && self.large_enough_agents(job).next().is_none() {
            return Obstacle::AgentsUnavailable;
        }
        if self.find_room(job).is_none() {
            return self.reservation_obstacle(job, now).unwrap_or_else(|| self.shortage(job));
        }
        let user_queue = self.tree.user_queue(UserQueueId::of(job));
        match user_queue.and_then(|queue| queue.blocker(job.shape())) {
            Some(Blocker { job, start }) => {
                let window = Duration::from_secs(start.since(now).as_secs());
                let has_window = start != UNKNOWN_START && !window.is_zero();
                Obstacle::BackfillHold { holder: job, window: has_window.then_some(window) }
            }
            None => self.images.describe(job).map_or(Obstacle::OwnEarlierJobs, Obstacle::Image),
        }
    }

    /// `None` if the registered agents could run the job, were they all open and idle.
    fn why_no_agent_fits(&self, job: &Job) -> Option<Obstacle> {
        let shape = job.shape();
        let mut offers: Vec<_> =
            self.nodes.allowed(job).map(|(_, node)| &node.registered).collect();
        offers.retain(|offer| !(job.takes_host_without_gpus() && offer.has_gpus()));
        if self.nodes.allowed(job).next().is_none() && self.nodes.candidates(job).next().is_some() {
            return Some(Obstacle::AllAgentsExcluded);
        } else if offers.is_empty() {
            return Some(Obstacle::NoAgentRegistered { name: shape.on.clone() });
        }
        offers.retain(|offer| shape.needs.features.is_subset(&offer.capabilities.features));
        if offers.is_empty() {
            return Some(Obstacle::MissingFeatures(shape.needs.features.iter().cloned().collect()));
        }
        let mut capacities: Vec<Quantities> =
            offers.iter().map(|offer| offer.usable_by(&offer.capacity(), job)).collect();
        // Narrow down the agents one resource at a time, to name the resource that leaves none.
        for (resource, amount) in job.footprint.iter() {
            let most_offered = capacities.iter().map(|capacity| capacity.get(resource)).max()?;
            if most_offered < amount {
                let other_kinds = if resource == GPUS { self.other_kinds(job) } else { Vec::new() };
                let need = need(job, resource);
                return Some(Obstacle::TaskTooLarge { need, most_offered, other_kinds });
            }
            capacities.retain(|capacity| capacity.get(resource) >= amount);
        }
        let capacity = capacities.iter().map(|capacity| job.tasks_that_fit(capacity)).sum();
        if capacity < shape.together {
            let Shape { together: tasks, one_per_host, .. } = *shape;
            return Some(Obstacle::GangTooLarge { tasks, one_per_host, capacity });
        }
        let on_new_agents: u32 =
            offers.iter().map(|offer| offer.tasks_that_fit_when_idle(job)).sum();
        (on_new_agents < shape.together).then_some(Obstacle::AgentsTooOld)
    }

    /// The kinds of GPU that the agents have and the job does not accept, the largest first.
    fn other_kinds(&self, job: &Job) -> Vec<GpuKind> {
        let kinds = self.nodes.allowed(job).flat_map(|(_, node)| node.registered.kinds());
        let refused: BTreeSet<&GpuKind> =
            kinds.filter(|kind| !job.shape().gpu.admits(kind)).collect();
        refused.into_iter().rev().take(MAX_OTHER_KINDS).cloned().collect()
    }

    /// The limit of that quota that `demand` would exceed, now or as projected.
    fn exceeded(&self, quota: Quota<'_>, demand: &Quantities) -> Option<QuotaUse> {
        [&quota.account.current, &quota.account.projected].into_iter().find_map(|used| {
            let (resource, limit) = quota.limits.exceeded_by(used, demand)?;
            Some(QuotaUse {
                queue: self.tree.queues[quota.id.queue].config.name.clone(),
                is_per_user: quota.id.uid.is_some(),
                resource: resource.to_owned(),
                limit,
                used: used.get(resource),
                needed: demand.get(resource),
            })
        })
    }

    /// The open agents that could fit one task if they were idle and had no GPU withheld.
    fn large_enough_agents<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a AgentName> {
        self.nodes
            .allowed(job)
            .filter(|(_, node)| node.is_open && node.registered.tasks_that_fit_when_idle(job) > 0)
            .map(|(name, _)| name)
    }

    /// What the agents lack, for a job that is within its quotas and finds no room.
    fn shortage(&self, job: &Job) -> Obstacle {
        let tasks = job.shape().together;
        if tasks > 1 {
            let room_for: u32 = self.nodes.with_room_for(job).map(|(_, count)| count).sum();
            return Obstacle::GangShortage {
                tasks,
                // The sum counts promised room too, so it may seem to be enough.
                room_for: room_for.min(tasks - 1),
                needs_unavailable_agents: !self.nodes.could_run(job),
            };
        }
        // Name the agent on which the job is likeliest to start.
        let held = job.backfill_agents.iter();
        held.chain(self.nodes.emptiest_first(job))
            .chain(self.large_enough_agents(job))
            .find_map(|agent| self.shortage_on(agent, job))
            .unwrap_or(Obstacle::RoomPromised)
    }

    /// `None` if that agent is closed, or has enough free for one task.
    fn shortage_on(&self, agent: &str, job: &Job) -> Option<Obstacle> {
        let node = self.nodes.get(agent).filter(|node| node.is_open)?;
        let free = node.offer.usable_by(&node.offer.room(&node.load), job);
        let is_shared = job.shape().is_exclusive && !node.tasks.is_empty();
        let resource = if is_shared { TASK_SLOTS } else { free.first_short_of(&job.footprint)? };
        Some(Obstacle::Shortage {
            need: need(job, resource),
            agent: agent.to_owned(),
            free: free.get(resource),
            total: node.registered.usable_by(&node.registered.capacity(), job).get(resource),
        })
    }
}

/// What one of the job's tasks needs of that resource.
fn need(job: &Job, resource: &str) -> Need {
    let gpu = if resource == GPUS { job.shape().gpu.clone() } else { GpuRequest::default() };
    Need { resource: resource.to_owned(), amount: job.footprint.get(resource), gpu }
}
