//! The few system calls that no library wraps safely. `unsafe` is denied everywhere else.
#![allow(unsafe_code)]

pub mod bpf;
mod errno;
mod mount;
mod nvml;
mod process;
mod readiness;
mod seccomp;
mod socket;
mod spawn;

pub use mount::make_tree_read_only;
pub use nvml::{
    FabricState, ProcessList, XidEvent, fabric_state, has_remapping_failed, instance_ids,
    running_processes, wait_for_xid,
};
pub use process::{
    ForkResult, clone_namespaced, close_inherited_descriptors, fork_detached, raise_default,
};
pub use readiness::async_fd;
pub use seccomp::install_seccomp_filter;
pub use socket::peer_groups;
pub use spawn::Spawn;
