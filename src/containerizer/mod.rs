//! Runs a task in a container. The isolators describe the container in a [`Plan`], which is plain
//! data. The executor passes that to [`launch`], the only code that acts on it.

mod cgroup;
mod channel;
mod config;
mod cpu_choice;
mod error;
mod fence;
mod init;
mod isolators;
mod kernel;
mod launcher;
mod plan;
mod planner;
pub mod scratch;
mod systemd_scope;

pub use cgroup::{Cgroups, Cpusets, MemoryWatch};
pub use channel::{Channel, ExecCommand, Order, Report, Step};
pub use config::{Config, DeviceControl};
pub use error::Error;
pub use fence::{Fences, find as find_fences, lift as lift_fences};
pub use init::{keep_capabilities, read_only_copy, resize_terminal};
pub use isolators::{Request, host_memory_mib, use_image};
pub use kernel::check_kernel;
pub use launcher::{Container, launch};
pub use plan::Plan;
pub use planner::Containerizer;
pub use systemd_scope::{is_unit, join as join_executors};
