//! Which attempt holds which GPU, and which GPUs a new launch should get.

use std::collections::BTreeMap;

use crate::{
    gpu::Topology,
    model::{AttemptId, AttemptReport, BusyGpus, GPUS, Gpu, GpuKind, Launch, Scalar},
};

#[derive(Clone, Default)]
pub struct GpuAssignments {
    /// The GPUs that this agent may grant, in the order of their indexes.
    managed: Vec<Gpu>,
    topology: Topology,
    /// The attempts that hold GPUs. After a restart two may list the same whole GPU: an ended one
    /// is recovered with the GPU that it had released, and keeps it until it is torn down again.
    holders: BTreeMap<AttemptId, AttemptReport>,
    /// The GPUs that the host withholds.
    busy: BusyGpus,
}

pub enum Choice {
    /// The UUIDs in the order of their indexes, which is the order in which CUDA will number them.
    Granted(Vec<String>),
    /// Other attempts must end first.
    Held,
    /// There would be enough GPUs if none were withheld.
    Busy,
    /// The agent has too few suitable GPUs, even when all are free.
    Impossible,
}

impl GpuAssignments {
    pub fn set_managed(&mut self, gpus: Vec<Gpu>, topology: Topology) {
        self.managed = gpus;
        self.topology = topology;
    }

    fn is_held(&self, uuid: &String) -> bool {
        self.holders.values().any(|holder| holder.gpus.contains(uuid))
    }

    pub fn unheld(&self) -> Vec<String> {
        let uuids = self.managed.iter().map(|gpu| &gpu.uuid);
        uuids.filter(|uuid| !self.is_held(uuid)).cloned().collect()
    }

    pub fn holders_of(&self, gpus: &[String]) -> Vec<AttemptId> {
        let holds_any = |holder: &&AttemptReport| holder.gpus.iter().any(|gpu| gpus.contains(gpu));
        self.holders.values().filter(holds_any).map(|holder| holder.id).collect()
    }

    pub fn choose(&self, launch: &Launch) -> Choice {
        if let Some(choice) = self.choose_shared(launch) {
            return choice;
        }
        let is_unheld = |uuid: &String| !self.is_held(uuid);
        let is_free = |uuid: &String| is_unheld(uuid) && !self.busy.contains_key(uuid);
        match self.choose_among(launch, is_free) {
            Some(chosen) => Choice::Granted(chosen),
            None if self.choose_among(launch, is_unheld).is_some() => Choice::Busy,
            None if self.choose_among(launch, |_| true).is_some() => Choice::Held,
            None => Choice::Impossible,
        }
    }

    /// `None` unless the launch is for a share of a GPU that its share group already holds.
    fn choose_shared(&self, launch: &Launch) -> Option<Choice> {
        let group = launch.grant.share_group.filter(|_| launch.spec.gpu.is_share)?;
        let sharers: Vec<&AttemptReport> =
            self.holders.values().filter(|holder| holder.share_group == Some(group)).collect();
        let first = sharers.first()?;
        let used =
            sharers.iter().fold(Scalar::ZERO, |sum, sharer| sum.plus(sharer.resources.get(GPUS)));
        let has_room = used.plus(launch.spec.resources.get(GPUS)) <= Scalar::ONE;
        // Two users never share a GPU, even if a master asks for that.
        let is_same_user = first.user.uid == launch.user.uid;
        Some(if first.gpus.iter().any(|gpu| self.busy.contains_key(gpu)) {
            Choice::Busy
        } else if has_room && is_same_user {
            Choice::Granted(first.gpus.clone())
        } else {
            Choice::Held
        })
    }

    /// The best GPUs for the launch among those that pass `is_free`, or `None` if there are too few.
    fn choose_among(
        &self,
        launch: &Launch,
        is_free: impl Fn(&String) -> bool,
    ) -> Option<Vec<String>> {
        let Some((resource, count)) = launch.spec.gpu_units() else { return Some(Vec::new()) };
        // How many of each kind the master has granted. `None` stands for any kind.
        let mut wanted: BTreeMap<Option<&GpuKind>, usize> = BTreeMap::new();
        for position in 0..count {
            *wanted.entry(launch.grant.kinds.get(position)).or_default() += 1;
        }
        let mut chosen: Vec<&Gpu> = Vec::new();
        // In reverse, so that "any kind" comes last and takes no GPU that a named kind needs.
        for (kind, count) in wanted.into_iter().rev() {
            let is_suitable = |gpu: &&Gpu| {
                gpu.resource() == resource
                    && launch.spec.gpu.admits(&gpu.kind())
                    && kind.is_none_or(|kind| *kind == gpu.kind())
            };
            let mut candidates: Vec<&Gpu> = self.managed.iter().filter(is_suitable).collect();
            candidates.retain(|gpu| is_free(&gpu.uuid) && !chosen.contains(gpu));
            // MIG instances have no links between them, so only whole GPUs go by the topology.
            if resource == GPUS {
                let indexes: Vec<u32> = candidates.iter().map(|gpu| gpu.index).collect();
                let best = self.topology.choose(&indexes, count)?;
                candidates.retain(|gpu| best.contains(&gpu.index));
            }
            chosen.extend(candidates.get(..count)?);
        }
        chosen.sort_by_key(|gpu| gpu.index);
        Some(chosen.into_iter().map(|gpu| gpu.uuid.clone()).collect())
    }

    pub fn grant(&mut self, report: &AttemptReport) {
        if !report.gpus.is_empty() {
            self.holders.insert(report.id, report.clone());
        }
    }

    pub fn release(&mut self, attempt: AttemptId) {
        self.holders.remove(&attempt);
    }

    pub fn busy(&self) -> &BusyGpus {
        &self.busy
    }

    /// Returns true if that is a change.
    pub fn set_busy(&mut self, busy: BusyGpus) -> bool {
        let has_changed = busy != self.busy;
        self.busy = busy;
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_two_recovered_attempts_list_is_held_until_both_have_ended() {
        let gpu = "GPU-a".to_owned();
        let mut assignments = GpuAssignments::default();
        let [running, ended] = [1, 2].map(|n| AttemptId(uuid::Uuid::from_u128(n)));
        for id in [running, ended] {
            assignments
                .grant(&AttemptReport { gpus: vec![gpu.clone()], ..AttemptReport::bare(id) });
        }
        assignments.release(ended);
        assert!(assignments.is_held(&gpu));
        assignments.release(running);
        assert!(!assignments.is_held(&gpu));
    }
}
