//! Each isolator adds its part to a plan. None of them touches the host.

mod cpu;
mod devices;
mod environment;
mod filesystem;
mod gpu;
mod image;
mod memory;
mod pids;

use std::{io, path::PathBuf};

pub use self::image::use_image;

use super::{Cgroups, Config, Error, Plan, cgroup::Setting, error::Context, plan::Process};
use crate::{
    gpu::{Driver, Nodes},
    model::Launch,
};

type Isolator = fn(&Host, &Request<'_>, &mut Plan);

const ISOLATORS: [Isolator; 7] = [
    devices::isolate,
    gpu::isolate,
    cpu::isolate,
    memory::isolate,
    pids::isolate,
    filesystem::isolate,
    environment::isolate,
];

/// What the isolators need to know of the host.
pub struct Host {
    pub parent: Cgroups,
    cgroup_mount_points: Vec<PathBuf>,
    pub private: Vec<PathBuf>,
    memory_mib: u64,
    /// The most that the kernel allows.
    processes: u64,
    max_processes: u64,
}

pub struct Request<'a> {
    pub launch: &'a Launch,
    /// The UUIDs of the granted GPUs.
    pub gpus: &'a [String],
    pub nodes: &'a Nodes,
    pub driver: Option<Driver>,
}

impl Host {
    pub fn survey(
        parent: Cgroups,
        cgroup_mount_points: Vec<PathBuf>,
        config: &Config,
        private: Vec<PathBuf>,
    ) -> Result<Self, Error> {
        let kernel_limit = |name: &str| -> io::Result<u64> {
            let text = fs_err::read_to_string(format!("/proc/sys/kernel/{name}"))?;
            text.trim().parse().map_err(io::Error::other)
        };
        let of_host = kernel_limit("pid_max").and_then(|n| Ok(n.min(kernel_limit("threads-max")?)));
        let of_host = of_host.context(|| "read the host's limit on processes")?;
        let max_processes = config.max_processes.unwrap_or(of_host / 4).min(of_host);
        Ok(Self {
            parent,
            cgroup_mount_points,
            private,
            memory_mib: host_memory_mib(),
            processes: of_host,
            max_processes,
        })
    }
}

/// What all tasks together may use: the host keeps 1 GiB, or a quarter if that is less.
pub fn host_memory_mib() -> u64 {
    let info = rustix::system::sysinfo();
    let total = (info.totalram * u64::from(info.mem_unit)) >> 20;
    total - (total / 4).min(1024)
}

pub fn shared_settings(host: &Host) -> [Setting; 2] {
    [memory::shared_limit(host), pids::shared_limit(host)]
}

pub fn plan(host: &Host, request: &Request<'_>) -> Plan {
    let Launch { id, user, spec, attempt, .. } = request.launch;
    let mut plan = Plan {
        cgroups: host.parent.child(&id.to_string()),
        settings: Vec::new(),
        allowed_devices: Vec::new(),
        nodes: Vec::new(),
        mounts: Vec::new(),
        image: None,
        driver: None,
        volumes: Vec::new(),
        memory_limit: None,
        oom_score: memory::OOM_SCORE,
        process: Process {
            command: spec.command.clone(),
            environment: spec.environment.clone(),
            workdir: spec.workdir.clone(),
            user: user.clone(),
            umask: spec.umask,
            open_files: spec.open_files,
            output_file: None,
            takes_input: spec.takes_input && *attempt == 1,
            terminal: spec.terminal,
        },
    };
    for isolate in ISOLATORS {
        isolate(host, request, &mut plan);
    }
    plan
}

#[cfg(test)]
mod tests;
