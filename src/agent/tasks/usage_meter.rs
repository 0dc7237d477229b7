//! Adds up what one attempt uses, from a sample every few seconds.
//!
//! Only [`CgroupUsage::read`] blocks. The rest is arithmetic.

use crate::{
    agent::gpus::readings::GpuReading,
    containerizer::Cgroups,
    gpu::Owner,
    model::{AttemptId, TaskSample, Usage},
};

pub struct CgroupUsage {
    cpu_ms: Option<u64>,
    memory_bytes: Option<u64>,
}

impl CgroupUsage {
    pub fn read(cgroups: &Cgroups) -> Self {
        Self { cpu_ms: cgroups.cpu_ms(), memory_bytes: cgroups.memory_bytes_without_cache() }
    }
}

#[derive(Default)]
pub struct UsageMeter {
    /// Over all of the attempt's GPUs and samples.
    gpu_utilization: Mean,
    latest: TaskSample,
}

impl UsageMeter {
    pub fn total(&self) -> Usage {
        self.latest.usage
    }

    pub fn latest(&self) -> &TaskSample {
        &self.latest
    }

    pub fn add_sample(
        &mut self,
        attempt: AttemptId,
        cgroups: CgroupUsage,
        gpus: &[&GpuReading],
        is_share: bool,
    ) {
        let mut utilization_now = Mean::default();
        for percent in gpus.iter().filter_map(|gpu| gpu.utilization) {
            utilization_now.add(percent);
            self.gpu_utilization.add(percent);
        }
        let gpu_memory_mib = if gpus.is_empty() {
            None
        } else if is_share {
            gpus.iter().map(|gpu| memory_of_processes(gpu, attempt)).sum()
        } else {
            gpus.iter().map(|gpu| gpu.memory_used_mib).sum()
        };
        let usage = Usage {
            cpu_ms: cgroups.cpu_ms,
            peak_memory_bytes: cgroups.memory_bytes,
            mean_gpu_utilization: self.gpu_utilization.rounded(),
            peak_gpu_memory_mib: gpu_memory_mib,
        };
        self.latest = TaskSample {
            usage: usage.or(self.total()),
            gpu_utilization: utilization_now.rounded(),
            gpu_memory_mib,
            note: None,
        };
    }
}

/// In MiB. `None` if the driver does not give it for one of the attempt's processes.
fn memory_of_processes(gpu: &GpuReading, attempt: AttemptId) -> Option<u64> {
    let own = gpu.processes.iter().filter(|process| process.owner == Owner::Attempt(attempt));
    own.map(|process| process.memory_mib).sum()
}

#[derive(Default)]
struct Mean {
    sum: u64,
    count: u64,
}

impl Mean {
    fn add(&mut self, value: u32) {
        self.sum += u64::from(value);
        self.count += 1;
    }

    fn rounded(&self) -> Option<u32> {
        let mean = (self.sum + self.count / 2).checked_div(self.count)?;
        Some(mean as u32)
    }
}
