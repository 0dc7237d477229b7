//! Keeps the scheduler informed, and carries out what it decides.

use std::sync::Arc;

use super::{Cluster, LiveJob};
use crate::{
    model::{
        AttemptId, GpuGrant, JobId, Launch, MasterMessage, MonotonicTime, Outcome, Placement,
        Reason, Rendezvous, Run, Task, TaskId, TaskState, Usage,
    },
    scheduler::{Decision, JobRequest, Placed, Shape},
};

impl LiveJob {
    pub(super) fn ask(&self) -> JobRequest {
        let (job, task) = (&self.job, &self.spec.task);
        let Placement { priority, gang, on, max_running, ports, .. } = &job.placement;
        let shape = Shape {
            resources: job.resources.clone(),
            gpu: task.gpu.clone(),
            ports: ports + u16::from(gang.is_some()),
            on: on.clone(),
            span: task.time_limit.map(|limit| limit + task.grace),
            together: if job.is_gang() { job.task_count } else { 1 },
            one_per_host: gang.is_some_and(|gang| gang.one_per_host),
        };
        JobRequest {
            queue: job.queue.clone(),
            uid: job.user.uid,
            priority: *priority,
            max_running: max_running.map_or(u32::MAX, Into::into),
            shape: Arc::new(shape),
        }
    }
}

impl Cluster {
    /// After any change to what the agent offers, or to whether it takes tasks.
    pub(super) fn offer_agent(&mut self, name: &str) {
        let Some(agent) = self.agents.get(name) else { return };
        let is_open = agent.session.is_some() && !agent.record.draining;
        let is_withheld = |uuid| {
            agent.busy_gpus.contains_key(uuid) && self.holders_of(agent, uuid).next().is_none()
        };
        let gpus: Vec<_> =
            agent.record.info.gpus.iter().map(|gpu| (gpu, is_withheld(&gpu.uuid))).collect();
        let on_busy = agent.busy_gpus.keys().flat_map(|uuid| self.holders_of(agent, uuid));
        let closed =
            on_busy.filter_map(|id| self.task(id)?.current_run()?.grant.share_group).collect();
        self.scheduler.set_agent(name, &agent.record.info.resources, &gpus, closed, is_open);
        // Its tasks may be better victims, or may be making room already.
        let is_stopping = |id: &TaskId| self.task(*id).is_some_and(|task| task.kill.is_some());
        let is_away = agent.session.is_none() && !agent.record.unreachable;
        if is_away && (agent.newest_session == 0 || agent.attempts.values().any(is_stopping)) {
            self.awaited_agents.insert(name.to_owned());
        } else {
            self.awaited_agents.remove(name);
        }
        self.step.may_place = true;
    }

    /// After a placed task has been told to stop, has gone out of reach, or is back.
    pub(super) fn update_outlook(&mut self, id: TaskId) {
        if let Some(task) = self.task(id).filter(|task| task.state.is_placed()) {
            self.scheduler.set_outlook(
                id,
                task.kill.is_some(),
                task.state != TaskState::Unreachable,
            );
        }
    }

    /// A busy GPU that a task holds is counted once, with the task. Call this when that may change.
    pub(super) fn recount_busy_gpus(&mut self, id: TaskId) {
        let run = self.task(id).and_then(Task::current_run);
        let agent =
            run.and_then(|run| self.agents.get(&run.agent)).filter(|a| !a.busy_gpus.is_empty());
        if let Some(name) = agent.map(|agent| agent.record.info.name.clone()) {
            self.offer_agent(&name);
        }
    }

    /// Lines up a pending task, unless it has a pause or other jobs to wait for.
    pub(super) fn enqueue(&mut self, id: TaskId) {
        let Some(job) = self.job(id.job).filter(|job| job.awaits.is_empty()) else { return };
        if let Some(due) = self.task(id).and_then(|t| t.not_before).filter(|due| *due > self.now) {
            self.deferred.insert((due, id));
            return;
        }
        let since = job.waiting_since.unwrap_or(self.now);
        if job.waiting_since.is_none() {
            self.edit_job(id.job).map(|job| job.waiting_since.insert(since));
        }
        self.gang_deadlines.extend(self.gang_deadline(id.job).map(|due| (due, id.job)));
        self.scheduler.enqueue(id, MonotonicTime(since.0));
        self.step.may_place = true;
    }

    pub(super) fn dequeue(&mut self, id: TaskId) {
        if let Some(due) = self.task(id).and_then(|task| task.not_before) {
            self.deferred.remove(&(due, id));
        }
        self.scheduler.withdraw(id);
        let has_waited = self.job(id.job).is_some_and(|job| job.waiting_since.is_some());
        if has_waited && self.scheduler.waiting(id.job) == 0 {
            self.gang_deadline(id.job).map(|due| self.gang_deadlines.remove(&(due, id.job)));
            self.edit_job(id.job).map(|job| job.waiting_since.take());
        }
    }

