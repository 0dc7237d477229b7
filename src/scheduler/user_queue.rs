//! One user's waiting jobs in one queue. They are grouped by shape, and a pass tries only the first
//! job of each group, so 100,000 jobs of one shape cost it no more than one does.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use super::job::{Job, Shape, SortKey};
use crate::model::{GPUS, JobId, MonotonicTime, Quantities, Scalar};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct UserQueueId {
    /// The index of the queue in the queue tree.
    pub leaf: usize,
    pub uid: u32,
    /// A pass tries only so many shapes of one user queue. Jobs that want no GPU have a user queue
    /// of their own, so that it reaches them however many shapes wait for GPUs.
    pub wants_gpus: bool,
}

impl UserQueueId {
    pub fn of(job: &Job) -> Self {
        let wants_gpus = job.footprint.get(GPUS) > Scalar::ZERO;
        Self { leaf: job.leaf, uid: job.request.uid, wants_gpus }
    }
}

/// A waiting job whose backfill hold keeps a later job from starting.
#[derive(Clone, Copy)]
pub(super) struct Blocker {
    pub job: JobId,
    /// When that job is sure to have room.
    pub start: MonotonicTime,
}

#[derive(Default)]
pub(super) struct UserQueue {
    groups: BTreeMap<Arc<Shape>, ShapeGroup>,
    /// The first job of each group that is not parked.
    heads: BTreeSet<SortKey>,
}

#[derive(Default)]
struct ShapeGroup {
    jobs: BTreeSet<SortKey>,
    footprint: Option<Arc<Quantities>>,
    /// No agent could run this shape, so passes skip it.
    is_parked: bool,
    /// What kept the group waiting when a pass last tried it, if that was backfill.
    blocker: Option<Blocker>,
}

impl ShapeGroup {
    fn head(&self) -> Option<SortKey> {
        self.jobs.first().copied().filter(|_| !self.is_parked)
    }
}

impl UserQueue {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn insert(&mut self, job: &mut Job) {
        // Equal shapes share their memory, and that of their footprint.
        if let Some((shape, _)) = self.groups.get_key_value(&job.request.shape) {
            job.request.shape = shape.clone();
        }

        let key = job.sort_key();
        self.edit_group(&job.request.shape, |group| {
            group.jobs.insert(key);
            job.footprint = group.footprint.get_or_insert_with(|| job.footprint.clone()).clone();
        });
    }

    pub fn remove(&mut self, job: &Job) {
        self.edit_group(&job.request.shape, |group| _ = group.jobs.remove(&job.sort_key()));
    }

    pub fn set_parked(&mut self, shape: &Arc<Shape>, is_parked: bool) {
        self.edit_group(shape, |group| group.is_parked = is_parked);
    }

    pub fn set_blocker(&mut self, shape: &Shape, blocker: Option<Blocker>) {
        if let Some(group) = self.groups.get_mut(shape) {
            group.blocker = blocker;
        }
    }

    pub fn blocker(&self, shape: &Shape) -> Option<Blocker> {
        self.groups.get(shape)?.blocker
    }

    pub fn jobs_of(&self, shape: &Shape) -> impl Iterator<Item = JobId> {
        self.groups.get(shape).into_iter().flat_map(|group| &group.jobs).map(|(.., job)| *job)
    }

    /// The first head of a group that sorts after `previous`, or the first of all for `None`.
    pub fn head_after(&self, previous: Option<SortKey>) -> Option<SortKey> {
        let from = previous.map_or(Bound::Unbounded, Bound::Excluded);
        self.heads.range((from, Bound::Unbounded)).next().copied()
    }

    /// Its first `count` jobs that some agent could run, in order.
    pub fn first_jobs(&self, count: usize) -> BTreeSet<SortKey> {
        let mut first = BTreeSet::new();
        for group in self.groups.values().filter(|group| !group.is_parked) {
            for &job in &group.jobs {
                first.insert(job);
                if first.len() > count && first.pop_last() == Some(job) {
                    break;
                }
            }
        }
        first
    }

    /// Changes a group, keeps `heads` up to date, and drops the group if it is left empty.
    fn edit_group(&mut self, shape: &Arc<Shape>, change: impl FnOnce(&mut ShapeGroup)) {
        let group = self.groups.entry(shape.clone()).or_default();
        if let Some(head) = group.head() {
            self.heads.remove(&head);
        }
        change(group);
        self.heads.extend(group.head());
        if group.jobs.is_empty() {
            self.groups.remove(shape);
        }
    }
}
