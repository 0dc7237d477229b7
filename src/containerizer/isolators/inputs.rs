//! What every isolator is given: facts about the host, and the task to isolate.

use std::{io, path::PathBuf};

use crate::{
    containerizer::{Cgroups, Config, Cpusets, Error, error::Context},
    gpu::{Driver, Nodes},
    model::Launch,
};

/// What the isolators need to know about the host.
pub struct Host {
    /// The cgroup that contains all tasks.
    pub parent: Cgroups,
    pub(super) cgroup_mount_points: Vec<PathBuf>,
    /// Directories that no task may see, such as the agent's state.
    pub hidden_dirs: Vec<PathBuf>,
    pub(super) scratch_dir: PathBuf,
    /// The memory that all tasks together may use.
    pub(super) memory_mib: u64,
    /// The most processes and threads that the kernel allows on the host.
    pub(super) kernel_max_processes: u64,
    pub(super) task_max_processes: u64,
}

/// The task to isolate, and what the agent has granted it.
pub struct Request<'a> {
    pub agent_name: &'a str,
    pub launch: &'a Launch,
    /// The UUIDs of the granted GPUs.
    pub gpus: &'a [String],
    /// Their PCI addresses, as far as those are known.
    pub gpu_addresses: &'a [String],
    pub cpusets: &'a Cpusets,
    pub nodes: &'a Nodes,
    pub driver: Option<Driver>,
}

impl Host {
    pub fn detect(
        parent: Cgroups,
        cgroup_mount_points: Vec<PathBuf>,
        config: &Config,
        hidden_dirs: Vec<PathBuf>,
    ) -> Result<Self, Error> {
        let kernel_max = kernel_max_processes().context(|| "read the host's limit on processes")?;
        Ok(Self {
            parent,
            cgroup_mount_points,
            hidden_dirs,
            scratch_dir: config.scratch_dir.clone(),
            memory_mib: host_memory_mib(),
            kernel_max_processes: kernel_max,
            task_max_processes: config.max_processes.unwrap_or(kernel_max / 4).min(kernel_max),
        })
    }
}

fn kernel_max_processes() -> io::Result<u64> {
    let read_sysctl = |name: &str| -> io::Result<u64> {
        let text = fs_err::read_to_string(format!("/proc/sys/kernel/{name}"))?;
        text.trim().parse().map_err(io::Error::other)
    };
    let pid_max = read_sysctl("pid_max")?;
    let threads_max = read_sysctl("threads-max")?;
    Ok(pid_max.min(threads_max))
}

/// The memory that all tasks together may use. The host keeps 1 GiB, or a quarter if that is less.
pub fn host_memory_mib() -> u64 {
    let info = rustix::system::sysinfo();
    let total = (info.totalram * u64::from(info.mem_unit)) >> 20;
    total - (total / 4).min(1024)
}
