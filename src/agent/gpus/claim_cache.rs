//! Which GPUs other agents on this host have claimed, as of the last scan of the claim files.
//!
//! Only [`ClaimScan::run`] blocks. The cache may be out of date, and that is safe: a launch checks
//! the files again, under their lock.

use std::collections::BTreeMap;

use super::claims::Claims;
use crate::model::BusyGpus;

/// Scans finish in any order, and one may see a claim that this agent has made since it began. So
/// each scan and each grant takes a number, and for each GPU only the highest number counts.
#[derive(Default)]
pub struct ClaimCache {
    claimed: BusyGpus,
    last_number: u64,
    /// By UUID, the number of the scan or grant from which the GPU's state is known.
    known_as_of: BTreeMap<String, u64>,
}

pub struct ClaimScan {
    number: u64,
    gpus: Vec<String>,
}

pub struct FinishedScan {
    scan: ClaimScan,
    claimed: BusyGpus,
}

impl ClaimCache {
    pub fn claimed_among(&self, gpus: &[String]) -> BusyGpus {
        let mut claimed = self.claimed.clone();
        claimed.retain(|gpu, _| gpus.contains(gpu));
        claimed
    }

    /// `gpus` must be ones that no attempt of this agent is using.
    pub fn begin_scan(&mut self, gpus: Vec<String>) -> ClaimScan {
        self.last_number += 1;
        ClaimScan { number: self.last_number, gpus }
    }

    /// This agent is about to claim `gpus` itself.
    pub fn on_granted(&mut self, gpus: &[String]) {
        self.last_number += 1;
        for gpu in gpus {
            self.claimed.remove(gpu);
            self.known_as_of.insert(gpu.clone(), self.last_number);
        }
    }

    /// Returns true if the scan has found a change.
    pub fn on_scan_finished(&mut self, FinishedScan { scan, mut claimed }: FinishedScan) -> bool {
        let before = self.claimed.clone();
        for gpu in scan.gpus {
            if self.known_as_of.get(&gpu).is_some_and(|&number| number >= scan.number) {
                continue;
            }
            self.known_as_of.insert(gpu.clone(), scan.number);
            match claimed.remove(&gpu) {
                Some(why) => self.claimed.insert(gpu, why),
                None => self.claimed.remove(&gpu),
            };
        }
        self.claimed != before
    }
}

impl ClaimScan {
    pub fn include(&mut self, gpus: Vec<String>) {
        self.gpus.extend(gpus);
    }

    pub fn run(self, claims: &Claims) -> FinishedScan {
        FinishedScan { claimed: claims.claimed_among(&self.gpus), scan: self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Withheld;

    fn finding_all_claimed(scan: ClaimScan) -> FinishedScan {
        let claimed = scan.gpus.iter().map(|gpu| (gpu.clone(), Withheld::busy(""))).collect();
        FinishedScan { scan, claimed }
    }

    #[test]
    fn a_scan_that_sees_this_agents_later_claim_does_not_withhold_the_gpu() {
        let gpus = vec!["ours".to_owned(), "theirs".to_owned()];
        let mut cache = ClaimCache::default();
        let scan = cache.begin_scan(gpus.clone());
        cache.on_granted(&gpus[..1]);
        assert!(cache.on_scan_finished(finding_all_claimed(scan)));
        assert!(cache.claimed_among(&gpus).keys().eq(["theirs"]));
    }

    #[test]
    fn a_scan_that_finishes_after_a_newer_one_changes_nothing() {
        let gpus = vec!["gpu".to_owned()];
        let mut cache = ClaimCache::default();
        let older = cache.begin_scan(gpus.clone());
        let newer = cache.begin_scan(gpus.clone());
        cache.on_scan_finished(FinishedScan { scan: newer, claimed: BusyGpus::new() });
        assert!(!cache.on_scan_finished(finding_all_claimed(older)));
        assert!(cache.claimed_among(&gpus).is_empty());
    }
}
