//! A job: the spec that its user asked for, and the status that the master keeps.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Attempt, JobId, JobSpec, JobState, Outcome, Restart, Time, User};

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
    /// The jobs of `--after` that have yet to complete.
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
}

impl JobStatus {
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
