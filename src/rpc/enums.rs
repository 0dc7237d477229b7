//! The model's enums and their numbers on the wire.

use super::pb;
use crate::model::{JobAction, JobState, Reason, Stream, TaskState, WaitReason};

pub trait WireEnum: Sized {
    fn to_wire(self) -> i32;
    /// `None` for a number that is unspecified, or newer than this version.
    fn from_wire(number: i32) -> Option<Self>;
}

macro_rules! wire_enum {
    ($model:ident = $wire:ident { $($ours:ident = $theirs:ident),* $(,)? }) => {
        impl WireEnum for $model {
            fn to_wire(self) -> i32 {
                match self { $(Self::$ours => pb::$wire::$theirs.into()),* }
            }

            fn from_wire(number: i32) -> Option<Self> {
                match pb::$wire::try_from(number).ok()? {
                    pb::$wire::Unspecified => None,
                    $(pb::$wire::$theirs => Some(Self::$ours)),*
                }
            }
        }
    };
}

wire_enum!(JobState = JobState {
    Accepted = Accepted,
    Running = Running,
    Completed = Completed,
    Failing = Failing,
    Failed = Failed,
    Killing = Killing,
    Killed = Killed,
});

wire_enum!(TaskState = TaskState {
    Pending = TaskPending,
    Staging = TaskStaging,
    Starting = TaskStarting,
    Running = TaskRunning,
    Killing = TaskKilling,
    Finished = TaskFinished,
    Failed = TaskFailed,
    Killed = TaskKilled,
    Unreachable = TaskUnreachable,
    Gone = TaskGone,
});

wire_enum!(Reason = Reason {
    ExitCode = ExitCode,
    Signal = Signal,
    LaunchFailed = LaunchFailed,
    MemoryLimit = MemoryLimit,
    ExecutorLost = ExecutorLost,
    TimeLimit = TimeLimit,
    KilledByUser = KilledByUser,
    AgentRebooted = AgentRebooted,
    AgentRemoved = AgentRemoved,
    Preempted = Preempted,
    GangTimeout = GangTimeout,
    GangMemberFailed = GangMemberFailed,
    DependencyFailed = DependencyFailed,
    GpuFault = GpuFault,
    GpuBusy = GpuBusy,
    HostFault = HostFault,
    DiskLimit = DiskLimit,
    Requeued = Requeued,
    AllocationEnded = AllocationEnded,
    GpuIdle = GpuIdle,
});

wire_enum!(WaitReason = WaitReason {
    Resources = Resources,
    Priority = Priority,
    QueueLimit = QueueLimit,
    UserLimit = UserLimit,
    Dependency = Dependency,
    RetryPause = RetryPause,
    Image = Image,
    NoAgentFits = NoAgentFits,
    Held = Held,
    BeginTime = BeginTime,
    Reservation = Reservation,
});

wire_enum!(JobAction = JobAction {
    Updated = Updated,
    Held = Held,
    Released = Released,
    Idle = Idle,
    Requeued = Requeued,
});

wire_enum!(Stream = OutputStream { Stdout = Stdout, Stderr = Stderr });
