//! Who holds which GPU.

use std::collections::BTreeMap;

use crate::model::{AttemptId, BusyGpus};

pub struct Ledger {
    /// UUIDs, in the order of their indexes.
    managed: Vec<String>,
    /// After a restart, an attempt that had let go of a GPU lists it again until it is torn down.
    held: BTreeMap<AttemptId, Vec<String>>,
    busy: BusyGpus,
}

impl Ledger {
    pub fn new(managed: Vec<String>) -> Self {
        Self { managed, held: BTreeMap::new(), busy: BusyGpus::new() }
    }

    pub fn len(&self) -> usize {
        self.managed.len()
    }

    pub fn unheld(&self) -> Vec<String> {
        let is_held = |gpu: &String| self.held.values().any(|gpus| gpus.contains(gpu));
        self.managed.iter().filter(|gpu| !is_held(gpu)).cloned().collect()
    }

    /// In the order of their indexes, which is the order in which CUDA will number them.
    pub fn choose(&self, count: usize) -> Option<Vec<String>> {
        let free = self.unheld().into_iter().filter(|gpu| !self.busy.contains_key(gpu));
        Some(free.take(count).collect::<Vec<_>>()).filter(|chosen| chosen.len() == count)
    }

    pub fn grant(&mut self, attempt: AttemptId, gpus: &[String]) {
        if !gpus.is_empty() {
            self.held.insert(attempt, gpus.to_vec());
        }
    }

    pub fn release(&mut self, attempt: AttemptId) {
        self.held.remove(&attempt);
    }

    pub fn busy(&self) -> &BusyGpus {
        &self.busy
    }

    /// Says whether that is a change.
    pub fn set_busy(&mut self, busy: BusyGpus) -> bool {
        std::mem::replace(&mut self.busy, busy) != self.busy
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_two_recovered_attempts_list_is_free_only_after_both() {
        let (gpus, [running, ended]) =
            (["GPU-a".to_owned()], [1, 2].map(|n| AttemptId(uuid::Uuid::from_u128(n))));
        let mut ledger = Ledger::new(gpus.to_vec());
        ledger.grant(running, &gpus);
        ledger.grant(ended, &gpus);
        ledger.release(ended);
        assert_eq!(ledger.choose(1), None);
        ledger.release(running);
        assert_eq!(ledger.choose(1), Some(gpus.to_vec()));
    }
}
