//! The GPUs that are out of service until an operator says otherwise.

use std::{collections::BTreeMap, io, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    gpu::{DetectedGpu, nvml::Quarantined},
    os::{disk, if_present},
};

#[derive(Serialize, Deserialize)]
pub struct Case {
    /// As it was last seen, so that it can be shown when NVML no longer lists it.
    pub found: DetectedGpu,
    pub why: String,
}

pub struct Quarantine {
    path: PathBuf,
    /// By the UUID of the whole GPU.
    pub cases: BTreeMap<String, Case>,
}

impl Quarantine {
    pub fn load(path: PathBuf) -> io::Result<Self> {
        let cases = match if_present(fs_err::read(&path))? {
            None => BTreeMap::new(),
            Some(bytes) => serde_json::from_slice(&bytes).map_err(|error| {
                let help = "help: deleting it lifts every quarantine on this host";
                io::Error::other(format!("{} is damaged: {error}\n  {help}", path.display()))
            })?,
        };
        Ok(Self { path, cases })
    }

    pub fn gpus(&self) -> Quarantined {
        self.cases.iter().map(|(uuid, case)| (uuid.clone(), case.found.bus_id.clone())).collect()
    }

    /// It holds for this agent even if it cannot be stored.
    pub fn store(&self) {
        let stored = serde_json::to_vec_pretty(&self.cases).map_err(Into::into);
        if let Err(error) = stored.and_then(|bytes| disk::replace(&self.path, &bytes)) {
            tracing::error!("cannot store {}: {error}", self.path.display());
        }
    }
}
