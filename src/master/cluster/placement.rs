//! Asks the scheduler where tasks go, and why others wait.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cluster, LiveJob};
use crate::{
    model::{
        AttemptId, GPUS, JobId, Launch, MasterMessage, Outcome, Quantities, Run, Scalar, TaskId,
        TaskState, units::format_duration,
    },
    scheduler::{Node, Pass},
};

#[derive(Default)]
pub struct Explanation {
    pub message: String,
    /// The part of it that holds for each waiting task.
    pub of_task: Option<String>,
    pub fits_no_agent: bool,
}

impl Cluster {
    fn pass(&self) -> Pass<'_> {
        Pass::new(self.agents.iter().map(|(name, agent)| {
            let is_granted = |gpu: &String| self.holder_of(agent, gpu).is_some();
            let busy = agent.busy_gpus.keys().filter(|gpu| !is_granted(gpu)).count();
            let mut attainable = agent.capacity.clone();
            attainable.set_aside(&Quantities::from_iter([(GPUS, Scalar::whole(busy as u64))]));
            let mut free = attainable.clone();
            free.set_aside(&agent.used);
            let takes_tasks = agent.session.is_some() && !agent.record.draining;
            Node {
                name,
                capacity: &agent.capacity,
                attainable,
                free,
                takes_tasks,
                tasks: agent.attempts.len(),
            }
        }))
    }

    fn waiting_jobs(&self) -> impl Iterator<Item = &LiveJob> {
        self.waiting.iter().filter_map(|id| self.jobs.get(id))
    }

    pub(super) fn place_tasks(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let mut pass = self.pass();
        let mut placements: Vec<(TaskId, String)> = Vec::new();
        for LiveJob { job, ready, .. } in self.waiting_jobs() {
            if pass.is_exhausted() {
                break;
            }
            placements.extend(ready.iter().map_while(|&index| {
                Some((
                    TaskId { job: job.id, index },
                    pass.place(job.id, &job.resources)?.to_owned(),
                ))
            }));
        }
        for (id, agent) in placements {
            let attempt = self.new_attempt_id();
            self.assign(id, &agent, attempt);
            self.send_launch(id);
        }
    }

    pub(super) fn assign(&mut self, id: TaskId, agent: &str, attempt: AttemptId) {
        self.dequeue(id);
        if let Some(task) = self.edit_task(id) {
            let agent = agent.to_owned();
            task.runs.push(Run { attempt: task.attempt, id: attempt, agent, started: false });
        }
        self.charge(id);
        self.enter(id, TaskState::Staging, Outcome::saying(format!("on {agent}")), false);
    }

    pub(super) fn send_launch(&mut self, id: TaskId) -> Option<()> {
        let LiveJob { job, spec, .. } = self.jobs.get(&id.job)?;
        let run = self.task(id)?.current_run()?.clone();
        let agent = &self.agents.get(&run.agent)?.record.info;
        let launch = Launch {
            id: run.id,
            term: self.head.term(),
            boot_id: agent.boot_id.clone(),
            agent_id: Some(agent.id.clone()),
            task: id,
            attempt: run.attempt,
            task_count: job.task_count,
            user: job.user.clone(),
            queue: job.queue.clone(),
            spec: spec.task.clone(),
        };
        self.send(&run.agent, MasterMessage::Launch(Box::new(launch)));
        Some(())
    }

    /// Why each of these jobs waits, for those that do. Worked out when asked, and never stored.
    pub fn explain(&self, asked: &BTreeSet<JobId>) -> BTreeMap<JobId, Explanation> {
        let mut pass = self.pass();
        let mut earlier = self.waiting_jobs().map(|live| &live.job).peekable();
        let mut explanations = BTreeMap::new();
        for live in asked.iter().filter_map(|id| self.jobs.get(id)) {
            while let Some(job) =
                earlier.next_if(|job| job.id < live.job.id && !pass.is_exhausted())
            {
                pass.place(job.id, &job.resources);
            }
            let wait =
                (!live.ready.is_empty()).then(|| pass.explain(&live.job.resources)).flatten();
            let fits_no_agent = wait.as_ref().is_some_and(|wait| wait.fits_no_agent());
            let (ready, all) = (live.ready.len(), live.tasks.len());
            let of_task = wait.as_ref().map(ToString::to_string);
            let message = match wait {
                Some(wait) if ready < all => Some(format!("{ready} of {all} tasks: {wait}")),
                Some(wait) => Some(wait.to_string()),
                None => self.other_delay(live),
            };
            explanations.extend(
                message
                    .map(|message| (live.job.id, Explanation { message, of_task, fits_no_agent })),
            );
        }
        explanations
    }

    fn other_delay(&self, live: &LiveJob) -> Option<String> {
        live.tasks.iter().find_map(|task| match task.state {
            TaskState::Unreachable => {
                Some(format!("agent {} is unreachable", task.current_run()?.agent))
            }
            TaskState::Pending => {
                let pause = task.not_before?.since(self.now);
                Some(format!("task {} is retried in {}", task.id, format_duration(pause)))
            }
            _ => None,
        })
    }
}
