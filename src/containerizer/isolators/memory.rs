//! Memory: a hard limit that includes swap. A task that passes it is killed as a whole.

use super::{Host, Request};
use crate::{
    containerizer::{
        Plan,
        cgroup::{Controller::Memory, Setting, Version},
    },
    model::{MEM, Scalar, units::bytes_of},
};

/// Values of `oom_score_adj`. When the host runs out of memory, the kernel first kills tasks that
/// reserved none, then other tasks, and the daemons last.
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

/// The limit on all tasks together, which leaves some memory for the host.
pub fn shared_limit(host: &Host) -> Setting {
    hard_limit(host.parent.version_of(Memory), host.memory_mib << 20)
}

fn hard_limit(version: Version, bytes: u64) -> Setting {
    match version {
        Version::V1 => Setting::new(Memory, "memory.limit_in_bytes", bytes),
        Version::V2 => Setting::new(Memory, "memory.max", bytes),
    }
}
