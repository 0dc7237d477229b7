//! Chooses the agents that fetch a waiting job's image.

use std::collections::BTreeMap;

use super::{
    images::Presence,
    job::{AgentName, Allocation, Job},
    state::Scheduler,
    user_queue::UserQueueId,
};
use crate::model::{FetchId, FetchState, JobId, MonotonicTime};

/// How many agents may fetch one image at once, unless one gang needs more.
const MAX_AGENTS_FETCHING: usize = 64;
/// How many waiting jobs of one shape are counted, to find how many agents they need.
const MAX_JOBS_COUNTED: usize = 1024;

impl Scheduler {
    /// Returns true if a pass should follow at once. Mere progress, which each of thousands of agents
    /// may report every second, waits for the next wake.
    pub fn on_fetch_report(
        &mut self,
        agent: &str,
        id: FetchId,
        state: FetchState,
        now: MonotonicTime,
    ) -> bool {
        let has_ended = !matches!(state, FetchState::Pulling { .. });
        self.images.on_report(agent, id, state, now);
        self.wake_by(now);
        has_ended
    }

    /// Fetches on the agents of the job's `next` placement, and on as many more as the tasks behind
    /// that would fill. Otherwise a sweep would pull on one host after another. Returns the room for
    /// all those tasks.
    pub(super) fn fetch_for_waiting_tasks(&mut self, id: JobId, next: Allocation) -> Allocation {
        let job = &self.jobs[&id];
        let mut tasks = self.tasks_that_could_start(job).saturating_sub(job.shape().together);
        let mut room: BTreeMap<AgentName, u32> = BTreeMap::new();
        for (agent, count) in &next {
            *room.entry(agent.clone()).or_default() += count;
        }
        let chosen = next.iter().map(|(agent, _)| agent);
        let under_way = self.images.under_way(job).map(|(agent, _)| agent);
        let lacking = self
            .nodes
            .with_room_for(job)
            .map(|(agent, _)| agent)
            .filter(|agent| self.images.presence(job, agent, self.now) >= Presence::HasLayers);
        for agent in chosen.chain(under_way).chain(lacking) {
            let taken = room.get(agent).copied().unwrap_or(0);
            if tasks == 0 || (taken == 0 && room.len() >= MAX_AGENTS_FETCHING) {
                break;
            }
            let more = self.room_on(job, agent).saturating_sub(taken).min(tasks);
            if more > 0 {
                room.insert(agent.clone(), taken + more);
                tasks -= more;
            }
        }
        for agent in room.keys() {
            self.images.fetch(job, agent, self.now);
        }
        room.into_iter().collect()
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
