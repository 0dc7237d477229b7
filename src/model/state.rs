//! The life cycles of jobs and tasks.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames, Serialize, Deserialize,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE", ascii_case_insensitive)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum JobState {
    Accepted,
    Running,
    Completed,
    Failing,
    Failed,
    Killing,
    Killed,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Killed)
    }

    pub fn may_become(self, next: Self) -> bool {
        use JobState::*;
        matches!(
            (self, next),
            (Accepted, Running | Failing | Killing)
                | (Running, Accepted | Completed | Failing | Killing)
                | (Failing, Failed)
                | (Killing, Killed)
        )
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames, Serialize, Deserialize,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE", prefix = "TASK_", ascii_case_insensitive)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum TaskState {
    Pending,
    Staging,
    Starting,
    Running,
    Killing,
    Finished,
    Failed,
    Killed,
    Unreachable,
    Gone,
}

impl TaskState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Finished | Self::Failed | Self::Killed | Self::Gone)
    }

    /// Whether a task in this state holds resources on an agent.
    pub fn is_placed(self) -> bool {
        self != Self::Pending && !self.has_ended()
    }

    /// An attempt only moves forward, so an update that does not is a repeat.
    pub fn is_after(self, other: Self) -> bool {
        let progress = |state: Self| match state {
            Self::Pending => 0,
            Self::Staging | Self::Unreachable => 1,
            Self::Starting => 2,
            Self::Running => 3,
            Self::Killing => 4,
            Self::Finished | Self::Failed | Self::Killed | Self::Gone => 5,
        };
        progress(self) > progress(other)
    }

    /// Whether one attempt may go from this state to the next.
    pub fn may_become(self, next: Self) -> bool {
        use TaskState::*;
        match (self, next) {
            (Pending, Staging) | (Staging, Starting) | (Starting, Running) => true,
            (Running, Finished) | (Staging | Starting | Running, Killing) => true,
            (Unreachable, Staging | Starting | Running | Killing) => true,
            (_, Failed | Killed) => !self.has_ended(),
            (_, Unreachable | Gone) => self.is_placed() && self != next,
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantNames, Serialize, Deserialize)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    ExitCode,
    Signal,
    LaunchFailed,
    MemoryLimit,
    ExecutorLost,
    TimeLimit,
    KilledByUser,
    AgentRebooted,
    AgentRemoved,
    Preempted,
    GangTimeout,
    GangMemberFailed,
    DependencyFailed,
    GpuFault,
    GpuBusy,
    HostFault,
    DiskLimit,
    Requeued,
    AllocationEnded,
    GpuIdle,
}

impl Reason {
    pub fn allows_retry(self) -> bool {
        use Reason::*;
        matches!(self, ExitCode | Signal | LaunchFailed | MemoryLimit | ExecutorLost | HostFault)
    }

    /// The task was not at fault, so it starts again without using up a retry.
    pub fn calls_for_requeue(self) -> bool {
        matches!(self, Self::AgentRebooted | Self::AgentRemoved) || self.is_eviction()
    }

    /// The master stops the task only to start it again later.
    pub fn is_eviction(self) -> bool {
        matches!(self, Self::Preempted | Self::Requeued)
    }
}
