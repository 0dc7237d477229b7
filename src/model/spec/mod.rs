//! What a user asks to run. Each file has one part of it, with its checks and its wire form.

mod job;
mod notify;
mod placement;
mod secrets;
mod task;
mod update;
mod warning;

pub use self::{
    job::{DEFAULT_QUEUE, JobSpec, JobSpecError, RetryOf},
    notify::NotifyOn,
    placement::{Gang, Placement, Rendezvous, Throttle},
    secrets::{Environment, Secrets},
    task::{
        DEFAULT_GRACE, DEFAULTS_VARIABLE, OpenFiles, SoftLimit, StopOrder, TaskSpec, TaskSpecError,
        WindowSize,
    },
    update::JobUpdate,
    warning::Warning,
};
#[cfg(test)]
pub use update::NewTime;
