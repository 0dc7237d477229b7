//! Isolators, as in Mesos: each adds one kind of isolation to a [`Plan`]. None of them changes the
//! host.

mod cpu;
mod devices;
mod environment;
mod filesystem;
mod gpu;
mod image;
mod inputs;
mod memory;
mod pids;

pub use self::{
    image::use_image,
    inputs::{Host, Request, host_memory_mib},
};
use super::{Plan, cgroup::Setting, plan::Process, scratch};
use crate::model::{Launch, TaskSpec};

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

/// The limits for the cgroup that contains all tasks.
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
        cpusets: request.cpusets.clone(),
        pin: None,
        scratch: spec.image.is_none().then(|| scratch::random_path(&host.scratch_dir)),
        process: Process {
            user: user.clone(),
            spec: TaskSpec {
                takes_input: spec.takes_input && (*attempt == 1 || spec.input_awaits_running),
                image: None,
                ..TaskSpec::clone(spec)
            },
        },
    };
    for isolate in ISOLATORS {
        isolate(host, request, &mut plan);
    }
    plan
}

#[cfg(test)]
mod tests;
