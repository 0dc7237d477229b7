//! Finds the agents on which a job's next placement fits now, and places its tasks there.

use super::{
    images::Presence,
    job::{AgentName, Allocation, Job, JobRequest, Placed},
    queue_tree::ROOT,
    state::Scheduler,
};
use crate::model::{CPUS, GPUS, JobId, MonotonicTime, Quantities, Scalar, TaskId};

impl Scheduler {
    /// Where the job's next placement fits now: within its quotas, on the best agents, and clear of
    /// the room that is promised to preemptors.
    pub(super) fn find_room(&self, job: &Job) -> Option<Allocation> {
        self.find_room_limited(job, |_, count| count)
    }

    /// Like [`Self::find_room`]. `limit` is given an agent and the number of tasks that would go
    /// there, and returns how many of them may.
    pub(super) fn find_room_limited(
        &self,
        job: &Job,
        mut limit: impl FnMut(&AgentName, u32) -> u32,
    ) -> Option<Allocation> {
        let demand = job.demand();
        if !self.tree.quotas(job).all(|quota| quota.allows(&demand))
            || !self.has_its_reservation(job)
        {
            return None;
        }
        let avoided = job.agents_to_avoid();
        if !avoided.is_empty() {
            let elsewhere = |name: &AgentName, count| {
                if avoided.contains(&name) { 0 } else { limit(name, count) }
            };
            if let Some(allocation) = self.allocate_near_image(job, elsewhere) {
                return Some(allocation);
            }
        }
        self.allocate_near_image(job, limit)
    }

    /// Prefers the agents that have the job's image, and then those that will have it soonest.
    fn allocate_near_image(
        &self,
        job: &Job,
        mut limit: impl FnMut(&AgentName, u32) -> u32,
    ) -> Option<Allocation> {
        if job.awaited_image().is_none() {
            return self.allocate(job, limit);
        }
        use Presence::*;
        let tiers: &[Presence] = match self.images.has_fetches(job) {
            true => &[Ready, Fetching, Failed, HasLayers, Missing],
            false => &[Ready, HasLayers, Missing],
        };
        tiers.iter().find_map(|&furthest| {
            self.allocate(job, |agent, count| {
                if self.images.presence(job, agent, self.now) <= furthest {
                    limit(agent, count)
                } else {
                    0
                }
            })
        })
    }

    fn allocate(
        &self,
        job: &Job,
        mut limit: impl FnMut(&AgentName, u32) -> u32,
    ) -> Option<Allocation> {
        let mut allocation = Allocation::new();
        let mut remaining = job.shape().together;
        let without_gpus = (job.footprint.get(GPUS) == Scalar::ZERO).then(|| {
            let has_no_gpus =
                |name: &str| self.nodes.get(name).is_some_and(|node| node.total.gpus() == 0);
            self.nodes.with_room_for(job).take_while(move |(name, _)| has_no_gpus(name))
        });
        // Only a few agents are compared for stranding. If none of those may take the task, it goes to
        // the fullest that may, as a gang's tasks always do.
        let preferred = (remaining == 1).then(|| self.nodes.least_stranding(job, &self.mix));
        let preferred = preferred.into_iter().flatten().map(|name| (name, 1));
        let preferred =
            without_gpus.filter(|_| remaining == 1).into_iter().flatten().chain(preferred);
        for (name, mut count) in preferred.chain(self.nodes.with_room_for(job)) {
            let Some(node) = self.nodes.get_eligible(name, job) else { continue };
            if !node.promised.is_empty() {
                count = count.min(self.projected_fit(job, name));
            }
            count = limit(name, count.min(remaining).min(self.allowed_by_reservations(job, name)));
            if count > 0 {
                allocation.push((name.clone(), count));
                remaining -= count;
            }
            if remaining == 0 {
                return Some(allocation);
            }
        }
        None
    }

    /// The CPUs and GPUs of the smallest registered agent that could run such a task.
    pub fn smallest_host_for(&self, mut request: JobRequest) -> Option<Quantities> {
        std::sync::Arc::make_mut(&mut request.shape).is_exclusive = false;
        let job = Job::new(0, request, ROOT);
        let offers = self.nodes.allowed(&job).map(|(_, node)| &node.registered);
        let large_enough = offers.filter(|offer| offer.tasks_that_fit_when_idle(&job) > 0);
        let capacities = large_enough.map(|offer| offer.usable_by(&offer.capacity(), &job));
        let smallest =
            capacities.min_by_key(|capacity| (capacity.get(GPUS), capacity.get(CPUS)))?;
        Some([CPUS, GPUS].into_iter().map(|name| (name, smallest.get(name))).collect())
    }

    /// Gives the job's first pending tasks their agents, ports and GPUs, and counts them as placed.
    pub(super) fn place(
        &mut self,
        id: JobId,
        allocation: &Allocation,
        now: MonotonicTime,
        passed: &[JobId],
    ) -> Vec<(TaskId, Placed)> {
        let agents =
            allocation.iter().flat_map(|(name, count)| std::iter::repeat_n(name, *count as usize));
        let mut tasks = Vec::new();
        for agent in agents {
            let job = &self.jobs[&id];
            let Some(&index) = job.pending.first() else { break };
            let Some(node) = self.nodes.get(agent) else { break };
            let task = TaskId { job: id, index };
            let placed = Placed {
                agent: agent.clone(),
                ports: node.offer.pick_ports(job, &node.used_ports, node.last_port),
                grant: node.offer.pick_gpus(&node.load, job),
                since: now,
                passed: passed.to_vec(),
            };
            self.images.on_placed(job, agent, now);
            self.occupy(task, placed.clone());
            tasks.push((task, placed));
        }
        self.record_served(id);
        tasks
    }
}
