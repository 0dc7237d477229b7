//! GPUs: what an agent has, what a task wants of them, and how they are used.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{AttemptId, GPUS, pb, wire::non_empty};

/// With a profile, the name of the resource that counts such MIG instances.
pub const MIG_PREFIX: &str = "mig-";

/// What can be granted: a whole GPU, or one MIG instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    /// A MIG instance has the index and the minor of its GPU.
    pub index: u32,
    pub minor: u32,
    pub model: String,
    pub memory_mib: Option<u64>,
    pub simulated: bool,
    /// Such as `1g.10gb`.
    pub mig_profile: Option<String>,
}

pub fn mig_resource(profile: &str) -> String {
    format!("{MIG_PREFIX}{}", profile.to_ascii_lowercase().replace('+', "-"))
}

impl Gpu {
    /// The name of the resource that counts this GPU or instance.
    pub fn resource(&self) -> String {
        self.mig_profile.as_deref().map_or_else(|| GPUS.to_owned(), mig_resource)
    }

    pub fn kind(&self) -> GpuKind {
        GpuKind { memory_mib: self.memory_mib, model: self.model.clone() }
    }
}

/// GPUs of one kind can stand in for each other. The smallest sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuKind {
    pub memory_mib: Option<u64>,
    pub model: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuRequest {
    /// Part of the model's name, in any case.
    pub model: Option<String>,
    pub least_memory_mib: Option<u64>,
    /// The task asks for a fraction of one GPU, which its user's other tasks may share.
    pub is_share: bool,
}

impl GpuRequest {
    pub fn admits(&self, kind: &GpuKind) -> bool {
        let is_named = |part: &String| kind.model.to_lowercase().contains(&part.to_lowercase());
        self.model.as_ref().is_none_or(is_named)
            && kind.memory_mib.map(nominal_mib) >= self.least_memory_mib
    }

    /// Older agents compare the request with the memory that a GPU reports, which is less than its
    /// nominal size. This lowers the request to the least that a matching GPU of theirs reports.
    pub fn in_reported_sizes(&self, gpus: &[Gpu]) -> Self {
        let admitted = gpus.iter().filter(|gpu| self.admits(&gpu.kind()));
        let least = admitted.map(|gpu| gpu.memory_mib).fold(self.least_memory_mib, Option::min);
        Self { least_memory_mib: least, ..self.clone() }
    }
}

impl From<GpuRequest> for pb::GpuWish {
    fn from(GpuRequest { model, least_memory_mib, is_share }: GpuRequest) -> Self {
        Self { model: model.unwrap_or_default(), least_memory_mib, share: is_share }
    }
}

impl From<pb::GpuWish> for GpuRequest {
    fn from(pb::GpuWish { model, least_memory_mib, share }: pb::GpuWish) -> Self {
        Self { model: non_empty(model), least_memory_mib, is_share: share }
    }
}

/// The size that a GPU which reports `mib` is sold as. The driver keeps a little for itself, and on
/// cards of the listed sizes ECC can take a sixteenth more.
fn nominal_mib(mib: u64) -> u64 {
    const GIB_WITH_ECC: [u64; 7] = [8, 12, 16, 20, 24, 32, 48];
    let mut sizes =
        GIB_WITH_ECC.into_iter().map(|gib| gib << 10).chain(mib.checked_next_multiple_of(1 << 10));
    let is_near = |&size: &u64| (size / 25 * 23..=size).contains(&mib);
    sizes.find(is_near).unwrap_or(mib)
}

/// What the master has settled about a task's GPUs. The agent picks the GPUs themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuGrant {
    /// The kind of each GPU, on a host that has several kinds.
    pub kinds: Vec<GpuKind>,
    /// Tasks on one agent with the same number share a GPU.
    pub share_group: Option<u64>,
}

/// The GPUs that an agent cannot grant now, by UUID.
pub type BusyGpus = BTreeMap<String, Withheld>;

#[derive(Clone, Debug, PartialEq)]
pub struct Withheld {
    pub why: String,
    pub is_quarantined: bool,
}

impl Withheld {
    pub fn busy(why: impl Into<String>) -> Self {
        Self { why: why.into(), is_quarantined: false }
    }
}

/// What one attempt has used. `None` is unknown, and never means zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub cpu_ms: Option<u64>,
    pub peak_memory_bytes: Option<u64>,
    /// In percent, over all its GPUs and samples.
    pub mean_gpu_utilization: Option<u32>,
    pub peak_gpu_memory_mib: Option<u64>,
}

impl Usage {
    /// Merges in earlier figures, which an agent forgets when it restarts.
    pub fn or(self, earlier: Self) -> Self {
        Self {
            cpu_ms: self.cpu_ms.max(earlier.cpu_ms),
            peak_memory_bytes: self.peak_memory_bytes.max(earlier.peak_memory_bytes),
            mean_gpu_utilization: self.mean_gpu_utilization.or(earlier.mean_gpu_utilization),
            peak_gpu_memory_mib: self.peak_gpu_memory_mib.max(earlier.peak_gpu_memory_mib),
        }
    }
}

/// One sampling of an agent's GPUs and tasks. It is never stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Samples {
    pub gpus: BTreeMap<String, GpuSample>,
    pub attempts: BTreeMap<AttemptId, TaskSample>,
    /// The sample repeats the last readings, and is sent only to show the progress of a pull.
    pub is_interim: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuSample {
    pub utilization: Option<u32>,
    pub memory_used_mib: Option<u64>,
    /// How long the GPU has been granted and unused.
    pub idle_ms: Option<u64>,
    pub note: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskSample {
    pub usage: Usage,
    pub gpu_utilization: Option<u32>,
    pub gpu_memory_mib: Option<u64>,
    pub note: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_has_the_size_on_its_box_and_no_more() {
        for (model, mib, gib) in [
            ("H100", 81559, 80),
            ("A100", 40960, 40),
            ("H200", 143_771, 141),
            ("H100 NVL", 95830, 94),
            ("L40S", 46068, 48),
            ("A10G", 22731, 24),
            ("T4", 15109, 16),
            ("RTX 2080 Ti", 11264, 11),
            ("MIG 1g.10gb", 9728, 10),
        ] {
            let kind = GpuKind { memory_mib: Some(mib), model: model.to_owned() };
            let request = |mib| GpuRequest { least_memory_mib: Some(mib), ..GpuRequest::default() };
            assert!(request(gib << 10).admits(&kind), "{model}");
            assert!(!request((gib << 10) + 1).admits(&kind), "{model}");
        }
    }

    #[test]
    fn an_agent_is_asked_for_no_more_than_the_gpus_that_will_do_report() {
        let gpu = |mib| Gpu {
            uuid: String::new(),
            index: 0,
            minor: 0,
            model: String::new(),
            memory_mib: Some(mib),
            simulated: false,
            mig_profile: None,
        };
        let gpus = [46068, 81559, 143_771].map(gpu);
        for (asked, sent) in [(Some(80 << 10), Some(81559)), (Some(999), Some(999)), (None, None)] {
            let request = GpuRequest { least_memory_mib: asked, ..GpuRequest::default() };
            assert_eq!(request.in_reported_sizes(&gpus).least_memory_mib, sent);
        }
    }
}
