//! The `Launch` message that tells an agent to start an attempt.

use std::sync::Arc;

use super::{Cluster, state::LiveJob};
use crate::model::{Launch, MasterMessage, Rendezvous, Task, TaskId};

impl Cluster {
    pub(super) fn send_launch(&mut self, id: TaskId) {
        if let Some((agent, launch)) = self.launch_of(id) {
            self.send(&agent, MasterMessage::Launch(Box::new(launch)));
        }
    }

    /// The name of the agent, and the launch of the task's current attempt.
    fn launch_of(&self, id: TaskId) -> Option<(String, Launch)> {
        let live @ LiveJob { job, secrets, .. } = self.jobs.get(&id.job).map(Box::as_ref)?;
        let attempt =
            self.task(id)?.current_attempt().filter(|_| !live.awaits_idle_tasks(id.index))?;
        let agent = &self.agents.get(&attempt.agent)?.record.info;
        let mut spec = secrets.added_to(&job.spec.task);
        job.spec.fit_to_task(&mut spec, id.index);
        spec.gpu = spec.gpu.in_reported_sizes(&agent.gpus);
        // Standard input goes to one attempt only, so a later one would lose it.
        let is_first = match spec.input_awaits_running {
            true => !self.task(id)?.has_run,
            false => attempt.number == 1,
        };
        spec.takes_input &= is_first;
        let gets_input = spec.takes_input;
        let (reported_index, task_count) = job.spec.reported_index(id.index);
        let launch = Launch {
            id: attempt.id,
            term: self.head.term(),
            boot_id: agent.boot_id.clone(),
            agent_id: Some(agent.id.clone()),
            task: id,
            attempt: attempt.number,
            reported_index,
            task_count,
            user: job.user.clone(),
            queue: job.spec.queue.clone(),
            spec: Arc::new(spec),
            grant: attempt.grant.clone(),
            may_be_handed_back: !gets_input && (job.spec.requeue || !job.is_gang()),
            fetch_failure: self.scheduler.fetch_failure(id.job, &attempt.agent).map(str::to_owned),
            checks_user: self.settings.has_peers,
            ports: job.ports_of(attempt).to_vec(),
            rendezvous: job.spec.placement.gang.and_then(|_| self.rendezvous(live)),
        };
        Some((attempt.agent.clone(), launch))
    }

    /// All tasks of a gang get the same address, because torchrun hands the first one's to the rest.
    fn rendezvous(&self, gang: &LiveJob) -> Option<Rendezvous> {
        let agent_of = |task: &Task| self.agents.get(&task.attempts.last()?.agent);
        // An agent on the master's host has no address, but the others know how they reach that host.
        let master_address =
            || gang.tasks.iter().find_map(|task| agent_of(task)?.master_address.clone());
        let first = gang.tasks.first()?;
        let host = agent_of(first)?.record.info.address.clone().or_else(master_address);
        Some(Rendezvous { host, port: *first.attempts.last()?.ports.last()? })
    }
}
