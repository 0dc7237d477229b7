//! What a user asks to run. Each file has one part of it, with its checks and its wire form.

mod job;
mod placement;
mod secrets;
mod task;

pub use self::{
    job::{DEFAULT_QUEUE, JobSpec, JobSpecError},
    placement::{Gang, Placement, Rendezvous},
    secrets::{Environment, Secrets},
    task::{
        DEFAULT_GRACE, DEFAULTS_VARIABLE, OpenFiles, SoftLimit, StopOrder, TaskSpec, TaskSpecError,
        WindowSize,
    },
};
