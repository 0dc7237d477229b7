//! Keeps the scheduler informed, and carries out what it decides.

use std::{sync::Arc, time::Duration};

use super::{Cluster, WAIT_BUCKETS};
use crate::{
    model::{
        Attempt, AttemptId, GpuGrant, JobId, JobSpec, JobStatus, Outcome, Placement, Reason, Task,
        TaskId, TaskState, Usage, User,
    },
    scheduler::{AgentOffer, Decision, JobRequest, Placed, Shape},
};

impl Cluster {
    pub(super) fn scheduler_request(
        &self,
        user: &User,
        spec: &JobSpec,
        status: &JobStatus,
    ) -> JobRequest {
        let Placement { priority, gang, on, max_running, ports, exclude, .. } = &spec.placement;
        let shape = Shape {
            gpu: spec.task.gpu.clone(),
            // A gang's tasks take one more port, for the rendezvous.
            ports: ports + u16::from(gang.is_some()),
            on: on.clone(),
            excluded: exclude.clone(),
            span: spec.task.time_limit.map(|limit| limit + spec.task.grace),
            together: if gang.is_some() && !status.is_disbanded { spec.task_count } else { 1 },
            one_per_host: gang.is_some_and(|gang| gang.one_per_host),
            needs: spec.needs(),
            is_exclusive: spec.placement.is_exclusive,
            reservation: spec.placement.reservation.clone(),
            ..Shape::of(spec.task.resources.clone())
        };
        JobRequest {
            queue: spec.queue.clone(),
            uid: user.uid,
            priority: *priority,
            precedence: status.precedence,
            may_use_reservation: self.check_reservation(user, spec).is_ok(),
            max_running: max_running.map_or(u32::MAX, Into::into),
            shape: Arc::new(shape),
        }
    }

    /// Call this after any change to what the agent offers, or to whether it takes tasks.
    pub(super) fn update_offer(&mut self, name: &str) {
        let Some(agent) = self.agents.get(name) else { return };
        let info = &agent.record.info;
        let takes_tasks =
            agent.session.is_some() && !agent.record.draining && agent.host_problem.is_none();
        let is_withheld = |uuid| {
            agent.busy_gpus.contains_key(uuid) && self.holders_of(agent, uuid).next().is_none()
        };
        let gpus: Vec<_> = info.gpus.iter().map(|gpu| (gpu, is_withheld(&gpu.uuid))).collect();
        // No further task may join those that share a GPU which has become busy.
        let on_busy_gpus = agent.busy_gpus.keys().flat_map(|uuid| self.holders_of(agent, uuid));
        let closed_groups = on_busy_gpus
            .filter_map(|id| self.task(id)?.current_attempt()?.grant.share_group)
            .collect();
        let offer = AgentOffer {
            capabilities: info.capabilities.clone(),
            gpus: &gpus,
            closed_groups,
            is_open: takes_tasks,
            ..AgentOffer::of(&info.resources)
        };
        self.scheduler.set_agent(name, offer);

        // Preemption waits for an agent that is briefly away: its tasks may be better victims, or
        // may be making room already.
        let is_stopping = |id: &TaskId| self.task(*id).is_some_and(|task| task.kill.is_some());
        let is_away = agent.session.is_none() && !agent.record.unreachable;
        let has_yet_to_register = agent.newest_session == 0;
        if is_away && (has_yet_to_register || agent.attempts.values().any(is_stopping)) {
            self.awaited_agents.insert(name.to_owned());
        } else {
            self.awaited_agents.remove(name);
        }
        self.batch.have_agents_changed = true;
        self.batch.needs_scheduling = true;
    }

    /// Call this after a placed task has been told to stop, has become unreachable, or is back.
    pub(super) fn update_stopping_and_reachable(&mut self, id: TaskId) {
        if let Some(task) = self.task(id).filter(|task| task.state.is_placed()) {
            let is_reachable = task.state != TaskState::Unreachable;
            self.scheduler.set_stopping_and_reachable(id, task.kill.is_some(), is_reachable);
        }
    }

