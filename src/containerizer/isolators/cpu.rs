//! CPU: a weight in proportion to the CPUs that the task reserved, and a quota or CPUs of its own
//! if it asked for that.

use super::{Host, Request};
use crate::{
    containerizer::{
        Plan,
        cgroup::{Controller::Cpu, PinRequest, Setting, Version},
    },
    model::CPUS,
};

const PERIOD_MICROS: u64 = 100_000;
/// The cap on a limit, in thousandths of a CPU: more than any host has, yet a valid quota.
const MAX_THOUSANDTHS: u64 = 100_000_000;

pub fn isolate(_: &Host, request: &Request<'_>, plan: &mut Plan) {
    let spec = &request.launch.spec;
    let reserved = spec.resources.get(CPUS).thousandths();
    plan.pin = spec.pins_cpus.then(|| PinRequest {
        cpu_count: reserved.div_ceil(1000).max(1) as usize,
        gpus: request.gpu_addresses.to_vec(),
    });
    let version = plan.cgroups.version_of(Cpu);
    // Weights only rank tasks against each other. Both scales are proportional up to 250 CPUs.
    plan.settings.push(match version {
        Version::V1 => Setting::new(Cpu, "cpu.shares", (reserved * 1024 / 1000).clamp(2, 1 << 18)),
        Version::V2 => Setting::new(Cpu, "cpu.weight", (reserved / 25).clamp(1, 10_000)),
    });
    if let Some(limit) = spec.cpu_limit {
        let quota = limit.thousandths().min(MAX_THOUSANDTHS) * PERIOD_MICROS / 1000;
        match version {
            Version::V1 => plan.settings.extend([
                Setting::new(Cpu, "cpu.cfs_period_us", PERIOD_MICROS),
                Setting::new(Cpu, "cpu.cfs_quota_us", quota),
            ]),
            Version::V2 => {
                plan.settings.push(Setting::new(
                    Cpu,
                    "cpu.max",
                    format!("{quota} {PERIOD_MICROS}"),
                ));
            }
        }
    }
}
