//! What NVML reports about a GPU that is open.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Keyed by the UUID of each GPU or MIG instance.
pub type Readings = BTreeMap<String, Reading>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub utilization: Option<u32>,
    pub memory_used_mib: Option<u64>,
    /// The processes that have a compute context on it.
    pub processes: Vec<GpuProcess>,
    pub problem: Option<HealthProblem>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    pub memory_mib: Option<u64>,
    pub has_graphics_context: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HealthProblem {
    /// The GPU needs a reset, a reboot or repair, and its tasks cannot continue.
    Fault(String),
    /// The GPU must get no new task while this lasts.
    Unfit(String),
    /// Like `Unfit`, but NVML caches the state, so only a new child can see that it is over.
    UnfitUntilReopened(String),
    /// The driver was unloaded or replaced while the child was running.
    Driver(String),
}

impl HealthProblem {
    pub fn message(&self) -> &str {
        let (Self::Fault(why)
        | Self::Unfit(why)
        | Self::UnfitUntilReopened(why)
        | Self::Driver(why)) = self;
        why
    }
}

/// An error that the driver has reported, by its XID number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Xid {
    /// The UUID of the device that the event names.
    pub gpu: String,
    pub number: u64,
    pub gpu_instance: Option<u32>,
}
