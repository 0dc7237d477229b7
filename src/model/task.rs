//! What the master knows of one task of a job, and of each attempt to run it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    AttemptId, GpuGrant, JobId, Kill, Outcome, Quantities, TaskId, TaskState, Time, Usage,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    /// The number of the current attempt, counted from 1.
    pub attempt: u32,
    pub state: TaskState,
    /// The state that an unreachable task returns to when its agent is heard from again.
    pub last_reachable: TaskState,
    pub outcome: Outcome,
    pub gpus: Vec<String>,
    /// By the agent's clock, since the agent also knows what happened while the master was away.
    pub started: Option<Time>,
    pub ended: Option<Time>,
    /// Every attempt that was placed, oldest first.
    #[serde(rename = "runs")]
    pub attempts: Vec<Attempt>,
    pub retries_used: u32,
    #[serde(default)]
    pub resumes_used: u32,
    /// The task has used up its one requeue after a GPU fault.
    #[serde(default)]
    pub has_had_fault: bool,
    /// Some attempt has reached TASK_RUNNING.
    #[serde(default)]
    pub has_run: bool,
    /// How many attempts in a row their hosts have failed to start.
    #[serde(default)]
    pub host_faults: u32,
    /// How many attempts in a row have failed to launch, and were tried on another host.
    #[serde(default)]
    pub launch_failures: u32,
    /// The agent on which the last attempt failed. The next one prefers another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_on: Option<String>,
    /// When the pause before a retry ends.
    pub not_before: Option<Time>,
    /// A kill that was asked for. It is kept so that it can be sent again, and so that no new
    /// attempt follows.
    pub kill: Option<Kill>,
    /// The kill's explanation for people. The agent is told only its reason.
    pub kill_message: Option<String>,
    /// Stored now and then, so that a restart of the master loses little of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle: Option<IdleTime>,
}

/// For how long all the GPUs of a task's attempt have been seen unused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdleTime {
    pub total: Duration,
    /// What `total` was when its owner was warned.
    pub warned_at: Option<Duration>,
}

/// One placement of a task on an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    #[serde(rename = "attempt")]
    pub number: u32,
    pub id: AttemptId,
    pub agent: String,
    /// The attempt reached TASK_STARTING, so its agent has output for it.
    pub started: bool,
    #[serde(default)]
    pub placed: Time,
    /// A gang's task has one port more than it asked for. The last is for the rendezvous.
    #[serde(default)]
    pub ports: Vec<u16>,
    #[serde(default)]
    pub grant: GpuGrant,
    pub ended: Option<Time>,
    #[serde(default)]
    pub usage: Usage,
    /// Tells its agent from a later one of the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent_id: Option<String>,
    /// Its executor is new enough for `update --time`.
    #[serde(default)]
    pub can_change_time_limit: bool,
    /// The waiting jobs that it was backfilled ahead of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub passed: Vec<JobId>,
    /// How long it had been ready to start when it was placed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waited_ms: Option<u64>,
    /// Set once its job's queue or resources have been changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ran_with: Option<Box<RanWith>>,
}

/// What an attempt's use is charged by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RanWith {
    pub queue: String,
    pub resources: Quantities,
}

/// Why a task gets another attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    Retry,
    /// The task was not at fault, and keeps its retries.
    Requeue,
    /// A requeue after a GPU fault. It comes only once, since the task may be what breaks GPUs.
    AfterFault,
    /// A requeue of a task that its host could not start.
    AfterHostFault,
    /// A requeue after a failed launch that may be the host's fault or the task's.
    OnAnotherHost,
    /// A requeue at the time limit, which uses up one of `--resume`.
    Resume,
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
            attempts: Vec::new(),
            retries_used: 0,
            resumes_used: 0,
            has_had_fault: false,
            has_run: false,
            host_faults: 0,
            launch_failures: 0,
            failed_on: None,
            not_before: None,
            kill: None,
            kill_message: None,
            idle: None,
        }
    }

    pub fn attempt_numbered(&self, number: u32) -> Option<&Attempt> {
        self.attempts.iter().rev().find(|attempt| attempt.number == number)
    }

    /// `None` until the current attempt is placed.
    pub fn current_attempt(&self) -> Option<&Attempt> {
        self.attempt_numbered(self.attempt)
    }
}
