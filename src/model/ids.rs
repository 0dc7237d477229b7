//! The ids of jobs, tasks and attempts.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Never reused.
pub type JobId = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskId {
    pub job: JobId,
    pub index: u32,
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.index)
    }
}

/// One try at running a task, on one agent. It starts one process at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AttemptId(pub Uuid);

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for AttemptId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, uuid::Error> {
        text.parse().map(Self)
    }
}

/// A whole job (`42`), or one of its tasks (`42.0`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub job: JobId,
    pub index: Option<u32>,
}

impl Target {
    pub fn includes(self, index: u32) -> bool {
        self.index.is_none_or(|own| own == index)
    }

    /// For a command that takes one task, where a job stands for its first.
    pub fn first_task(self) -> TaskId {
        TaskId { job: self.job, index: self.index.unwrap_or(0) }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("expected a job such as 42, or a task such as 42.0")]
pub struct TargetError;

impl FromStr for Target {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let (job, index) = match text.split_once('.') {
            Some((job, index)) => (job, Some(index.parse().map_err(|_| TargetError)?)),
            None => (text, None),
        };
        Ok(Self { job: job.parse().map_err(|_| TargetError)?, index })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => write!(f, "task {}.{index}", self.job),
            None => write!(f, "job {}", self.job),
        }
    }
}