    /// A busy GPU that a task holds is counted once, with the task. Call this when that may change.
    pub(super) fn recount_busy_gpus(&mut self, id: TaskId) {
        let Some(attempt) = self.task(id).and_then(Task::current_attempt) else { return };
        if self.agents.get(&attempt.agent).is_some_and(|agent| !agent.busy_gpus.is_empty()) {
            self.update_offer(&attempt.agent.clone());
        }
    }

    /// Gives a pending task to the scheduler, unless its job is not ready or it waits for a retry.
    pub(super) fn enqueue(&mut self, id: TaskId) {
        let now = self.now.monotonic;
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        if !live.job.status.is_ready() {
            return;
        }
        if let Some(&due) = live.retry_times.get(&id.index).filter(|due| **due > now) {
            self.retry_timers.insert((due, id));
            return;
        }
        if live.waiting_since.is_none() {
            live.job.status.waiting_since = Some(self.record_time);
            self.batch.changed_jobs.insert(id.job);
        }
        let since = *live.waiting_since.get_or_insert(now);
        if let Some(deadline) = self.gang_deadline(id.job) {
            self.gang_deadlines.insert((deadline, id.job));
        }
        if let Some(agent) = self.task(id).and_then(|task| task.failed_on.clone()) {
            self.scheduler.set_failed_on(id, &agent);
        }
        self.scheduler.enqueue(id, since);
        self.batch.needs_scheduling = true;
    }

    pub(super) fn enqueue_pending(&mut self, id: JobId) {
        if self.job(id).is_some_and(|job| job.status.is_ready()) {
            for task in self.tasks_where(id, |task| task.state == TaskState::Pending) {
                self.enqueue(task);
            }
        }
    }

    /// For a job that is no longer ready.
    pub(super) fn withdraw_pending(&mut self, id: JobId) {
        for task in self.tasks_where(id, |task| task.state == TaskState::Pending) {
            self.withdraw(task);
        }
        self.scheduler.end_protection(id);
        self.batch.needs_scheduling = true;
    }

    /// For a task that stops waiting, because it is placed or killed.
    pub(super) fn dequeue(&mut self, id: TaskId) {
        if let Some(due) =
            self.jobs.get_mut(&id.job).and_then(|live| live.retry_times.remove(&id.index))
        {
            self.retry_timers.remove(&(due, id));
        }
        self.withdraw(id);
    }

    /// Takes a task back from the scheduler.
    fn withdraw(&mut self, id: TaskId) {
        let gang_deadline = self.gang_deadline(id.job);
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        self.scheduler.withdraw(id);
        if live.waiting_since.is_some() && self.scheduler.waiting(id.job) == 0 {
            live.waiting_since = None;
            live.job.status.waiting_since = None;
            self.batch.changed_jobs.insert(id.job);
            if let Some(deadline) = gang_deadline {
                self.gang_deadlines.remove(&(deadline, id.job));
            }
        }
    }

    pub(super) fn schedule(&mut self) {
        self.refresh_past_use_if_due();
        self.scheduler.evictions_wait = !self.awaited_agents.is_empty();
        for decision in self.scheduler.schedule(self.now.monotonic) {
            match decision {
                Decision::Place(tasks) => {
                    for (id, Placed { agent, ports, grant, passed, .. }) in &tasks {
                        let attempt = self.new_attempt_id();
                        let attempt = Attempt {
                            ports: ports.clone(),
                            grant: grant.clone(),
                            passed: passed.clone(),
                            waited_ms: Some(self.count_wait(id.job)),
                            ..self.new_attempt(attempt, agent)
                        };
                        self.assign(*id, attempt);
                        self.count_against_agent(*id);
                    }
                    // A gang's rendezvous is known only once all its tasks are assigned.
                    for (id, _) in tasks {
                        self.send_launch(id);
                    }
                }
                Decision::Evict { victims, preemptor } => self.preempt(victims, preemptor),
            }
        }
        self.send_fetch_orders();
    }

    fn new_attempt_id(&mut self) -> AttemptId {
        // Adding an odd number visits every value once. A large one changes every digit.
        const STEP: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
        self.attempt_id_state = self.attempt_id_state.wrapping_add(STEP);
        let bytes = self.attempt_id_state.to_be_bytes();
        AttemptId(uuid::Builder::from_random_bytes(bytes).into_uuid())
    }

