//! NVML's readings, with the owner of each process that they list.
//!
//! Finding an owner reads `/proc`, which can block. So it is done once for each reading, before that
//! reaches the event loop.

use std::{collections::BTreeMap, mem, sync::Arc};

use tokio::task::{JoinError, spawn_blocking};

use crate::gpu::{
    self, Owner,
    nvml::{
        Failure, GpuProcess, HealthProblem, Listing, NvmlEvent, Reading, Readings, SampleScope, Xid,
    },
};

/// An [`NvmlEvent`] whose processes have owners.
pub enum GpuEvent {
    /// With the first readings of the GPUs that have just been opened.
    Listed(Box<Listing>, GpuReadings),
    Down(Failure),
    Sampled(SampleScope, GpuReadings),
    Xid(Xid),
}

/// By the UUID of the GPU or MIG instance.
pub type GpuReadings = BTreeMap<String, GpuReading>;

pub struct GpuReading {
    pub utilization: Option<u32>,
    pub memory_used_mib: Option<u64>,
    pub problem: Option<HealthProblem>,
    pub processes: Vec<OwnedProcess>,
}

pub struct OwnedProcess {
    pub pid: u32,
    pub memory_mib: Option<u64>,
    pub owner: Owner,
    /// True for a display server, a desktop's program, or one that the operator has named.
    pub is_harmless: bool,
}

pub async fn with_process_owners(
    event: NvmlEvent,
    ignored_programs: Arc<[String]>,
) -> Result<GpuEvent, JoinError> {
    Ok(match event {
        NvmlEvent::Listed(mut listing) => {
            let readings = mem::take(&mut listing.readings);
            let readings = find_owners_off_thread(readings, ignored_programs).await?;
            GpuEvent::Listed(Box::new(listing), readings)
        }
        NvmlEvent::Down(failure) => GpuEvent::Down(failure),
        NvmlEvent::Sampled(scope, readings) => {
            GpuEvent::Sampled(scope, find_owners_off_thread(readings, ignored_programs).await?)
        }
        NvmlEvent::Xid(xid) => GpuEvent::Xid(xid),
    })
}

async fn find_owners_off_thread(
    readings: Readings,
    ignored_programs: Arc<[String]>,
) -> Result<GpuReadings, JoinError> {
    // The sample before a launch on an idle host lists no process, and needs no other thread.
    if readings.values().all(|reading| reading.processes.is_empty()) {
        return Ok(find_owners(readings, &ignored_programs));
    }
    spawn_blocking(move || find_owners(readings, &ignored_programs)).await
}

/// Blocks if any reading lists a process.
pub fn find_owners(readings: Readings, ignored_programs: &[String]) -> GpuReadings {
    let with_owner = |process: &GpuProcess| {
        let owner = gpu::owner_of(process.pid);
        let is_in_task = matches!(owner, Owner::Attempt(_));
        let is_harmless = !is_in_task && gpu::is_harmless(process, ignored_programs);
        OwnedProcess { pid: process.pid, memory_mib: process.memory_mib, owner, is_harmless }
    };
    let with_owners = |reading: Reading| GpuReading {
        utilization: reading.utilization,
        memory_used_mib: reading.memory_used_mib,
        problem: reading.problem,
        processes: reading.processes.iter().map(with_owner).collect(),
    };
    readings.into_iter().map(|(uuid, reading)| (uuid, with_owners(reading))).collect()
}
