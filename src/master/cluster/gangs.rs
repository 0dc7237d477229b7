//! A gang's tasks stop together, and start again together once all have ended.

use std::time::Duration;

use super::Cluster;
use crate::model::{
    Job, JobId, JobState, MonotonicTime, Outcome, Reason, Restart, Task, TaskId, TaskState, Time,
    units::format_duration,
};

/// Neither ending, nor being stopped in order to start again.
fn is_intact(job: &Job) -> bool {
    matches!(job.state, JobState::Accepted | JobState::Running) && job.restart.is_none()
}

impl Cluster {
    /// `restart` is what this end would lead to for a task on its own.
    pub(super) fn end_member(
        &mut self,
        id: TaskId,
        state: TaskState,
        outcome: Outcome,
        restart: Option<Restart>,
    ) {
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        live.ended += 1;
        let (is_last, was_intact) = (live.ended == live.tasks.len(), is_intact(&live.job));
        let is_first_failure = was_intact && state != TaskState::Finished;
        // An eviction came too late if all have finished.
        let others_finished =
            || live.tasks.iter().all(|t| t.id == id || t.state == TaskState::Finished);
        if is_last && state == TaskState::Finished && others_finished() {
            live.job.restart = None;
        }
        let restart = if is_first_failure { restart } else { live.job.restart };
        // One that has finished runs again if another fails.
        let may_run_again = restart.is_some() || (was_intact && !is_first_failure && !is_last);
        if state != TaskState::Finished && restart.is_none() && live.job.state != JobState::Failing
        {
            self.task_went_wrong(id, state, &outcome);
        }
        self.enter(id, state, outcome, !may_run_again);
        if is_first_failure {
            self.break_up(id.job, restart);
            self.stop_rest(id, None, "has failed");
        }
        if let Some(restart) = restart.filter(|_| is_last) {
            self.restart_gang(id.job, restart);
        }
    }

    /// Settles what becomes of a gang that must stop.
    fn break_up(&mut self, id: JobId, restart: Option<Restart>) {
        let Some(job) = self.edit_job(id) else { return };
        job.restart = restart;
        if restart.is_none() {
            let outcome = job.outcome.clone();
            let is_evicted = outcome.reason == Some(Reason::Preempted);
            self.move_job(
                id,
                if is_evicted { JobState::Killing } else { JobState::Failing },
                outcome,
            );
        }
    }

    pub(super) fn stop_rest(&mut self, culprit: TaskId, grace: Option<Duration>, what: &str) {
        let outcome = Outcome::because(Reason::GangMemberFailed, format!("task {culprit} {what}"));
        for id in
            self.tasks_where(culprit.job, |task| !task.state.has_ended() && task.kill.is_none())
        {
            self.kill_task(id, grace, &outcome);
        }
    }

    fn restart_gang(&mut self, id: JobId, restart: Restart) {
        self.edit_job(id).map(|job| job.restart.take());
        self.jobs.entry(id).and_modify(|live| live.ended = 0);
        for task in self.tasks_where(id, |_| true) {
            self.begin_next_attempt(task, restart);
        }
    }

    /// One that is not intact is stopping already.
    pub(super) fn evict_gang(&mut self, member: TaskId, why: &Outcome) {
        if self.job(member.job).is_some_and(is_intact) {
            let restart = self.task(member).and_then(|t| self.restart_after(t, Reason::Preempted));
            self.give_up_gang(member.job, restart, why);
            self.tasks_where(member.job, |_| true)
                .into_iter()
                .for_each(|id| self.kill_task(id, None, why));
        }
    }

    fn give_up_gang(&mut self, id: JobId, restart: Option<Restart>, why: &Outcome) {
        if let Some(job) = self.edit_job(id).filter(|_| restart.is_none()) {
            job.outcome = why.clone();
        }
        self.break_up(id, restart);
    }

    /// The rest of each gang cannot go on without the tasks there. They start again only once those
    /// are known to have ended. A gang that is all out of reach may be doing well, and is left.
    pub(super) fn stop_gangs_on(&mut self, agent: &str) {
        let mut members = self.tasks_on(agent);
        members.dedup_by_key(|member| member.job);
        for member in members {
            let Some((live, task)) = self.jobs.get(&member.job).zip(self.task(member)) else {
                continue;
            };
            // After an outage of them all, the first agent to return does not end the gang.
            let has_long_waited = |task: &Task| {
                let agent = task.current_run().and_then(|run| self.agents.get(&run.agent));
                task.state.is_placed()
                    && agent.is_some_and(|a| a.in_reach_for > self.settings.gang_patience)
            };
            if live.job.is_gang() && is_intact(&live.job) && live.tasks.iter().any(has_long_waited)
            {
                let what = format!(
                    "has been unreachable for {}",
                    format_duration(self.settings.gang_patience)
                );
                let like = [Reason::AgentRemoved, Reason::ExecutorLost];
                let restart = like.into_iter().find_map(|reason| self.restart_after(task, reason));
                let why =
                    Outcome::because(Reason::GangMemberFailed, format!("task {member} {what}"));
                self.give_up_gang(member.job, restart, &why);
                self.stop_rest(member, None, &what);
            }
        }
    }

    /// Only its first start has one: a gang that is evicted keeps its place.
    pub(super) fn gang_deadline(&self, id: JobId) -> Option<Time> {
        let live = self.jobs.get(&id).filter(|live| live.job.is_gang())?;
        let timeout = live.job.placement.gang?.timeout.filter(|_| live.tasks[0].runs.is_empty())?;
        Some(live.job.waiting_since?.plus(timeout))
    }

    pub(super) fn time_out_gangs(&mut self) {
        while let Some(&(_, id)) = self.gang_deadlines.first().filter(|(due, _)| *due <= self.now) {
            self.gang_deadlines.pop_first();
            let Some(gang) =
                self.gang_deadline(id).and(self.job(id)).and_then(|j| j.placement.gang)
            else {
                continue;
            };
            if self.scheduler.has_promised_room(id) {
                // Its victims are not to have gone for nothing.
                self.gang_deadlines.insert((self.now.plus(Duration::from_secs(1)), id));
            } else if gang.is_hard {
                let wait =
                    self.scheduler.explain([id].into_iter(), MonotonicTime(self.now.0)).remove(&id);
                let wait = wait.map(|wait| format!(": {wait}")).unwrap_or_default();
                let timeout = format_duration(gang.timeout.unwrap_or_default());
                let message = format!("its tasks could not start together within {timeout}{wait}");
                self.fail_waiting(id, Outcome::because(Reason::GangTimeout, message));
            } else if let Some(job) = self.edit_job(id) {
                job.is_disbanded = true;
                self.scheduler.disband(id);
                self.step.may_place = true;
            }
        }
    }
}
