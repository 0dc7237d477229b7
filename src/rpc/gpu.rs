//! Converts GPUs, grants and samples between the model and the wire.

use super::{non_empty, pb};
use crate::model::{
    BusyGpus, Gpu, GpuGrant, GpuKind, GpuSample, Samples, TaskSample, Usage, Withheld,
};

impl From<Gpu> for pb::Gpu {
    fn from(Gpu { uuid, index, minor, model, memory_mib, simulated, mig_profile }: Gpu) -> Self {
        Self {
            uuid,
            index,
            minor,
            model,
            memory_mib,
            simulated,
            mig_profile: mig_profile.unwrap_or_default(),
        }
    }
}

impl From<pb::Gpu> for Gpu {
    fn from(
        pb::Gpu { uuid, index, minor, model, memory_mib, simulated, mig_profile }: pb::Gpu,
    ) -> Self {
        Self {
            uuid,
            index,
            minor,
            model,
            memory_mib,
            simulated,
            mig_profile: non_empty(mig_profile),
        }
    }
}

impl From<GpuGrant> for pb::GpuGrant {
    fn from(GpuGrant { kinds, share_group }: GpuGrant) -> Self {
        let kinds = kinds
            .into_iter()
            .map(|GpuKind { model, memory_mib }| pb::GpuKind { model, memory_mib });
        Self { kinds: kinds.collect(), share_group }
    }
}

impl From<pb::GpuGrant> for GpuGrant {
    fn from(pb::GpuGrant { kinds, share_group }: pb::GpuGrant) -> Self {
        let kinds = kinds
            .into_iter()
            .map(|pb::GpuKind { model, memory_mib }| GpuKind { model, memory_mib });
        Self { kinds: kinds.collect(), share_group }
    }
}

impl From<BusyGpus> for pb::BusyGpus {
    fn from(busy: BusyGpus) -> Self {
        let quarantined = busy
            .iter()
            .filter(|(_, withheld)| withheld.is_quarantined)
            .map(|(uuid, _)| uuid.clone());
        Self {
            quarantined: quarantined.collect(),
            gpus: busy.into_iter().map(|(uuid, w)| (uuid, w.why)).collect(),
        }
    }
}

impl From<pb::BusyGpus> for BusyGpus {
    fn from(pb::BusyGpus { gpus, quarantined }: pb::BusyGpus) -> Self {
        let mut busy: Self =
            gpus.into_iter().map(|(uuid, why)| (uuid, Withheld::busy(why))).collect();
        for uuid in quarantined {
            busy.entry(uuid).or_insert(Withheld::busy("")).is_quarantined = true;
        }
        busy
    }
}

impl From<Usage> for pb::Usage {
    fn from(
        Usage { cpu_ms, peak_memory_bytes, mean_gpu_utilization, peak_gpu_memory_mib }: Usage,
    ) -> Self {
        Self { cpu_ms, peak_memory_bytes, mean_gpu_utilization, peak_gpu_memory_mib }
    }
}

impl From<pb::Usage> for Usage {
    fn from(
        pb::Usage { cpu_ms, peak_memory_bytes, mean_gpu_utilization, peak_gpu_memory_mib }: pb::Usage,
    ) -> Self {
        Self {
            cpu_ms,
            peak_memory_bytes,
            mean_gpu_utilization: percent(mean_gpu_utilization),
            peak_gpu_memory_mib,
        }
    }
}

fn percent(number: Option<u32>) -> Option<u32> {
    number.filter(|&number| number <= 100)
}

impl From<TaskSample> for pb::TaskSample {
    fn from(TaskSample { usage, gpu_utilization, gpu_memory_mib, note }: TaskSample) -> Self {
        Self {
            usage: Some(usage.into()),
            gpu_utilization,
            gpu_memory_mib,
            note: note.unwrap_or_default(),
        }
    }
}

impl From<Samples> for pb::Samples {
    fn from(Samples { gpus, attempts, is_interim }: Samples) -> Self {
        let gpu = |GpuSample { utilization, memory_used_mib, idle_ms, note }| pb::GpuSample {
            utilization,
            memory_used_mib,
            idle_ms,
            note: note.unwrap_or_default(),
        };
        Self {
            gpus: gpus.into_iter().map(|(uuid, sample)| (uuid, gpu(sample))).collect(),
            attempts: attempts
                .into_iter()
                .map(|(id, sample)| (id.to_string(), sample.into()))
                .collect(),
            is_interim,
        }
    }
}

impl From<pb::Samples> for Samples {
    fn from(pb::Samples { gpus, attempts, is_interim }: pb::Samples) -> Self {
        let gpu = |pb::GpuSample { utilization, memory_used_mib, idle_ms, note }| GpuSample {
            utilization: percent(utilization),
            memory_used_mib,
            idle_ms,
            note: non_empty(note),
        };
        let task = |pb::TaskSample { usage, gpu_utilization, gpu_memory_mib, note }| TaskSample {
            usage: usage.unwrap_or_default().into(),
            gpu_utilization: percent(gpu_utilization),
            gpu_memory_mib,
            note: non_empty(note),
        };
        Self {
            gpus: gpus.into_iter().map(|(uuid, sample)| (uuid, gpu(sample))).collect(),
            attempts: attempts
                .into_iter()
                .filter_map(|(id, sample)| Some((id.parse().ok()?, task(sample))))
                .collect(),
            is_interim,
        }
    }
}
