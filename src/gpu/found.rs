//! A GPU as the driver lists it.

use serde::{Deserialize, Serialize};

use crate::model::Gpu;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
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

impl Found {
    /// What it can be granted as.
    pub fn units(&self) -> impl Iterator<Item = &Gpu> {
        let whole = self.instances.is_none().then_some(&self.gpu);
        whole.into_iter().chain(self.instances.iter().flatten().map(|instance| &instance.gpu))
    }
}
