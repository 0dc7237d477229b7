//! Chooses the agents that fetch a waiting job's image.

use std::collections::BTreeSet;

use super::{
    images::Presence,
    job::{AgentName, Allocation, Job},
    state::Scheduler,
    user_queue::UserQueueId,
};
use crate::model::JobId;

/// How many agents may fetch one image at once, unless one gang needs more.
const MAX_AGENTS_FETCHING: usize = 64;
/// How many waiting jobs of one shape are counted, to find how many agents they need.
const MAX_JOBS_COUNTED: usize = 1024;

impl Scheduler {
    pub(super) fn fetch_on(&mut self, id: JobId, allocation: &Allocation) {
        for (agent, _) in allocation {
            self.images.fetch(&self.jobs[&id], agent, self.now);
        }
    }

    /// Fetches on as many further agents as the tasks that wait behind the job's next placement
    /// would fill. Otherwise a sweep would pull on one host after another.
    pub(super) fn fetch_for_later_tasks(&mut self, id: JobId, next: &Allocation) {
        let job = &self.jobs[&id];
        let mut agents: BTreeSet<AgentName> =
            self.images.under_way(job).map(|(agent, _)| agent.clone()).collect();
        agents.extend(next.iter().map(|(agent, _)| agent.clone()));
        let mut tasks = self.tasks_that_could_start(job);
        for agent in &agents {
            tasks = tasks.saturating_sub(self.room_on(job, agent));
        }
        for (agent, _) in self.nodes.with_room_for(job) {
            if tasks == 0 || agents.len() >= MAX_AGENTS_FETCHING {
                break;
            }
            let room = self.room_on(job, agent);
            if room > 0
                && self.images.presence(job, agent, self.now) > Presence::Fetching
                && agents.insert(agent.clone())
            {
                tasks = tasks.saturating_sub(room);
            }
        }
        for agent in &agents {
            self.images.fetch(job, agent, self.now);
        }
    }

    /// Roughly how many waiting tasks of the job's user, queue and shape their limits would let start.
    fn tasks_that_could_start(&self, job: &Job) -> u32 {
        let user_queue = self.tree.user_queue(UserQueueId::of(job));
        let alike = user_queue.into_iter().flat_map(|queue| queue.jobs_of(job.shape()));
        let waiting = alike.take(MAX_JOBS_COUNTED).map(|id| &self.jobs[&id]).map(|job| {
            job.request
                .max_running
                .saturating_sub(job.placed.len() as u32)
                .min(job.pending.len() as u32)
        });
        let mut tasks = waiting.fold(0, u32::saturating_add);
        let fits = |tasks| {
            self.tree.quotas(job).all(|quota| quota.allows(&job.shape().resources.times(tasks)))
        };
        while tasks > 0 && !fits(tasks) {
            tasks -= tasks.div_ceil(8);
        }
        tasks
    }

    /// How many tasks of the job's shape the agent could take now.
    fn room_on(&self, job: &Job, agent: &AgentName) -> u32 {
        let Some(node) = self.nodes.get_eligible(agent, job) else { return 0 };
        let most =
            if job.shape().one_per_host { 1 } else { self.allowed_by_reservations(job, agent) };
        self.projected_room(node, job).count_of(&job.footprint).min(most)
    }
}
