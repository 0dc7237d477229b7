//! Simulated GPUs. Their device nodes are real but have no driver, so opening one fails with ENXIO
//! if the cgroup allows it, and with EPERM if not.

use uuid::Uuid;

use super::{DetectedGpu, DeviceNode, GpuError, Nodes};
use crate::model::Gpu;

/// Linux reserves the major numbers 120 to 127 for local use.
pub(super) const MAJOR: u32 = 120;
pub const MAX_SIMULATED: u32 = 64;

pub(super) fn gpus(count: u32, agent_id: Uuid) -> Result<Vec<DetectedGpu>, GpuError> {
    let drivers = fs_err::read_to_string("/proc/devices")?;
    let mut character_drivers = drivers.lines().take_while(|line| !line.is_empty());
    if character_drivers.any(|line| line.trim_start().starts_with(&format!("{MAJOR} "))) {
        return Err(GpuError::MajorInUse(MAJOR));
    }
    // Each UUID is the agent's id, with the index as its last byte.
    let gpu = |index: u32| Gpu {
        uuid: format!("GPU-{}", Uuid::from_u128(agent_id.as_u128() & !0xff | u128::from(index))),
        index,
        minor: index,
        model: "Simulated GPU".to_owned(),
        memory_mib: None,
        simulated: true,
        mig_profile: None,
    };
    Ok((0..count)
        .map(|index| DetectedGpu { gpu: gpu(index), bus_id: None, instances: None })
        .collect())
}

pub(super) fn nodes(count: u32, granted: &[&DetectedGpu]) -> Nodes {
    let all = (0..count).map(|minor| DeviceNode {
        name: format!("nvidia{minor}").into(),
        major: MAJOR,
        minor,
    });
    let (allowed, denied) =
        all.partition(|node| granted.iter().any(|found| found.gpu.minor == node.minor));
    Nodes { allowed, denied }
}
