//! Who holds which GPU, and which a task should get.

use std::collections::BTreeMap;

use crate::{
    gpu::Topology,
    model::{AttemptId, AttemptReport, BusyGpus, GPUS, Gpu, GpuKind, Launch, Scalar},
};

#[derive(Default)]
pub struct Ledger {
    /// In the order of their indexes.
    managed: Vec<Gpu>,
    topology: Topology,
    /// After a restart, an attempt that had let go of a GPU lists it again until it is torn down.
    held: BTreeMap<AttemptId, AttemptReport>,
    busy: BusyGpus,
}

pub enum Choice {
    /// In the order of their indexes, which is the order in which CUDA will number them.
    These(Vec<String>),
    /// Other attempts must end first.
    Held,
    /// There would be enough but for those that are busy.
    Busy,
    Never,
}

impl Ledger {
    pub fn manage(&mut self, gpus: Vec<Gpu>, topology: Topology) {
        (self.managed, self.topology) = (gpus, topology);
    }

    fn is_held(&self, uuid: &String) -> bool {
        self.held.values().any(|holder| holder.gpus.contains(uuid))
    }

    pub fn unheld(&self) -> Vec<String> {
        self.managed
            .iter()
            .map(|gpu| &gpu.uuid)
            .filter(|uuid| !self.is_held(uuid))
            .cloned()
            .collect()
    }

    pub fn choose(&self, launch: &Launch) -> Choice {
        let group = launch.grant.share_group.filter(|_| launch.spec.gpu.is_share);
        let sharers: Vec<_> = self
            .held
            .values()
            .filter(|held| group.is_some() && held.share_group == group)
            .collect();
        if let Some(first) = sharers.first() {
            let used =
                sharers.iter().fold(Scalar::ZERO, |sum, held| sum.plus(held.resources.get(GPUS)));
            let has_room = used.plus(launch.spec.resources.get(GPUS)) <= Scalar::ONE;
            // Whatever a master says, two users never share.
            return if first.gpus.iter().any(|gpu| self.busy.contains_key(gpu)) {
                Choice::Busy
            } else if has_room && first.user.uid == launch.user.uid {
                Choice::These(first.gpus.clone())
            } else {
                Choice::Held
            };
        }
        match self.choose_among(launch, |uuid| !self.is_held(uuid) && !self.busy.contains_key(uuid))
        {
            Some(chosen) => Choice::These(chosen),
            None if self.choose_among(launch, |uuid| !self.is_held(uuid)).is_some() => Choice::Busy,
            None if self.choose_among(launch, |_| true).is_some() => Choice::Held,
            None => Choice::Never,
        }
    }

    fn choose_among(
        &self,
        launch: &Launch,
        is_free: impl Fn(&String) -> bool,
    ) -> Option<Vec<String>> {
        let Some((resource, count)) = launch.spec.gpu_units() else { return Some(Vec::new()) };
        let mut by_kind: BTreeMap<Option<&GpuKind>, usize> = BTreeMap::new();
        (0..count)
            .for_each(|place| *by_kind.entry(launch.grant.kinds.get(place)).or_default() += 1);
        let mut chosen: Vec<&Gpu> = Vec::new();
        for (kind, count) in by_kind.into_iter().rev() {
            let is_fit = |gpu: &&Gpu| {
                gpu.resource() == resource
                    && launch.spec.gpu.admits(&gpu.kind())
                    && kind.is_none_or(|kind| *kind == gpu.kind())
            };
            let mut free: Vec<&Gpu> = self
                .managed
                .iter()
                .filter(is_fit)
                .filter(|gpu| is_free(&gpu.uuid) && !chosen.contains(gpu))
                .collect();
            if resource == GPUS {
                let best = self
                    .topology
                    .choose(&free.iter().map(|gpu| gpu.index).collect::<Vec<_>>(), count)?;
                free.retain(|gpu| best.contains(&gpu.index));
            }
            chosen.extend(free.get(..count)?);
        }
        chosen.sort_by_key(|gpu| gpu.index);
        Some(chosen.into_iter().map(|gpu| gpu.uuid.clone()).collect())
    }

    pub fn grant(&mut self, report: &AttemptReport) {
        if !report.gpus.is_empty() {
            self.held.insert(report.id, report.clone());
        }
    }

    pub fn release(&mut self, attempt: AttemptId) {
        self.held.remove(&attempt);
    }

    pub fn holders(&self) -> impl Iterator<Item = &AttemptReport> {
        self.held.values()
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
    fn a_gpu_that_two_recovered_attempts_list_is_held_until_both_have_ended() {
        let (gpu, mut ledger) = ("GPU-a".to_owned(), Ledger::default());
        let [running, ended] = [1, 2].map(|n| AttemptId(uuid::Uuid::from_u128(n)));
        for id in [running, ended] {
            ledger.grant(&AttemptReport { gpus: vec![gpu.clone()], ..AttemptReport::bare(id) });
        }
        ledger.release(ended);
        assert!(ledger.is_held(&gpu));
        ledger.release(running);
        assert!(!ledger.is_held(&gpu));
    }
}
