//! What the agent and the NVML supervisor tell each other.

use std::collections::BTreeMap;
use std::collections::BTreeSet;

use super::{Failure, Readings, Xid};
use crate::gpu::{DetectedGpu, Topology};

/// The GPUs that no child may open, as a map from UUID to PCI address.
pub type Quarantined = BTreeMap<String, Option<String>>;

/// What the agent wants of the supervisor.
#[derive(Clone, Default)]
pub(super) struct DesiredState {
    pub is_paused: bool,
    /// How often it has been paused, so that even a pause too short to be seen closes the driver.
    pub pauses: u64,
    pub quarantined: Quarantined,
}

/// The GPUs that a sample covers. Each costs a call to its own child, so a launch asks for few.
#[derive(Clone, Debug, PartialEq)]
pub enum SampleScope {
    All,
    /// These GPUs or MIG instances, by UUID.
    Only(BTreeSet<String>),
}

impl SampleScope {
    pub fn covers(&self, uuid: &String) -> bool {
        match self {
            Self::All => true,
            Self::Only(uuids) => uuids.contains(uuid),
        }
    }

    pub fn extend(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Only(uuids), Self::Only(more)) => uuids.extend(more),
            _ => *self = Self::All,
        }
    }
}

pub enum NvmlEvent {
    /// Sent whenever the GPUs or their states change. After `Down`, it means that the driver works.
    Listed(Listing),
    /// A new process cannot use the driver. The GPUs that are already open are still sampled.
    Down(Failure),
    /// The answer to a request for a sample.
    Sampled(SampleScope, Readings),
    Xid(Xid),
}

/// The host's GPUs, as the supervisor knows them.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// Includes the GPUs that have failed or are kept closed, with whatever is known about them.
    pub gpus: Vec<DetectedGpu>,
    pub topology: Topology,
    /// One for each GPU that should be usable and is not.
    pub problems: Vec<Failure>,
    pub driver_version: Option<String>,
    /// The first readings of the GPUs that have been opened since the last listing.
    pub readings: Readings,
    /// The indexes of the GPUs that sleep while unused, and take seconds to wake.
    pub sleeping: Vec<u32>,
    /// Every GPU has answered, failed or timed out.
    pub is_complete: bool,
}
