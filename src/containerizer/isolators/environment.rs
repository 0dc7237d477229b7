//! The environment variables that tell a task its job, index, ports and peers. Also expands the
//! patterns of `--output` and `--error`.

use super::{Host, Request};
use crate::{
    containerizer::Plan,
    model::{CPUS, Launch, MEM, OsText, Rendezvous, Scalar, TaskId, Warning},
};

/// These libraries otherwise count the host's CPUs. MKL, OpenBLAS and NumExpr follow OpenMP's.
const THREAD_POOL_SIZES: [&str; 4] =
    ["OMP_NUM_THREADS", "RAYON_NUM_THREADS", "GOMAXPROCS", "PYTHON_CPU_COUNT"];
/// For Open MPI 4 and 5.
const MPI_BINDING_POLICIES: [&str; 2] =
    ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"];

pub fn isolate(_: &Host, request: &Request<'_>, plan: &mut Plan) {
    let Launch { task, reported_index, task_count, attempt, spec, ports, rendezvous, .. } =
        request.launch;
    let process = &mut plan.process;
    process.set_variable("BERTH_JOB", task.job);
    process.set_variable("BERTH_TASK", task);
    process.set_variable("BERTH_TASK_INDEX", reported_index);
    process.set_variable("BERTH_TASK_COUNT", task_count);
    process.set_variable("BERTH_ATTEMPT", attempt);
    process.set_variable("BERTH_AGENT", request.agent_name);
    process.set_variable("BERTH_CPUS", spec.resources.get(CPUS));
    if spec.resources.get(MEM) > Scalar::ZERO {
        process.set_variable("BERTH_MEM_MIB", spec.resources.get(MEM).floor());
    }
    let ports: Vec<String> = ports.iter().map(u16::to_string).collect();
    process.set_variable("BERTH_PORTS", ports.join(","));
    if let Some(Rendezvous { host, port }) = rendezvous {
        // torchrun reads the default of each of its flags from `PET_<FLAG>`.
        for prefix in ["", "PET_"] {
            process.set_variable(
                &format!("{prefix}MASTER_ADDR"),
                host.as_deref().unwrap_or("127.0.0.1"),
            );
            process.set_variable(&format!("{prefix}MASTER_PORT"), port);
            process.set_variable(&format!("{prefix}NODE_RANK"), task.index);
        }
        process.set_variable("PET_NNODES", task_count);
        process.set_default("PET_NPROC_PER_NODE", request.gpus.len().max(1));
    }
    if let Some(limit) = spec.cpu_limit {
        for name in THREAD_POOL_SIZES {
            process.set_default(name, limit.ceil());
        }
    }
    // Each `mpirun` would bind its ranks to the first cores, whatever other tasks do.
    for name in MPI_BINDING_POLICIES {
        process.set_default(name, "none");
    }
    // Python buffers what it writes to a pipe, so a first run would look hung.
    if process.variable("PYTHONUNBUFFERED").is_none() {
        process.set_variable("PYTHONUNBUFFERED", 1);
    }
    // torchrun would die of any other signal. These it passes on to its workers, from PyTorch 2.9.
    if let Some(signal) = spec.warning.and_then(Warning::catchable_signal) {
        process.set_default(
            "PET_SIGNALS_TO_HANDLE",
            format!("SIGTERM,SIGINT,SIGHUP,SIGQUIT,{signal}"),
        );
    }
    let expand = |pattern| expand(pattern, TaskId { index: *reported_index, ..*task });
    process.spec.output_file = spec.output_file.as_ref().map(expand);
    process.spec.error_file = spec.error_file.as_ref().map(expand);
}

/// Replaces `%j` with the job's id, `%t` with the task's index, and `%%` with `%`.
fn expand(pattern: &OsText, task: TaskId) -> OsText {
    let mut path = Vec::new();
    let mut rest = pattern.0.as_slice();
    loop {
        let (text, after) = match rest {
            [] => return OsText(path),
            [b'%', b'j', after @ ..] => (task.job.to_string().into_bytes(), after),
            [b'%', b't', after @ ..] => (task.index.to_string().into_bytes(), after),
            [b'%', byte @ b'%', after @ ..] | [byte, after @ ..] => (vec![*byte], after),
        };
        path.extend(text);
        rest = after;
    }
}
