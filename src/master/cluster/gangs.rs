//! A gang's tasks stop together, and start again together once all have ended.

use std::time::Duration;

use super::Cluster;
use crate::model::{
    Job, JobId, JobState, MonotonicTime, Outcome, Reason, Restart, Task, TaskId, TaskState,
    units::format_duration,
};

/// How often a gang past its timeout is looked at again while tasks are being preempted for it.
const TIMEOUT_RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The gang is neither ending, nor being stopped in order to start again.
fn is_intact(job: &Job) -> bool {
    matches!(job.status.state, JobState::Accepted | JobState::Running)
        && job.status.restart.is_none()
        && !job.status.is_completing
}

impl Cluster {
    /// `own_restart` is what this end would lead to if the task were not in a gang.
    pub(super) fn end_gang_member(
        &mut self,
        id: TaskId,
        state: TaskState,
        outcome: Outcome,
        own_restart: Option<Restart>,
    ) {
        let allocates = self.job(id.job).is_some_and(|job| job.spec.allocates);
        if allocates && id.index == 0 && state == TaskState::Finished {
            self.end_allocation(id.job);
        }
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        live.ended_count += 1;
        let is_last = live.ended_count == live.tasks.len();
        let has_finished = state == TaskState::Finished;
        let was_intact = is_intact(&live.job);
        let is_first_failure = was_intact && !has_finished;
        // If all tasks have finished, a preemption came too late, and nothing is to run again.
        let others_finished =
            || live.tasks.iter().all(|task| task.id == id || task.state == TaskState::Finished);
        if is_last && has_finished && others_finished() {
            live.job.status.restart = None;
        }
        let restart = if is_first_failure { own_restart } else { live.job.status.restart };
        // A task that has finished runs again if another fails later.
        let may_run_again = restart.is_some() || (was_intact && has_finished && !is_last);
        let has_outcome =
            live.job.status.state == JobState::Failing || live.job.status.is_completing;
        if !has_finished && restart.is_none() && !has_outcome {
            self.on_task_failed(id, state, &outcome);
        }
        self.set_task_state(id, state, outcome, !may_run_again);
        if is_first_failure {
            self.restart_or_end_gang(id.job, restart);
            self.stop_other_members(id, None, "has failed");
        }
        if is_last && let Some(restart) = restart {
            self.restart_gang(id.job, restart);
        }
    }

    /// Another task of the gang that had reached its time limit, or the warning of it, when this one
    /// ended. Each counts from its own start, so a later one may fail only because its peer is going.
    pub(super) fn gang_member_out_of_time(&self, id: TaskId) -> Option<TaskId> {
        let job = self.job(id.job).filter(|job| job.is_gang() && is_intact(job))?;
        let warning = job.spec.task.warning.map_or(Duration::ZERO, |warning| warning.before);
        let undisturbed = job.spec.task.time_limit?.saturating_sub(warning);
        let ended = self.task(id)?.ended?;
        let is_out_of_time = |peer: &&Task| {
            let is_due = peer.started.is_some_and(|started| started.plus(undisturbed) <= ended);
            peer.id != id
                && peer.state.is_placed()
                && !job.spec.is_idle(peer.id.index)
                && (is_due || peer.outcome.reason == Some(Reason::TimeLimit))
        };
        self.tasks(id.job).iter().find(is_out_of_time).map(|peer| peer.id)
    }

    /// Marks a gang that must stop: to start again if there is a `restart`, and otherwise as ending.
    fn restart_or_end_gang(&mut self, id: JobId, restart: Option<Restart>) {
        let Some(status) = self.status_mut(id) else { return };
        status.restart = restart;
        if restart.is_none() {
            let outcome = status.outcome.clone();
            let was_preempted = outcome.reason == Some(Reason::Preempted);
            let state = if was_preempted { JobState::Killing } else { JobState::Failing };
            self.set_job_state(id, state, outcome);
        }
    }

    /// The same, for a cause that is not the end of one of its tasks.
    fn interrupt_gang(&mut self, id: JobId, restart: Option<Restart>, why: &Outcome) {
        if restart.is_none()
            && let Some(status) = self.status_mut(id)
        {
            status.outcome = why.clone();
        }
        self.restart_or_end_gang(id, restart);
    }

