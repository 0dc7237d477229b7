//! Control groups, on v1, v2 and hybrid hosts.

pub mod bpf_program;
mod cgroups;
mod cpusets;
mod device_rule;
mod devices;
mod discovery;
mod memory_watch;
mod teardown;
mod usage;

pub use self::{
    cgroups::{Cgroups, Controller, Directory, Setting, Version},
    cpusets::{Cpusets, PinRequest},
    device_rule::DeviceRule,
    discovery::{directories_at, discover, v2_directory},
    memory_watch::MemoryWatch,
    teardown::children,
};
