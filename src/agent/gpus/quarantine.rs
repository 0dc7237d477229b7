//! The GPUs that are out of service until an operator resumes them.
//!
//! A change takes effect at once, in memory. A blocking pool then writes it to `quarantine.json`.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};

use crate::{
    agent::blocking_pool::BlockingPool,
    gpu::{DetectedGpu, nvml::Quarantined},
    os::{disk, if_present},
};

#[derive(Clone, Serialize, Deserialize)]
pub struct QuarantinedGpu {
    /// The GPU as it was last seen, so that it can be shown when NVML no longer lists it.
    pub found: DetectedGpu,
    pub why: String,
}

/// By the UUID of the whole GPU.
type Entries = BTreeMap<String, QuarantinedGpu>;

pub struct Quarantine {
    path: PathBuf,
    entries: Entries,
    /// The latest entries, until a job takes them to write. So the order of jobs does not matter.
    unwritten: Arc<Mutex<Option<Entries>>>,
    /// It has one thread, so that two writes cannot pass each other.
    writer: BlockingPool,
}

impl Quarantine {
    /// Blocks, and is for startup.
    pub fn load(path: PathBuf) -> io::Result<Self> {
        let entries = match if_present(fs_err::read(&path))? {
            None => BTreeMap::new(),
            Some(bytes) => serde_json::from_slice(&bytes).map_err(|error| {
                let help = "help: deleting it lifts every quarantine on this host";
                io::Error::other(format!("{} is damaged: {error}\n  {help}", path.display()))
            })?,
        };
        Ok(Self { path, entries, unwritten: Arc::default(), writer: BlockingPool::new(1) })
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    /// The GPUs that NVML must not open.
    pub fn gpus(&self) -> Quarantined {
        self.entries.iter().map(|(uuid, gpu)| (uuid.clone(), gpu.found.bus_id.clone())).collect()
    }

    pub fn add(&mut self, gpu: QuarantinedGpu) {
        self.entries.insert(gpu.found.gpu.uuid.clone(), gpu);
        self.store();
    }

    /// Returns false if the GPU was not quarantined.
    pub fn remove(&mut self, uuid: &str) -> bool {
        let was_quarantined = self.entries.remove(uuid).is_some();
        if was_quarantined {
            self.store();
        }
        was_quarantined
    }

    pub fn is_stored(&self) -> bool {
        self.writer.is_idle()
    }

    pub async fn until_stored(&self) {
        self.writer.until_idle().await;
    }

    /// If this fails, the quarantine still holds until the agent exits.
    fn store(&self) {
        *self.unwritten.lock().unwrap_or_else(PoisonError::into_inner) = Some(self.entries.clone());
        let unwritten = self.unwritten.clone();
        let path = self.path.clone();
        self.writer.spawn(move || {
            let latest = unwritten.lock().unwrap_or_else(PoisonError::into_inner).take();
            if let Some(entries) = latest
                && let Err(error) = write(&path, &entries)
            {
                tracing::error!("cannot store {}: {error}", path.display());
            }
        });
    }
}

fn write(path: &Path, entries: &Entries) -> io::Result<()> {
    disk::replace(path, &serde_json::to_vec_pretty(entries)?)
}
