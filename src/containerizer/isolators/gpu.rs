//! The task's GPUs: their device nodes, and CUDA's variables. Access is decided by device rules, so
//! no variable that the user sets can widen it.

use super::{Host, Request, devices};
use crate::containerizer::Plan;

/// The directories of CUDA's Multi-Process Service (MPS), whose daemon creates them. They are
/// private, since each task has its own `/dev/shm`.
const MPS_PIPES: &str = "/dev/shm/nvidia-mps";
const MPS_LOGS: &str = "/dev/shm/nvidia-mps-log";

pub fn isolate(_: &Host, request: &Request<'_>, plan: &mut Plan) {
    for node in &request.nodes.allowed {
        devices::allow(plan, node.clone());
    }
    plan.nodes.extend_from_slice(&request.nodes.denied);
    plan.driver = request.driver.clone().filter(|_| !request.gpus.is_empty());

    // In the container, CUDA numbers the GPUs that it can open from 0. The host's indexes would
    // name the wrong ones, and UUIDs crash programs that expect integers.
    let ordinals: Vec<String> = (0..request.gpus.len()).map(|n| n.to_string()).collect();
    plan.process.set_variable("CUDA_VISIBLE_DEVICES", ordinals.join(","));
    plan.process.set_variable("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    plan.process.set_variable("BERTH_GPUS", request.gpus.join(","));

    // A client of another task's MPS daemon, or of the host's, would run on that one's GPUs.
    plan.process.set_variable("CUDA_MPS_PIPE_DIRECTORY", MPS_PIPES);
    // Only root can write to the default, which is in /var/log.
    if plan.process.variable("CUDA_MPS_LOG_DIRECTORY").is_none() {
        plan.process.set_variable("CUDA_MPS_LOG_DIRECTORY", MPS_LOGS);
    }
}
