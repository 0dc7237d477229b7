//! A hard limit that covers swap. Running out ends the whole task.

use super::{Host, Request};
use crate::{
    containerizer::{
        Plan,
        cgroup::{Controller::Memory, Setting, Version},
    },
    model::{MEM, Scalar, units::bytes_of},
};

/// When the host runs out, tasks that reserved nothing go first, then the others, and daemons last.
pub const OOM_SCORE: i32 = 1000;
const OOM_SCORE_IF_RESERVED: i32 = 100;

pub fn isolate(_: &Host, request: &Request<'_>, plan: &mut Plan) {
    let version = plan.cgroups.version_of(Memory);
    if version == Version::V2 {
        plan.settings.push(Setting::new(Memory, "memory.oom.group", 1));
    }
    let limit = request.launch.spec.resources.get(MEM);
    if limit != Scalar::ZERO {
        let bytes = bytes_of(limit);
        let swap = match version {
            Version::V1 => Setting::new(Memory, "memory.memsw.limit_in_bytes", bytes),
            Version::V2 => Setting::new(Memory, "memory.swap.max", 0),
        };
        plan.settings.extend([hard_limit(version, bytes), Setting { limits_swap: true, ..swap }]);
        plan.memory_limit = Some(limit);
        plan.oom_score = OOM_SCORE_IF_RESERVED;
    }
}

/// For the cgroup above all tasks, so that together they leave the host some room.
pub fn shared_limit(host: &Host) -> Setting {
    hard_limit(host.parent.version_of(Memory), host.memory_mib << 20)
}

fn hard_limit(version: Version, bytes: u64) -> Setting {
    match version {
        Version::V1 => Setting::new(Memory, "memory.limit_in_bytes", bytes),
        Version::V2 => Setting::new(Memory, "memory.max", bytes),
    }
}
