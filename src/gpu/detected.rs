//! A GPU as the driver describes it, before and after it has been opened.

use serde::{Deserialize, Serialize};

use crate::model::Gpu;

/// What is known about a GPU before it is opened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuIdentity {
    /// The index that NVML would give it if every GPU worked.
    pub index: u32,
    pub minor: u32,
    pub bus_id: Option<String>,
    /// The driver learns the UUID only when the GPU is first opened after a boot.
    pub uuid: Option<String>,
    pub model: Option<String>,
}

impl GpuIdentity {
    /// Describes a GPU that has not been opened, with placeholders for what is not known.
    pub fn to_detected(&self) -> DetectedGpu {
        let bus_id = self.bus_id.as_deref().unwrap_or_default();
        let gpu = Gpu {
            uuid: self.uuid.clone().unwrap_or_else(|| format!("GPU-unknown-{bus_id}")),
            index: self.index,
            minor: self.minor,
            model: self.model.clone().unwrap_or_else(|| "unknown".to_owned()),
            memory_mib: None,
            simulated: false,
            mig_profile: None,
        };
        DetectedGpu { gpu, bus_id: self.bus_id.clone(), instances: None }
    }
}

/// A physical GPU. It is stored in the quarantine file, so its field names are a format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DetectedGpu {
    pub gpu: Gpu,
    pub bus_id: Option<String>,
    /// `Some` in MIG mode, in which only these instances are offered and not the whole GPU.
    pub instances: Option<Vec<Instance>>,
}

/// A MIG instance, with the driver's ids of its GPU instance and compute instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub gpu: Gpu,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

impl DetectedGpu {
    /// Sets the index and minor of the GPU and of its MIG instances, which share them.
    pub fn set_index_and_minor(&mut self, index: u32, minor: u32) {
        let instances = self.instances.iter_mut().flatten().map(|instance| &mut instance.gpu);
        for gpu in instances.chain([&mut self.gpu]) {
            gpu.index = index;
            gpu.minor = minor;
        }
    }

    /// What can be granted to tasks: the whole GPU or, in MIG mode, each of its instances.
    pub fn units(&self) -> impl Iterator<Item = &Gpu> {
        let whole = self.instances.is_none().then_some(&self.gpu);
        whole.into_iter().chain(self.instances.iter().flatten().map(|instance| &instance.gpu))
    }
}
