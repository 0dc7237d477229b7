//! One entry in the cluster's history: a job or a task entered a state, or a user changed a job.

use serde::{Deserialize, Serialize};

use super::{JobId, JobState, Outcome, TaskState, Time};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Counts the cluster's events from 1.
    pub seq: u64,
    pub time: Time,
    pub job: JobId,
    /// The uid of the job's owner, who may see more of the event than others.
    pub owner: u32,
    pub subject: Subject,
    pub outcome: Outcome,
    /// The user whose call has caused it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Job(JobState),
    Task { index: u32, attempt: u32, state: TaskState, task_ended: bool },
    Action(JobAction),
}

/// What has happened to a job, and has left its state as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum JobAction {
    Updated,
    Held,
    Released,
    Requeued,
    /// The warning that its GPUs have been idle for too long.
    Idle,
}
