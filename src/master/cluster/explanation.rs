//! Finds out why jobs wait: asks the scheduler, and adds what only the master knows, such as
//! dependencies, retries and faulty GPUs.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Cluster, state::LiveJob};
use crate::model::{AgentFault, Job, JobId, Obstacle, Task, TaskState, WaitReason, Waiting};

/// How many of the jobs that a job awaits are named in its explanation.
const MAX_DEPENDENCIES_NAMED: usize = 5;

impl Cluster {
    /// Answers for each of `ids` that waits.
    pub fn explain(&self, ids: &BTreeSet<JobId>) -> BTreeMap<JobId, Waiting> {
        let mut unschedulable = self.scheduler.explain(ids.iter().copied(), self.now.monotonic);
        // Looking for a faulty agent takes a walk over all agents, so do it only if it is needed.
        let any_fits_no_agent =
            unschedulable.values().any(|why| why.obstacle.reason() == WaitReason::NoAgentFits);
        let agent_fault = if any_fits_no_agent { self.first_agent_fault() } else { None };
        let any_lacks_agents =
            unschedulable.values().any(|why| why.obstacle == Obstacle::AgentsUnavailable);
        let host_fault = if any_lacks_agents { self.first_host_fault() } else { None };
        let all_withheld = self.all_gpus_withheld();

        let mut answers = BTreeMap::new();
        for &id in ids {
            let Some(live) = self.jobs.get(&id) else { continue };
            if let Some(why) = unschedulable.remove(&id) {
                let fault = match why.obstacle.reason() {
                    _ if why.obstacle == Obstacle::AgentsUnavailable && host_fault.is_some() => {
                        host_fault.clone()
                    }
                    _ if let Some(agent) = live.job.status.failed_agents.first() => {
                        Some(AgentFault::LaunchFailed { agent: agent.clone() })
                    }
                    WaitReason::NoAgentFits if !live.job.spec.placement.exclude.is_empty() => {
                        Some(AgentFault::Excluded)
                    }
                    _ if live.job.spec.task.gpu_units().is_none() => None,
                    WaitReason::NoAgentFits => agent_fault.clone(),
                    _ => all_withheld.clone(),
                };
                let pending = self.scheduler.waiting(id);
                let total = live.tasks.len();
                answers.insert(id, Waiting::Unplaced { pending, total, why, fault });
            } else if let Some(waiting) = self.wait_outside_scheduler(live) {
                answers.insert(id, waiting);
            }
        }
        answers
    }

    /// The first agent that has a problem with its GPUs, which may be why no agent offers any.
    fn first_agent_fault(&self) -> Option<AgentFault> {
        self.agents.iter().find_map(|(name, agent)| {
            let problem = agent.record.info.gpu_problem.as_ref()?.lines().next()?;
            Some(AgentFault::Agent { agent: name.clone(), problem: problem.to_owned() })
        })
    }

    fn first_host_fault(&self) -> Option<AgentFault> {
        self.agents.iter().find_map(|(name, agent)| {
            let problem = agent.host_problem.as_ref()?.lines().next()?;
            Some(AgentFault::Agent { agent: name.clone(), problem: problem.to_owned() })
        })
    }

    /// If every GPU is withheld, why the first one is. Otherwise the agents would only seem busy.
    fn all_gpus_withheld(&self) -> Option<AgentFault> {
        let mut first = None;
        for (name, agent) in &self.agents {
            for gpu in &agent.record.info.gpus {
                let withheld = agent.busy_gpus.get(&gpu.uuid)?;
                first.get_or_insert((name, gpu.index, withheld.why.lines().next()?));
            }
        }
        let (name, index, cause) = first?;
        Some(AgentFault::AllWithheld { agent: name.clone(), index, cause: cause.to_owned() })
    }

    /// For a job none of whose tasks waits to be placed.
    fn wait_outside_scheduler(&self, LiveJob { job, tasks, .. }: &LiveJob) -> Option<Waiting> {
        if let Some(waiting) = self.wait_to_be_ready(job)
            && tasks.iter().any(|task| task.state == TaskState::Pending)
        {
            return Some(waiting);
        }
        let of_task = tasks.iter().find_map(|task| self.wait_of_task(task));
        of_task.or(job.status.restart.is_some().then_some(Waiting::GangRestart))
    }

    /// `None` if the job is ready.
    pub(super) fn wait_to_be_ready(&self, Job { spec, status, .. }: &Job) -> Option<Waiting> {
        if status.is_denied {
            return Some(Waiting::Denied);
        } else if let Some(hold) = status.hold {
            return Some(Waiting::Held(hold));
        } else if status.awaits.is_empty() && status.is_throttled {
            return spec.placement.throttle.clone().map(Waiting::Throttled);
        } else if status.awaits.is_empty() {
            let seconds = status.begin?.since(self.now.wall).as_millis().div_ceil(1000);
            return Some(Waiting::BeginTime { left: Duration::from_secs(seconds as u64) });
        }
        let first: Vec<JobId> =
            status.awaits.iter().take(MAX_DEPENDENCIES_NAMED).copied().collect();
        let more = status.awaits.len() - first.len();
        let must_complete = status.awaits.is_subset(&spec.placement.after);
        Some(Waiting::Dependencies { first, more, must_complete })
    }

    fn wait_of_task(&self, task: &Task) -> Option<Waiting> {
        match task.state {
            TaskState::Unreachable => {
                Some(Waiting::AgentUnreachable { agent: task.current_attempt()?.agent.clone() })
            }
            TaskState::Pending => {
                let due = self.jobs.get(&task.id.job)?.retry_times.get(&task.id.index)?;
                Some(Waiting::RetryPause { task: task.id, left: due.since(self.now.monotonic) })
            }
            TaskState::Starting => {
                let progress = self.sample_of(task)?.note.clone()?;
                let has_image = self.job(task.id.job)?.spec.task.image.is_some();
                Some(Waiting::Starting { task: task.id, progress, has_image })
            }
            _ => None,
        }
    }
}
