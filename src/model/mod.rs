//! The words that every other part speaks: resources, ids, jobs, states and messages. No I/O.

mod gpu;
mod ids;
mod image;
mod job;
mod messages;
mod placement;
mod ports;
mod quantities;
mod queue;
mod resources;
mod scalar;
mod spec;
mod state;
mod text;
mod time;
pub mod units;
mod waiting;

pub use gpu::{
    BusyGpus, Gpu, GpuGrant, GpuKind, GpuSample, GpuWish, MIG_PREFIX, Samples, TaskSample, Usage,
    Withheld, mig_resource,
};
pub use ids::{AttemptId, JobId, Target, TaskId};
pub use image::{DOCKER_HUB, Digest, Image, ImageSource, Login, Version, Volume};
pub use job::{Event, Job, Outcome, Restart, Run, Subject, Task};
pub use messages::{
    AgentInfo, AgentMessage, AttemptReport, Kill, Launch, MasterMessage, Offsets, OpenTunnel,
    OutputRange, Registration, Stream, Term, Update,
};
pub use placement::{Gang, Placement, Rendezvous};
pub use ports::Ports;
pub use quantities::{CPUS, GPUS, MEM, PORTS, Quantities, TASK_SLOTS};
pub use queue::{Limits, Members, Queue, Queues, ROOT_QUEUE, Refusal, Rules, full_queue_name};
pub use resources::{Resources, Role};
pub use scalar::Scalar;
pub use spec::{
    DEFAULT_GRACE, DEFAULT_QUEUE, JobSpec, OpenFiles, SpecError, TaskSpec, User, WindowSize,
};
pub use state::{JobState, Reason, TaskState};
pub use text::{OsText, is_identifier, printable};
pub use time::{MonotonicTime, Now, Time};
pub use waiting::{GpuFault, Need, Obstacle, QuotaUse, Unschedulable, WaitReason, Waiting};
