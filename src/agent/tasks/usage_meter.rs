//! Adds up what one attempt uses, from a look every few seconds.

use std::time::Instant;

use crate::{
    containerizer::Cgroups,
    gpu::{self, Owner, nvml::Reading},
    model::{AttemptId, TaskSample, Usage},
};

#[derive(Default)]
pub struct Meter {
    pub usage: Usage,
    /// The sum of all readings of utilization, and their number.
    utilization: (u64, u64),
    pub latest: TaskSample,
}

impl Meter {
    pub fn sample(&mut self, id: AttemptId, cgroups: &Cgroups, gpus: &[&Reading], is_share: bool) {
        let percents: Vec<u64> =
            gpus.iter().filter_map(|gpu| gpu.utilization.map(Into::into)).collect();
        let mean =
            |(sum, count): (u64, u64)| (count > 0).then(|| ((sum + count / 2) / count) as u32);
        let now = (percents.iter().sum(), percents.len() as u64);
        self.utilization = (self.utilization.0 + now.0, self.utilization.1 + now.1);
        let own_memory = |gpu: &&Reading| match is_share {
            true => gpu
                .processes
                .iter()
                .filter(|process| gpu::owner_of(process.pid) == Owner::Attempt(id))
                .map(|process| process.memory_mib)
                .sum(),
            false => gpu.memory_used_mib,
        };
        let gpu_memory_mib =
            gpus.iter().map(own_memory).sum::<Option<u64>>().filter(|_| !gpus.is_empty());
        let latest = Usage {
            cpu_ms: cgroups.cpu_ms(),
            peak_memory_bytes: cgroups.peak_memory_bytes(),
            mean_gpu_utilization: mean(self.utilization),
            peak_gpu_memory_mib: gpu_memory_mib,
        };
        self.usage = latest.or(self.usage);
        self.latest = TaskSample {
            usage: self.usage,
            gpu_utilization: mean(now),
            gpu_memory_mib,
            note: None,
        };
    }
}

/// Since when a granted GPU has been unused, and by which attempt.
pub struct Idleness {
    pub holder: AttemptId,
    pub since: Instant,
}
