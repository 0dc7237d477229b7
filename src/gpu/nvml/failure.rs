//! Why the driver, or one GPU, cannot be used.

use serde::{Deserialize, Serialize};

pub const DEFAULT_LIBRARY: &str = "libnvidia-ml.so.1";
pub const PERSISTENCE_HELP: &str = "keep the GPUs awake with persistence mode: start nvidia-persistenced, or run `nvidia-smi -pm 1`";
/// The cause in a [`Failure::Gpu`] for a GPU that does not open in time.
pub const HANG_MESSAGE: &str = "NVML hangs on it";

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

    /// The index of the GPU that has failed. `None` if the whole driver has.
    pub fn index(&self) -> Option<u32> {
        match self {
            Self::Library(_) | Self::Driver(_) => None,
            Self::Gpu { index, .. } | Self::Waking(index) | Self::NoMigInstances(index) => {
                Some(*index)
            }
        }
    }
}
