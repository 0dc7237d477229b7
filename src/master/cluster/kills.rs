//! Ends tasks early: on request, because their gang must stop, or to make room.

use std::time::Duration;

use super::Cluster;
use crate::model::{
    JobId, JobState, Kill, MasterMessage, Outcome, Reason, Target, TaskId, TaskState,
};

impl Cluster {
    pub fn grace_of(&self, id: JobId) -> Option<Duration> {
        self.job(id).map(|job| job.spec.task.grace)
    }

    /// A user's kill of a job, or of one task.
    pub fn kill(&mut self, target: Target, grace: Option<Duration>) {
        let Some(job) = self.job(target.job) else { return };
        let is_gang = job.is_gang();
        // A gang cannot go on without any one of its tasks, even one that waits to start again.
        let is_whole_job = target.index.is_none() || job.spec.task_count == 1 || is_gang;
        let is_live = matches!(job.status.state, JobState::Accepted | JobState::Running);
        let is_restarting = job.status.restart.is_some();
        let victims = self.tasks_where(target.job, |task| {
            target.includes(task.id.index) && (!task.state.has_ended() || is_restarting)
        });
        let Some(&first_victim) = victims.first() else { return };
        if is_whole_job && is_live {
            self.set_job_state(target.job, JobState::Killing, killed_on_request());
        }
        if let Some(status) = self.status_mut(target.job) {
            status.restart = None;
        }
        for id in victims {
            self.kill_task(id, grace, &killed_on_request());
        }
        if is_gang {
            self.stop_other_members(first_victim, grace, "was killed");
        }
    }

    /// A second kill can shorten the grace period. Only a user's kill replaces the earlier reason.
    pub(super) fn kill_task(&mut self, id: TaskId, grace: Option<Duration>, why: &Outcome) {
        let Some(own_grace) = self.grace_of(id.job) else { return };
        let Some(reason) = why.reason else { return };
        if self.task(id).is_none_or(|task| task.state.has_ended()) {
            return;
        }
        let max_grace = self.scheduler.rules_of(id.job).map_or(Duration::MAX, |r| r.max_grace);
        let Some(task) = self.task_mut(id) else { return };
        let earlier_grace = task.kill.and_then(|kill| kill.grace).unwrap_or(Duration::MAX);
        let grace = Some(grace.unwrap_or(own_grace).min(max_grace).min(earlier_grace));
        let kill = match task.kill {
            Some(earlier) if reason != Reason::KilledByUser => Kill { grace, ..earlier },
            _ => {
                task.kill_message = why.message.clone().filter(|_| reason != Reason::KilledByUser);
                Kill { reason, grace }
            }
        };
        task.kill = Some(kill);
        match task.current_attempt().cloned() {
            Some(attempt) => {
                self.update_stopping_and_reachable(id);
                self.send(&attempt.agent, MasterMessage::Kill(attempt.id, kill));
            }
            None => self.end_attempt(id, TaskState::Killed, why.clone()),
        }
    }

    /// Stops tasks so that they start again later, each with the whole of its gang.
    pub(super) fn evict(&mut self, victims: Vec<TaskId>, why: &Outcome) {
        for id in victims {
            if self.job(id.job).is_some_and(|job| job.is_gang()) {
                self.evict_gang(id, why);
            } else {
                self.kill_task(id, None, why);
            }
        }
    }

    /// Fails a job none of whose tasks is placed.
    pub(super) fn fail_waiting_job(&mut self, id: JobId, outcome: Outcome) {
        let Some(status) = self.status_mut(id) else { return };
        if status.state != JobState::Accepted {
            return;
        }
        status.outcome = outcome.clone();
        self.set_job_state(id, JobState::Failing, outcome.clone());
        for task in self.tasks_where(id, |task| task.state == TaskState::Pending) {
            self.end_attempt(task, TaskState::Failed, outcome.clone());
        }
    }
}

pub(super) fn killed_on_request() -> Outcome {
    Outcome::because(Reason::KilledByUser, "killed on request")
}
