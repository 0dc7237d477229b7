//! The types that every other part shares: resources, ids, specs, jobs and messages. No I/O.

mod audit;
mod capabilities;
mod event;
mod expiry_clock;
mod fetch;
mod gpu;
mod ids;
mod image;
mod job;
mod last_lines;
pub mod ledger;
mod messages;
mod notice;
mod outcome;
pub mod pb;
mod ports;
mod quantities;
mod queue;
mod queue_warnings;
mod reservation;
mod resources;
mod scalar;
mod spec;
mod state;
mod tail;
mod task;
mod text;
mod time;
pub mod units;
mod user;
mod waiting;
pub mod wire;

pub use audit::{AuditEntry, AuditKind};
pub use capabilities::{Capabilities, PROTOCOL_REVISION};
pub use event::{Event, JobAction, Subject};
pub use expiry_clock::ExpiryClock;
pub use fetch::{CachedImage, FetchId, FetchImage, FetchState};
pub use gpu::{
    BusyGpus, Gpu, GpuGrant, GpuKind, GpuRequest, GpuSample, MIG_PREFIX, Samples, TaskSample,
    Usage, Withheld, mig_resource,
};
pub use ids::{AttemptId, JobId, Target, TargetError, TaskId};
pub use image::{DOCKER_HUB, Digest, Image, ImageSource, Login, Version, Volume};
pub use job::{Hold, Job, JobStatus, PartialSpec, TaskCounts};
pub use last_lines::LastLines;
pub use messages::{
    AgentInfo, AgentMessage, AttemptReport, Kill, Launch, MasterMessage, Offsets, OpenTunnel,
    OutputRange, Registration, Stream, Term, Update,
};
pub use notice::{JobNotice, Notice};
pub use outcome::Outcome;
pub use ports::Ports;
pub use quantities::{CPUS, GPUS, MEM, PORTS, Quantities, TASK_SLOTS};
pub use queue::{
    Limits, Members, Queue, Queues, ROOT_QUEUE, Refusal, Rules, full_queue_name, short_queue_name,
};
pub use reservation::Reservation;
pub use resources::{Resources, Role};
pub use scalar::Scalar;
#[cfg(test)]
pub use spec::NewTime;
pub use spec::{
    DEFAULT_GRACE, DEFAULT_QUEUE, DEFAULTS_VARIABLE, Environment, Gang, JobSpec, JobSpecError,
    JobUpdate, NotifyOn, OpenFiles, Placement, Rendezvous, RetryOf, Secrets, SoftLimit, StopOrder,
    TaskSpec, TaskSpecError, Throttle, Warning, WindowSize,
};
pub use state::{JobState, Reason, TaskState};
pub use tail::TailScanner;
pub use task::{Attempt, IdleTime, RanWith, Restart, Task};
pub use text::{OsText, is_identifier, natural_order, printable};
pub use time::{MonotonicTime, Now, Time};
pub use user::User;
pub use waiting::{
    AgentFault, ImagePulls, Need, Obstacle, QuotaUse, Unschedulable, WaitReason, Waiting,
};
