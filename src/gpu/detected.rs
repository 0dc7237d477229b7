//! A GPU as the driver lists it.

use serde::{Deserialize, Serialize};

use crate::model::Gpu;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DetectedGpu {
    pub gpu: Gpu,
    pub bus_id: Option<String>,
    /// Set in MIG mode, in which the GPU is offered only as these.
    pub instances: Option<Vec<Instance>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub gpu: Gpu,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

impl DetectedGpu {
    /// An instance has the index and the minor of its GPU.
    pub fn set_place(&mut self, index: u32, minor: u32) {
        let instances = self.instances.iter_mut().flatten().map(|instance| &mut instance.gpu);
        for gpu in instances.chain([&mut self.gpu]) {
            gpu.index = index;
            gpu.minor = minor;
        }
    }

    /// What it can be granted as.
    pub fn units(&self) -> impl Iterator<Item = &Gpu> {
        let whole = self.instances.is_none().then_some(&self.gpu);
        whole.into_iter().chain(self.instances.iter().flatten().map(|instance| &instance.gpu))
    }
}
