//! NVML, which runs only in child processes, and what the agent learns from them.
//!
//! A call into a sick driver can hang, and only a process can be killed. NVML also opens every GPU
//! that it can, and keeps it open. So each GPU has a child of its own, which can open no other: a
//! GPU that hangs stalls only its child, and ending that child frees the GPU for a reset.

mod child;
mod library_folder;
mod links;
mod monitor;
mod prober;
mod process;
mod slot;
mod supervisor;
mod worker;

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    child::serve,
    monitor::{Monitor, NvmlEvent, Quarantined},
};
use super::{DetectedGpu, Topology};

pub const DEFAULT_LIBRARY: &str = "libnvidia-ml.so.1";
pub const PERSISTENCE_HELP: &str = "keep the GPUs awake with persistence mode: start nvidia-persistenced, or run `nvidia-smi -pm 1`";

/// How long a survey waits for one GPU. A GPU task's launch waits for a survey.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);
/// Before what has failed is tried again. It doubles, up to the longest.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// Also those that fail or are left closed, as far as they are known.
    pub found: Vec<DetectedGpu>,
    pub topology: Topology,
    /// One for each GPU that should serve and does not.
    pub problems: Vec<Failure>,
    pub driver_version: Option<String>,
    /// The first readings of the GPUs that have been opened since the last listing.
    pub readings: Readings,
    /// The indexes of the GPUs that go to sleep when nobody has them open.
    pub sleeping: Vec<u32>,
    /// Every GPU has answered, failed or run out of time.
    pub is_complete: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Failure {
    #[error(
        "cannot load NVML: {0}\n  help: install the NVIDIA driver, or give --nvml-lib the path \
         of its {DEFAULT_LIBRARY}"
    )]
    Library(String),
    #[error(
        "NVML does not work: {0}\n  help: see what `nvidia-smi` says; after a driver upgrade, reboot"
    )]
    Driver(String),
    #[error(
        "leaving out GPU {index}: {cause}\n  help: look for Xid in `dmesg`; a reset or a reboot may bring it back"
    )]
    Gpu { index: u32, cause: String, is_lost: bool },
    #[error("GPU {0} has not woken up yet\n  help: {PERSISTENCE_HELP}")]
    Waking(u32),
    #[error(
        "GPU {0} is in MIG mode and has no instances, so nothing of it is offered\n  help: drain this \
         agent, make instances with `nvidia-smi mig -cgi PROFILE -C` or leave the mode with \
         `nvidia-smi -i {0} -mig 0`, and resume it"
    )]
    NoMigInstances(u32),
}

impl Failure {
    pub fn is_absent_driver(&self) -> bool {
        matches!(self, Self::Library(_))
    }

    /// That of the one GPU which it is about.
    pub fn index(&self) -> Option<u32> {
        match self {
            Self::Library(_) | Self::Driver(_) => None,
            Self::Gpu { index, .. } | Self::Waking(index) | Self::NoMigInstances(index) => {
                Some(*index)
            }
        }
    }
}

/// By the UUID of each GPU or instance.
pub type Readings = BTreeMap<String, Reading>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub utilization: Option<u32>,
    pub memory_used_mib: Option<u64>,
    /// Those with a compute context.
    pub processes: Vec<GpuProcess>,
    pub trouble: Option<HealthProblem>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    pub memory_mib: Option<u64>,
    /// It has a graphics context too.
    pub draws: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HealthProblem {
    /// It needs a reset, a reboot or repair, and its tasks cannot go on.
    Fault(String),
    /// It must get no new task for as long as this holds.
    Unfit(String),
    /// The same, but NVML remembers it, so only a new child can see it pass.
    UnfitUntilReopened(String),
    /// The driver has gone from under the child.
    Driver(String),
}

impl HealthProblem {
    pub fn why(&self) -> &str {
        let (Self::Fault(why)
        | Self::Unfit(why)
        | Self::UnfitUntilReopened(why)
        | Self::Driver(why)) = self;
        why
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Xid {
    /// The UUID of the device that the event names.
    pub gpu: String,
    pub number: u64,
    pub gpu_instance: Option<u32>,
}
