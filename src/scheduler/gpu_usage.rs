//! What the `gpus` count of an agent does not say: which kinds of GPU are in use, and which GPUs
//! are shared by tasks that each asked for a fraction.

use std::collections::BTreeMap;

use super::job::Job;
use crate::model::{GPUS, GpuGrant, GpuKind, Scalar};

/// A number of whole GPUs for each kind.
pub(super) type KindCounts = BTreeMap<GpuKind, u32>;

/// One GPU that tasks of one user share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SharedGpu {
    /// The index of the offer's pool that the whole GPU is charged to.
    pub pool: usize,
    /// Its kind, on a host that has several kinds. Otherwise empty.
    pub kinds: Vec<GpuKind>,
    /// The fraction in use, by uid. There can be two uids after a store is restored from a backup:
    /// a task that ended long ago is then counted beside another user's.
    pub used: BTreeMap<u32, Scalar>,
}

impl SharedGpu {
    pub fn left(&self) -> Scalar {
        self.used
            .values()
            .fold(Scalar::ONE, |left, used| left.checked_sub(*used).unwrap_or_default())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GpuUsage {
    /// The GPUs in use, shared ones included. Empty on a host that has only one kind.
    by_kind: KindCounts,
    /// By `GpuGrant::share_group`.
    pub shared: BTreeMap<u64, SharedGpu>,
}

impl GpuUsage {
    /// Counts one GPU as used for each entry of `kinds`.
    pub fn add(&mut self, kinds: &[GpuKind]) {
        for kind in kinds {
            *self.by_kind.entry(kind.clone()).or_default() += 1;
        }
    }

    pub fn remove(&mut self, kinds: &[GpuKind]) {
        for kind in kinds {
            if let Some(count) = self.by_kind.get_mut(kind) {
                *count -= 1;
            }
        }
        self.by_kind.retain(|_, count| *count > 0);
    }

    /// The kind of each free GPU that the job accepts. The smallest comes first, so that the large
    /// ones stay free.
    pub fn free_for<'a>(
        &'a self,
        offered: &'a KindCounts,
        job: &'a Job,
    ) -> impl Iterator<Item = &'a GpuKind> {
        let accepted = offered.iter().filter(|(kind, _)| job.shape().gpu.admits(kind));
        accepted.flat_map(|(kind, count)| {
            let used = self.by_kind.get(kind).copied().unwrap_or(0);
            std::iter::repeat_n(kind, count.saturating_sub(used) as usize)
        })
    }

    /// The shared GPUs that the job may join, each with how many more of its tasks fit there.
    pub fn joinable<'a>(
        &'a self,
        offered: &'a KindCounts,
        job: &'a Job,
        may_use_pool: impl Fn(usize) -> bool + 'a,
    ) -> impl Iterator<Item = (GpuGrant, u64)> {
        let request = &job.shape().gpu;
        let thousandths_per_task = job.footprint.get(GPUS).thousandths().max(1);
        self.shared.iter().filter_map(move |(&group, gpu)| {
            let kind = gpu.kinds.first().or(offered.keys().next());
            let is_accepted = kind.is_none_or(|kind| request.admits(kind));
            let used_by_user = *gpu.used.get(&job.request.uid)?;
            let tasks = Scalar::ONE.checked_sub(used_by_user)?.thousandths() / thousandths_per_task;
            let may_join =
                request.is_share && gpu.used.len() == 1 && is_accepted && may_use_pool(gpu.pool);
            (may_join && tasks > 0)
                .then(|| (GpuGrant { kinds: gpu.kinds.clone(), share_group: Some(group) }, tasks))
        })
    }
}
