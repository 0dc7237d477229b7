//! The messages between the agent and an NVML child, as JSON. A child is always the same binary as
//! its agent, so these can change freely.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Failure, Readings, Xid, library_dir::LibraryDir};
use crate::gpu::{DetectedGpu, Roots, detected::GpuIdentity, topology::Link};

/// The child's only argument.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub library: PathBuf,
    pub roots: Roots,
    pub mode: Mode,
    /// How long a probe waits for the GPUs, if it has to list them through NVML.
    pub identify_timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Mode {
    /// Tests that a new process can use the driver, and lists the GPUs. It opens none, unless the
    /// driver's procfs is missing and `may_open_gpus` is set.
    Probe { may_open_gpus: bool },
    /// Opens only that GPU, reports its XIDs, and samples it once for each line of input.
    Watch { minor: u32 },
    /// Opens those GPUs, and reports how they are connected.
    Links { minors: Vec<u32> },
}

/// One line of the child's output.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Probed(Probe),
    Opened(Box<Opened>),
    Sampled(Readings),
    Xid(Xid),
    Links(Links),
    /// The child's last line. A `Failure::Gpu` in it has index 0, since only the agent knows
    /// indexes.
    Failed(Failure),
}

impl Report {
    /// Sends it to the agent. An error is ignored: if the agent is gone, the child's input closes
    /// too, and it exits.
    pub fn print(&self) {
        if let Ok(line) = serde_json::to_string(self) {
            // In one write, which wakes the reader only once.
            io::stdout().write_all((line + "\n").as_bytes()).ok();
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Probe {
    pub library_dir: Option<LibraryDir>,
    pub driver_version: Option<String>,
    /// `None` if listing the GPUs would have meant opening them.
    pub identities: Option<Vec<GpuIdentity>>,
    /// One for each GPU of which only the index is known.
    pub unidentified: Vec<Failure>,
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub found: DetectedGpu,
    /// The GPU is not in persistence mode, or was slow to open even so.
    pub sleeps: bool,
    pub readings: Readings,
}

/// The minor numbers of two GPUs, and the link between them.
pub type Links = Vec<(u32, u32, Link)>;
