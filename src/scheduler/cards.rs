//! What the count of `gpus` does not say: which kinds an agent has, and which GPUs are shared.

use std::collections::BTreeMap;

use super::job::Job;
use crate::model::{GPUS, GpuGrant, GpuKind, Scalar};

/// How many whole GPUs of each kind.
pub(super) type Kinds = BTreeMap<GpuKind, u32>;

/// One GPU that tasks of one user share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shared {
    /// The pool that the whole GPU is charged to.
    pub pool: usize,
    /// One, on a host that has several kinds.
    pub kinds: Vec<GpuKind>,
    /// By uid. After a restore, a task that has long ended may be here beside another user's.
    pub used: BTreeMap<u32, Scalar>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cards {
    /// Kept only on a host that has several kinds.
    pub used: Kinds,
    /// By their groups.
    pub shared: BTreeMap<u64, Shared>,
}

impl Cards {
    pub fn take(&mut self, kinds: &[GpuKind]) {
        kinds.iter().for_each(|kind| *self.used.entry(kind.clone()).or_default() += 1);
    }

    pub fn give_back(&mut self, kinds: &[GpuKind]) {
        kinds
            .iter()
            .for_each(|kind| _ = self.used.entry(kind.clone()).and_modify(|count| *count -= 1));
        self.used.retain(|_, count| *count > 0);
    }

    /// The free GPUs that the job may have. The smallest is first, to keep the large ones free.
    pub fn free_for<'a>(
        &'a self,
        all: &'a Kinds,
        job: &'a Job,
    ) -> impl Iterator<Item = &'a GpuKind> {
        all.iter().filter(|(kind, _)| job.shape().gpu.admits(kind)).flat_map(|(kind, count)| {
            std::iter::repeat_n(
                kind,
                count.saturating_sub(self.used.get(kind).copied().unwrap_or(0)) as usize,
            )
        })
    }

    /// The shared GPUs that the job may join, with how many more of its tasks each takes.
    pub fn joinable<'a>(
        &'a self,
        all: &'a Kinds,
        job: &'a Job,
        may_use_pool: impl Fn(usize) -> bool + 'a,
    ) -> impl Iterator<Item = (GpuGrant, u64)> {
        let (wish, share) = (&job.shape().gpu, job.footprint.get(GPUS).thousandths().max(1));
        self.shared.iter().filter_map(move |(&group, gpu)| {
            let is_fit =
                gpu.kinds.first().or(all.keys().next()).is_none_or(|kind| wish.admits(kind));
            let count =
                Scalar::ONE.checked_sub(*gpu.used.get(&job.ask.uid)?)?.thousandths() / share;
            let may_join = wish.is_share && gpu.used.len() == 1 && is_fit && may_use_pool(gpu.pool);
            (may_join && count > 0)
                .then(|| (GpuGrant { kinds: gpu.kinds.clone(), share_group: Some(group) }, count))
        })
    }
}
