//! Everything that uses NVML, NVIDIA's management library. It is loaded only in child processes.
//!
//! A call into a faulty driver can hang, and only a process can be killed. NVML also opens every
//! GPU that it can, and keeps it open. So each GPU has a child of its own, which can open no other:
//! a GPU that hangs stalls only its child, and ending that child frees the GPU for a reset.
//!
//! The agent holds a [`Monitor`]. Its `supervisor` runs the `prober`, and a `worker` for each GPU.
//! Those talk to the code in `child`, by the messages in `protocol`.

mod child;
mod events;
mod failure;
mod library_dir;
mod links;
mod monitor;
mod prober;
mod process;
mod protocol;
mod reading;
mod supervisor;
mod timeouts;
mod tracked_gpu;
mod worker;

pub use self::{
    child::serve,
    events::{Listing, NvmlEvent, Quarantined, SampleScope},
    failure::{Failure, PERSISTENCE_HELP},
    monitor::Monitor,
    reading::{GpuProcess, HealthProblem, Reading, Readings, Xid},
};
