//! NVML, which runs in a child process: what the two tell each other.
//!
//! A call into a sick driver can hang, and only a process can be killed. An open handle would also
//! block a GPU reset or a driver upgrade, so the agent itself never holds one.

mod child;
mod listing;
mod monitor;
mod reading;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub use self::{
    child::serve,
    monitor::{Monitor, News},
};
use super::{Found, Topology, nodes::Roots};

pub const DEFAULT_LIBRARY: &str = "libnvidia-ml.so.1";

/// What the child is started with. After that, each line on its input asks for a survey.
#[derive(Clone, Serialize, Deserialize)]
struct Errand {
    library: PathBuf,
    roots: Roots,
    /// The indexes of GPUs that it must not touch.
    skipped: BTreeSet<u32>,
    /// How long a survey waits for each GPU.
    patience: Duration,
}

/// One line of the child's output.
#[derive(Serialize, Deserialize)]
enum Report {
    /// It is about to wake the GPU with that index, so a hang is that one's doing.
    Asking(Option<u32>),
    Listed(Listing),
    /// A GPU that was left out of the listing answers now.
    Mended,
    Failed(Failure),
    Surveyed(Readings),
    Xid(Xid),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub found: Vec<Found>,
    pub topology: Topology,
    /// One for each GPU that was left out.
    pub problems: Vec<Failure>,
    pub driver_version: Option<String>,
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
}

impl Failure {
    pub fn is_absent_driver(&self) -> bool {
        matches!(self, Self::Library(_))
    }

    /// That of the one GPU which has failed.
    pub fn index(&self) -> Option<u32> {
        if let Self::Gpu { index, .. } = self { Some(*index) } else { None }
    }
}

/// By the UUID of each GPU or instance.
pub type Readings = BTreeMap<String, Reading>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub utilization: Option<u32>,
    pub memory_used_mib: Option<u64>,
    /// Those with a compute context: each pid, and its MiB.
    pub processes: Vec<(u32, Option<u64>)>,
    pub trouble: Option<Trouble>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Trouble {
    /// It needs a reset, a reboot or repair.
    Fault(String),
    Silent,
    /// Its processes cannot be listed, which may pass.
    Unreadable(String),
    /// The driver has gone from under us.
    Driver(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Xid {
    /// The UUID of the whole GPU.
    pub gpu: String,
    pub number: u64,
    pub gpu_instance: Option<u32>,
}
