//! Ending tasks before their time: on request, for a gang's sake, or to make room.

use std::time::Duration;

use super::Cluster;
use crate::model::{
    JobId, JobState, Kill, MasterMessage, Outcome, Reason, Target, TaskId, TaskState,
};

impl Cluster {
    pub fn grace_of(&self, id: JobId) -> Option<Duration> {
        self.jobs.get(&id).map(|live| live.spec.task.grace)
    }

    pub fn kill(&mut self, target: Target, grace: Option<Duration>) {
        let Some(job) = self.job(target.job) else { return };
        // A gang is nothing without any one of its tasks, even one that waits to start again.
        let is_whole_job = target.index.is_none() || job.task_count == 1 || job.is_gang();
        let is_live = matches!(job.state, JobState::Accepted | JobState::Running);
        let victims = self.tasks_where(target.job, |task| {
            target.includes(task.id.index) && (!task.state.has_ended() || job.restart.is_some())
        });
        if victims.is_empty() {
            return;
        } else if is_whole_job && is_live {
            self.move_job(target.job, JobState::Killing, killed_on_request());
        }
        let is_gang = self.edit_job(target.job).is_some_and(|job| {
            job.restart = None;
            job.is_gang()
        });
        victims.iter().for_each(|&id| self.kill_task(id, grace, &killed_on_request()));
        if let Some(&member) = victims.first().filter(|_| is_gang) {
            self.stop_rest(member, grace, "was killed");
        }
    }

    /// A second kill can shorten the grace period. Only a user's changes the reason.
    pub(super) fn kill_task(&mut self, id: TaskId, grace: Option<Duration>, why: &Outcome) {
        let Some(own) = self.grace_of(id.job) else { return };
        let most = self.scheduler.rules_of(id.job).map_or(Duration::MAX, |rules| rules.max_grace);
        let grace = grace.unwrap_or(own).min(most);
        if self.task(id).is_none_or(|task| task.state.has_ended()) {
            return;
        }
        let Some((task, reason)) = self.edit_task(id).zip(why.reason) else { return };
        let grace = Some(task.kill.and_then(|kill| kill.grace).map_or(grace, |old| old.min(grace)));
        let earlier = task.kill.filter(|_| reason != Reason::KilledByUser);
        if earlier.is_none() {
            task.kill_message = why.message.clone().filter(|_| reason != Reason::KilledByUser);
        }
        let kill =
            *task.kill.insert(Kill { reason: earlier.map_or(reason, |old| old.reason), grace });
        match task.current_run().cloned() {
            Some(run) => {
                self.update_outlook(id);
                self.send(&run.agent, MasterMessage::Kill(run.id, kill));
            }
            None => self.end_attempt(id, TaskState::Killed, why.clone()),
        }
    }

    /// Fails a job none of whose tasks is placed.
    pub(super) fn fail_waiting(&mut self, id: JobId, outcome: Outcome) {
        let Some(job) = self.edit_job(id).filter(|job| job.state == JobState::Accepted) else {
            return;
        };
        job.outcome = outcome.clone();
        self.move_job(id, JobState::Failing, outcome.clone());
        for task in self.tasks_where(id, |task| task.state == TaskState::Pending) {
            self.end_attempt(task, TaskState::Failed, outcome.clone());
        }
    }
}

pub(super) fn killed_on_request() -> Outcome {
    Outcome::because(Reason::KilledByUser, "killed on request")
}