    /// `what` says what has happened to the task `cause`, as in "has failed".
    pub(super) fn stop_other_members(
        &mut self,
        cause: TaskId,
        grace: Option<Duration>,
        what: &str,
    ) {
        let outcome = Outcome::because(Reason::GangMemberFailed, format!("task {cause} {what}"));
        let runs_on = |task: &Task| !task.state.has_ended() && task.kill.is_none();
        for id in self.tasks_where(cause.job, runs_on) {
            self.kill_task(id, grace, &outcome);
        }
    }

    fn restart_gang(&mut self, id: JobId, restart: Restart) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        live.job.status.restart = None;
        live.ended_count = 0;
        self.batch.changed_jobs.insert(id);
        for task in self.tasks_where(id, |_| true) {
            self.begin_next_attempt(task, restart);
        }
    }

    /// Does nothing to a gang that is stopping already.
    pub(super) fn evict_gang(&mut self, member: TaskId, why: &Outcome) {
        if self.job(member.job).is_some_and(is_intact) {
            let restart = self.task(member).and_then(|t| self.restart_after(t, Reason::Preempted));
            self.interrupt_gang(member.job, restart, why);
            for id in self.tasks_where(member.job, |_| true) {
                self.kill_task(id, None, why);
            }
        }
    }

    /// Stops each gang that has a task on an agent which has long been unreachable. It starts again
    /// only once that task is known to have ended. A gang whose tasks are all unreachable may be
    /// running well, and is left alone.
    pub(super) fn stop_gangs_on(&mut self, agent: &str) {
        let patience = self.settings.gang_patience;
        let mut members = self.tasks_on(agent);
        members.dedup_by_key(|member| member.job);
        for member in members {
            let Some((live, task)) = self.jobs.get(&member.job).zip(self.task(member)) else {
                continue;
            };
            // After an outage of all its agents, the first to return must give the others time too.
            let has_long_waited = |task: &Task| {
                let agent =
                    task.current_attempt().and_then(|attempt| self.agents.get(&attempt.agent));
                task.state.is_placed() && agent.is_some_and(|agent| agent.reachable_for > patience)
            };
            if live.job.is_gang() && is_intact(&live.job) && live.tasks.iter().any(has_long_waited)
            {
                let what = format!("has been unreachable for {}", format_duration(patience));
                // It is requeued as if the host were lost, or else retried as after a failure.
                let restart = self
                    .restart_after(task, Reason::AgentRemoved)
                    .or_else(|| self.restart_after(task, Reason::ExecutorLost));
                let message = format!("task {member} {what}");
                let why = Outcome::because(Reason::GangMemberFailed, message);
                self.interrupt_gang(member.job, restart, &why);
                self.stop_other_members(member, None, &what);
            }
        }
    }

    /// Only a gang's first start has a deadline. One that was preempted waits as long as it takes.
    pub(super) fn gang_deadline(&self, id: JobId) -> Option<MonotonicTime> {
        let live = self.jobs.get(&id).filter(|live| live.job.is_gang())?;
        let has_never_started = live.job.status.started.is_none();
        let timeout = live.job.spec.placement.gang?.timeout.filter(|_| has_never_started)?;
        Some(live.waiting_since?.plus(timeout))
    }

    pub(super) fn time_out_gangs(&mut self) {
        let now = self.now.monotonic;
        while let Some(&(_, id)) = self.gang_deadlines.first().filter(|(due, _)| *due <= now) {
            self.gang_deadlines.pop_first();
            if self.gang_deadline(id).is_some() {
                self.on_gang_timeout(id);
            }
        }
    }

    fn on_gang_timeout(&mut self, id: JobId) {
        let now = self.now.monotonic;
        let Some(gang) = self.job(id).and_then(|job| job.spec.placement.gang) else { return };
        if self.scheduler.has_promised_room(id) {
            // Tasks are being preempted for it, which would otherwise be for nothing.
            self.gang_deadlines.insert((now.plus(TIMEOUT_RECHECK_INTERVAL), id));
        } else if gang.is_hard {
            let wait = self.scheduler.explain([id].into_iter(), now).remove(&id);
            let wait = wait.map(|wait| format!(": {wait}")).unwrap_or_default();
            let timeout = format_duration(gang.timeout.unwrap_or_default());
            let message = format!("its tasks could not start together within {timeout}{wait}");
            self.fail_waiting_job(id, Outcome::because(Reason::GangTimeout, message));
        } else if let Some(status) = self.status_mut(id) {
            status.is_disbanded = true;
            self.scheduler.disband(id);
            self.batch.needs_scheduling = true;
        }
    }
}
