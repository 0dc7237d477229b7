//! What the master's `--notify` program is told. `docs/hooks.md` describes its JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Job, JobId, JobState, Reason};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Notice {
    JobStarted(JobNotice),
    JobEnded(JobNotice),
    JobIdle(JobNotice),
    GpuQuarantined { agent: String, gpu: String, message: String },
    AgentLost { agent: String, message: String },
    AgentSick { agent: String, message: String },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct JobNotice {
    pub job: JobId,
    pub name: String,
    pub user: String,
    pub queue: String,
    pub state: JobState,
    pub reason: Option<Reason>,
    pub message: String,
    pub tags: BTreeMap<String, String>,
}

impl JobNotice {
    pub fn of(Job { id, user, spec, status, .. }: &Job, message: Option<String>) -> Self {
        Self {
            job: *id,
            name: spec.name.clone(),
            user: user.name.clone(),
            queue: spec.queue.clone(),
            state: status.state,
            reason: status.outcome.reason,
            message: message.unwrap_or_default(),
            tags: spec.tags.clone(),
        }
    }
}

impl Notice {
    pub fn is_of_job(&self) -> bool {
        matches!(self, Self::JobStarted(_) | Self::JobEnded(_) | Self::JobIdle(_))
    }
}
