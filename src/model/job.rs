//! A job: the spec that its user asked for, and the status that the master keeps.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Attempt, JobId, JobSpec, JobState, Outcome, Restart, Task, TaskState, Time, User};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    /// Chosen by the client, so that a repeated submission finds this job.
    pub request_id: Option<Uuid>,
    pub user: User,
    /// With its queue's defaults filled in, and without its [`Secrets`](super::Secrets).
    pub spec: Arc<JobSpec>,
    /// Set for a job that ended before specs were kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial_spec: Option<PartialSpec>,
    pub status: JobStatus,
}

/// How much is known of an old job's spec. The other fields have their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartialSpec {
    /// What `berth show` prints.
    Summary,
    /// The same, but for the grace period and the time limit.
    SummaryWithoutLimits,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobStatus {
    pub state: JobState,
    pub submitted: Time,
    pub started: Option<Time>,
    pub ended: Option<Time>,
    /// The outcome of the first task to fail or be killed.
    pub outcome: Outcome,
    /// The jobs that it comes after, and that have yet to end.
    #[serde(default)]
    pub awaits: BTreeSet<JobId>,
    /// Since when the job has had a task waiting for room.
    pub waiting_since: Option<Time>,
    /// The job is a soft gang that timed out, so its tasks are now scheduled one by one.
    #[serde(default)]
    pub is_disbanded: bool,
    /// Set while a gang is being stopped in order to start again.
    pub restart: Option<Restart>,
    /// The agents on which a launch of its tasks has failed, and none has succeeded since.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub failed_agents: BTreeSet<String>,
    /// One of the jobs of `--after-failure` has ended without completing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_seen_failure: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold: Option<Hold>,
    /// Its `--begin`, until that time has come.
    #[serde(default, skip_serializing_if = "is_default")]
    pub begin: Option<Time>,
    /// Its owner is in the `deny_users` of its queue.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_denied: bool,
    /// Its throttle has yet to let it through.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_throttled: bool,
    /// Of one user's jobs in a queue, a higher number goes first. `update --first` sets it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub precedence: u64,
    /// Its spec has been changed, so some attempts may have been launched with another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub was_updated: bool,
    /// With `--allocate`: task 0 has finished, so the job completes however the others end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_completing: bool,
    /// Set when the job ends, so that a listing need not read its tasks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub task_counts: Option<TaskCounts>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Who has held a job. Its owner cannot lift the hold of root or of an admin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hold {
    Owner,
    Admin,
    Root,
}

/// A job's tasks, by the state of their latest attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskCounts {
    pub waiting: u32,
    pub running: u32,
    pub finished: u32,
    pub failed: u32,
    pub killed: u32,
}

impl TaskCounts {
    pub fn of(tasks: &[Task]) -> Self {
        let mut counts = Self::default();
        for task in tasks {
            *match task.state {
                TaskState::Pending => &mut counts.waiting,
                TaskState::Finished => &mut counts.finished,
                TaskState::Failed | TaskState::Gone => &mut counts.failed,
                TaskState::Killed => &mut counts.killed,
                _ => &mut counts.running,
            } += 1;
        }
        counts
    }
}

impl JobStatus {
    /// Whether its pending tasks may go to the scheduler.
    pub fn is_ready(&self) -> bool {
        self.awaits.is_empty()
            && self.hold.is_none()
            && self.begin.is_none()
            && !self.is_throttled
            && !self.is_denied
    }

    pub fn accepted(now: Time, awaits: BTreeSet<JobId>) -> Self {
        Self {
            state: JobState::Accepted,
            submitted: now,
            started: None,
            ended: None,
            outcome: Outcome::default(),
            awaits,
            waiting_since: None,
            is_disbanded: false,
            restart: None,
            failed_agents: BTreeSet::new(),
            has_seen_failure: false,
            hold: None,
            begin: None,
            is_throttled: false,
            is_denied: false,
            precedence: 0,
            was_updated: false,
            is_completing: false,
            task_counts: None,
        }
    }
}

impl Job {
    pub fn is_gang(&self) -> bool {
        self.spec.placement.gang.is_some() && !self.status.is_disbanded
    }

    /// The ports that the user asked for. A gang's attempt has one more, for the rendezvous.
    pub fn ports_of<'a>(&self, attempt: &'a Attempt) -> &'a [u16] {
        attempt.ports.get(..self.spec.placement.ports.into()).unwrap_or_default()
    }
}
