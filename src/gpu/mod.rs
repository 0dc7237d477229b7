//! The host's GPUs: which there are, which the agent manages, and their device nodes.

mod access_check;
mod config;
mod detected;
mod driver;
mod enumeration;
mod error;
mod fabric_manager;
mod icd;
mod inventory;
mod nodes;
pub mod nvml;
mod process_owner;
mod procfs;
mod selection;
mod simulated;
mod topology;
mod xid;

pub use access_check::{NodeAccess, check_access, is_fenced};
pub use config::{Config, Roots};
pub use detected::{DetectedGpu, Instance};
pub use driver::{Driver, Library, system_library_dirs};
pub use error::GpuError;
pub use icd::IcdFile;
pub use inventory::Inventory;
pub use nodes::{DeviceNode, Nodes};
pub use process_owner::{Owner, is_harmless, owner_of};
pub use selection::GpuList;
pub use simulated::MAX_SIMULATED;
pub use topology::Topology;
pub use xid::{XidAction, XidRule};