    /// For a task of the job that is being placed. Returns its wait in milliseconds.
    fn count_wait(&mut self, job: JobId) -> u64 {
        let since = self.jobs.get(&job).and_then(|live| live.waiting_since);
        let wait = since.map_or(Duration::ZERO, |since| self.now.monotonic.since(since));
        let counters = &mut self.counters;
        for (count, bound) in counters.waits.iter_mut().zip(WAIT_BUCKETS) {
            *count += u64::from(wait.as_secs_f64() <= bound);
        }
        counters.wait_count += 1;
        counters.wait_seconds += wait.as_secs_f64();
        wait.as_millis() as u64
    }

    fn preempt(&mut self, victims: Vec<TaskId>, preemptor: JobId) {
        let queue = self.job(preemptor).map(|job| job.spec.queue.clone()).unwrap_or_default();
        for victim in victims {
            if self.scheduler.is_idle(victim) {
                let message = format!("its GPUs were idle, and job {preemptor} wanted them");
                self.kill_task(victim, None, &Outcome::because(Reason::GpuIdle, message));
                continue;
            }
            let message = match self.job(victim.job).is_some_and(|job| job.spec.queue == queue) {
                true => format!("preempted for job {preemptor}, which has a higher priority"),
                false => format!(
                    "preempted for job {preemptor}, which is within the guarantee of {queue}"
                ),
            };
            self.evict(vec![victim], &Outcome::because(Reason::Preempted, message));
        }
    }

    /// `assign` gives it its number.
    pub(super) fn new_attempt(&self, id: AttemptId, agent: &str) -> Attempt {
        let info = self.agent(agent).map(|agent| &agent.record.info);
        Attempt {
            number: 0,
            id,
            agent: agent.to_owned(),
            started: false,
            placed: self.record_time,
            ports: Vec::new(),
            grant: GpuGrant::default(),
            ended: None,
            usage: Usage::default(),
            agent_id: info.map(|info| info.id.clone()),
            can_change_time_limit: info
                .is_some_and(|info| info.capabilities.can_change_time_limits()),
            passed: Vec::new(),
            waited_ms: None,
            ran_with: None,
        }
    }

    /// Makes that the task's current attempt.
    pub(super) fn assign(&mut self, id: TaskId, attempt: Attempt) {
        self.dequeue(id);
        let outcome = Outcome::with_message(format!("on {}", attempt.agent));
        if let Some(task) = self.task_mut(id) {
            task.failed_on = None;
            task.attempts.push(Attempt { number: task.attempt, ..attempt });
        }
        self.set_task_state(id, TaskState::Staging, outcome, false);
    }

    /// Tells the scheduler of an attempt that it did not place: one that was restored or adopted.
    pub(super) fn occupy(&mut self, id: TaskId) {
        let Some(attempt) = self.task(id).and_then(Task::current_attempt) else { return };
        let placed = Placed {
            agent: attempt.agent.as_str().into(),
            ports: attempt.ports.clone(),
            grant: attempt.grant.clone(),
            since: self.now.to_monotonic(attempt.placed).min(self.now.monotonic),
            passed: attempt.passed.clone(),
        };
        self.scheduler.occupy(id, placed);
        self.update_stopping_and_reachable(id);
        self.count_against_agent(id);
    }

    fn count_against_agent(&mut self, id: TaskId) {
        let Some(attempt) = self.task(id).and_then(Task::current_attempt).cloned() else { return };
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        live.placed_count += 1;
        if let Some(agent) = self.agents.get_mut(&attempt.agent) {
            agent.attempts.insert(attempt.id, id);
            agent.used.add(&live.job.spec.task.resources);
        }
    }

    /// Frees the room of an attempt that has ended, and adds its GPU time to the ledger.
    pub(super) fn release(&mut self, id: TaskId) {
        self.record_final_usage(id, Usage::default());
        self.charge_ledger(id);
        self.scheduler.release(id);
        self.idle_clocks.remove(&id);
        let Some(attempt) = self.task(id).and_then(Task::current_attempt).cloned() else { return };
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        live.placed_count -= 1;
        if let Some(agent) = self.agents.get_mut(&attempt.agent) {
            agent.attempts.remove(&attempt.id);
            agent.used.debit(&live.job.spec.task.resources);
        }
        self.recount_busy_gpus(id);
    }
}
