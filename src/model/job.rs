//! What the master knows of jobs and tasks, and the events that make up their history.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    AttemptId, GpuGrant, JobId, JobState, Kill, OsText, Placement, Quantities, Reason, TaskId,
    TaskState, Time, Usage, User,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    /// Chosen by the client, so that a repeated submission finds this job.
    pub request_id: Option<Uuid>,
    pub name: String,
    pub user: User,
    pub queue: String,
    pub command: Vec<OsText>,
    pub workdir: OsText,
    pub image: Option<String>,
    pub resources: Quantities,
    pub task_count: u32,
    pub state: JobState,
    pub submitted: Time,
    pub started: Option<Time>,
    pub ended: Option<Time>,
    /// That of the first task to fail or be killed.
    pub outcome: Outcome,
    #[serde(default)]
    pub placement: Placement,
    pub time_limit: Option<Duration>,
    pub grace: Option<Duration>,
    /// Those of `placement.after` that have yet to complete.
    #[serde(default)]
    pub awaits: BTreeSet<JobId>,
    /// Since when it has had a task waiting for room.
    pub waiting_since: Option<Time>,
    /// A soft gang that timed out, and whose tasks now fare alone.
    #[serde(default)]
    pub is_disbanded: bool,
    /// A gang that is being stopped starts again so, once all its tasks have ended.
    pub restart: Option<Restart>,
}

impl Job {
    pub fn is_gang(&self) -> bool {
        self.placement.gang.is_some() && !self.is_disbanded
    }

    /// Those that it asked for.
    pub fn ports_of<'a>(&self, run: &'a Run) -> &'a [u16] {
        run.ports.get(..self.placement.ports.into()).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    Retry,
    /// The task was not at fault, and keeps its retries.
    Requeue,
    /// A requeue that comes only once: the task may be what breaks GPUs.
    AfterFault,
}

/// What comes with a state: why it was entered, and how the command ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
}

impl Outcome {
    pub fn because(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason: Some(reason), ..Self::saying(message) }
    }

    pub fn saying(message: impl Into<String>) -> Self {
        Self { message: Some(message.into()), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    /// Counted from 1.
    pub attempt: u32,
    pub state: TaskState,
    /// The state that it returns to when its agent is heard from again.
    pub last_reachable: TaskState,
    pub outcome: Outcome,
    pub gpus: Vec<String>,
    /// By the agent's clock, which also knows of what happened while the master was away.
    pub started: Option<Time>,
    pub ended: Option<Time>,
    /// Every attempt that was placed, oldest first.
    pub runs: Vec<Run>,
    pub retries_used: u32,
    #[serde(default)]
    pub has_had_fault: bool,
    /// Until when a retry is put off.
    pub not_before: Option<Time>,
    /// Kept so that it can be sent again, and so that no new attempt follows.
    pub kill: Option<Kill>,
    /// Why, for people: its agent is told only the reason.
    pub kill_message: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub attempt: u32,
    pub id: AttemptId,
    pub agent: String,
    /// It reached TASK_STARTING, so its agent has output for it.
    pub started: bool,
    #[serde(default)]
    pub placed: Time,
    /// A gang's task has one more than it asked for: the last, at which the gang can meet.
    #[serde(default)]
    pub ports: Vec<u16>,
    #[serde(default)]
    pub grant: GpuGrant,
    pub ended: Option<Time>,
    #[serde(default)]
    pub usage: Usage,
}

impl Task {
    pub fn new(id: TaskId) -> Self {
        Self {
            id,
            attempt: 1,
            state: TaskState::Pending,
            last_reachable: TaskState::Pending,
            outcome: Outcome::default(),
            gpus: Vec::new(),
            started: None,
            ended: None,
            runs: Vec::new(),
            retries_used: 0,
            has_had_fault: false,
            not_before: None,
            kill: None,
            kill_message: None,
        }
    }

    pub fn run_of(&self, attempt: u32) -> Option<&Run> {
        self.runs.iter().rev().find(|run| run.attempt == attempt)
    }

    pub fn current_run(&self) -> Option<&Run> {
        self.run_of(self.attempt)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub seq: u64,
    pub time: Time,
    pub job: JobId,
    /// The uid of the job's owner, who may see more of it than others.
    pub owner: u32,
    pub subject: Subject,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Job(JobState),
    Task { index: u32, attempt: u32, state: TaskState, task_ended: bool },
}
