//! What the agent's flags say about GPUs.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::GpuList;

#[derive(Clone, Debug)]
pub struct Config {
    /// Offer this many simulated GPUs, and do not use NVML.
    pub simulate: Option<u32>,
    pub nvml_lib: Option<PathBuf>,
    /// How long NVML may take to answer before a GPU counts as hung.
    pub nvml_timeout: Duration,
    pub roots: Roots,
    /// From `--gpu-devices`.
    pub devices: Option<GpuList>,
    /// From `--resources gpus:N`.
    pub count: Option<usize>,
    /// Device nodes, or directories of them, that every task may open.
    pub extra_devices: Vec<PathBuf>,
    /// The names of programs outside Berth that do not make a GPU busy.
    pub ignored_programs: Vec<String>,
}

/// Where the driver is found, from `--dev-root` and `--driver-root`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roots {
    /// The directory of the device nodes, normally `/dev`.
    pub dev: PathBuf,
    /// The root of the driver's programs and `proc/driver`, normally `/`.
    pub driver: PathBuf,
}
