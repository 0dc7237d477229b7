//! Who holds which GPU.

use std::collections::BTreeMap;

use crate::model::{AttemptId, BusyGpus};

pub struct Ledger {
    /// UUIDs, in the order of their indexes.
    managed: Vec<String>,
    holders: BTreeMap<String, AttemptId>,
    busy: BusyGpus,
}

impl Ledger {
    pub fn new(managed: Vec<String>) -> Self {
        Self { managed, holders: BTreeMap::new(), busy: BusyGpus::new() }
    }

    pub fn len(&self) -> usize {
        self.managed.len()
    }

    pub fn unheld(&self) -> Vec<String> {
        self.managed.iter().filter(|gpu| !self.holders.contains_key(*gpu)).cloned().collect()
    }

    /// In the order of their indexes, which is the order in which CUDA will number them.
    pub fn choose(&self, count: usize) -> Option<Vec<String>> {
        let free = self.unheld().into_iter().filter(|gpu| !self.busy.contains_key(gpu));
        Some(free.take(count).collect::<Vec<_>>()).filter(|chosen| chosen.len() == count)
    }

    pub fn grant(&mut self, attempt: AttemptId, gpus: &[String]) {
        self.holders.extend(gpus.iter().map(|gpu| (gpu.clone(), attempt)));
    }

    pub fn release(&mut self, attempt: AttemptId) {
        self.holders.retain(|_, holder| *holder != attempt);
    }

    pub fn busy(&self) -> &BusyGpus {
        &self.busy
    }

    /// Says whether that is a change.
    pub fn set_busy(&mut self, busy: BusyGpus) -> bool {
        std::mem::replace(&mut self.busy, busy) != self.busy
    }
}