    pub(super) fn schedule(&mut self) {
        self.scheduler.evictions_wait = !self.awaited_agents.is_empty();
        for decision in self.scheduler.schedule(MonotonicTime(self.now.0)) {
            match decision {
                Decision::Place(tasks) => {
                    for (id, Placed { agent, ports, grant, .. }) in &tasks {
                        let attempt = self.new_attempt_id();
                        self.assign(*id, agent, attempt, (ports.clone(), grant.clone()));
                        self.charge(*id);
                    }
                    tasks.into_iter().for_each(|(id, _)| _ = self.send_launch(id));
                }
                Decision::Evict { victims, asker } => self.evict(victims, asker),
            }
        }
    }

    fn evict(&mut self, victims: Vec<TaskId>, asker: JobId) {
        let queue = self.job(asker).map(|job| job.queue.as_str()).unwrap_or_default();
        let message =
            format!("preempted for job {asker}, which is within the guarantee of {queue}");
        let outcome = Outcome::because(Reason::Preempted, message);
        for id in victims {
            if self.job(id.job).is_some_and(|job| job.is_gang()) {
                self.evict_gang(id, &outcome);
            } else {
                self.kill_task(id, None, &outcome);
            }
        }
    }

    pub(super) fn assign(
        &mut self,
        id: TaskId,
        agent: &str,
        attempt: AttemptId,
        (ports, grant): (Vec<u16>, GpuGrant),
    ) {
        self.dequeue(id);
        let placed = self.now;
        if let Some(task) = self.edit_task(id) {
            let agent = agent.to_owned();
            task.runs.push(Run {
                attempt: task.attempt,
                id: attempt,
                agent,
                started: false,
                placed,
                ports,
                grant,
                ended: None,
                usage: Usage::default(),
            });
        }
        self.enter(id, TaskState::Staging, Outcome::saying(format!("on {agent}")), false);
    }

    /// For an attempt that this scheduler did not place.
    pub(super) fn occupy(&mut self, id: TaskId) {
        let Some(run) = self.task(id).and_then(Task::current_run) else { return };
        let placed = Placed {
            agent: run.agent.as_str().into(),
            ports: run.ports.clone(),
            grant: run.grant.clone(),
            since: MonotonicTime(run.placed.0),
        };
        self.scheduler.occupy(id, placed);
        self.update_outlook(id);
        self.charge(id);
    }

    /// Counts the task's current attempt against its agent.
    fn charge(&mut self, id: TaskId) {
        let Some(run) = self.task(id).and_then(Task::current_run).cloned() else { return };
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        live.placed += 1;
        if let Some(agent) = self.agents.get_mut(&run.agent) {
            agent.attempts.insert(run.id, id);
            agent.used.add(&live.job.resources);
        }
    }

    pub(super) fn discharge(&mut self, id: TaskId) {
        self.close_run(id, Usage::default());
        self.scheduler.release(id);
        let Some(run) = self.task(id).and_then(Task::current_run).cloned() else { return };
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        live.placed -= 1;
        if let Some(agent) = self.agents.get_mut(&run.agent) {
            agent.attempts.remove(&run.id);
            agent.used.debit(&live.job.resources);
        }
        self.recount_busy_gpus(id);
    }

    pub(super) fn send_launch(&mut self, id: TaskId) -> Option<()> {
        let live @ LiveJob { job, spec, .. } = self.jobs.get(&id.job)?;
        let run = self.task(id)?.current_run()?.clone();
        let agent = &self.agents.get(&run.agent)?.record.info;
        let mut task_spec = spec.task.clone();
        let wish = task_spec.gpu.in_reported_sizes(&agent.gpus);
        if wish != task_spec.gpu {
            Arc::make_mut(&mut task_spec).gpu = wish;
        }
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
            spec: task_spec,
            grant: run.grant.clone(),
            // Standard input goes only to the first attempt.
            may_be_handed_back: !(spec.task.takes_input && run.attempt == 1)
                && (spec.requeue || !job.is_gang()),
            checks_user: self.settings.has_peers,
            ports: job.ports_of(&run).to_vec(),
            rendezvous: job.placement.gang.and_then(|_| self.rendezvous(live)),
        };
        self.send(&run.agent, MasterMessage::Launch(Box::new(launch)));
        Some(())
    }

    /// All its tasks are given one address, since torchrun passes on that of the first.
    fn rendezvous(&self, gang: &LiveJob) -> Option<Rendezvous> {
        let agent_of = |task: &Task| self.agents.get(&task.runs.last()?.agent);
        let master_address =
            || gang.tasks.iter().find_map(|task| agent_of(task)?.master_address.clone());
        let first = gang.tasks.first()?;
        let host = agent_of(first)?.record.info.address.clone().or_else(master_address);
        Some(Rendezvous { host, port: *first.runs.last()?.ports.last()? })
    }
}
