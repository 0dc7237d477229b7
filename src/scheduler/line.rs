//! One user's waiting jobs in one queue, grouped by shape.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use super::job::{Place, Shape};
use crate::model::{JobId, Time};

/// The uid, and whether the jobs want GPUs. Those that do not have their own line, so that they
/// are within the search's reach however many others wait for GPUs.
pub(super) type LineKey = (u32, bool);
/// With the index of its queue.
pub(super) type LineId = (usize, LineKey);

#[derive(Default)]
pub(super) struct Line {
    groups: BTreeMap<Arc<Shape>, Group>,
    /// The first job of each group that is not parked.
    heads: BTreeSet<Place>,
}

#[derive(Default)]
pub(super) struct Group {
    jobs: BTreeSet<Place>,
    is_parked: bool,
    /// The job whose reservation last kept this group waiting, and when that job can start.
    pub behind: Option<(JobId, Time)>,
}

impl Group {
    fn head(&self) -> Option<Place> {
        self.jobs.first().copied().filter(|_| !self.is_parked)
    }
}

impl Line {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn insert(&mut self, shape: &Arc<Shape>, place: Place) {
        self.edit(shape, |group| _ = group.jobs.insert(place));
    }

    pub fn remove(&mut self, shape: &Arc<Shape>, place: Place) {
        self.edit(shape, |group| _ = group.jobs.remove(&place));
    }

    pub fn set_parked(&mut self, shape: &Arc<Shape>, is_parked: bool) {
        self.edit(shape, |group| group.is_parked = is_parked);
    }

    pub fn edit(&mut self, shape: &Arc<Shape>, change: impl FnOnce(&mut Group)) {
        let group = self.groups.entry(shape.clone()).or_default();
        group.head().map(|head| self.heads.remove(&head));
        change(group);
        self.heads.extend(group.head());
        if group.jobs.is_empty() {
            self.groups.remove(shape);
        }
    }

    pub fn group(&self, shape: &Shape) -> Option<&Group> {
        self.groups.get(shape)
    }

    pub fn head_after(&self, place: Option<Place>) -> Option<Place> {
        let from = place.map_or(Bound::Unbounded, Bound::Excluded);
        self.heads.range((from, Bound::Unbounded)).next().copied()
    }
}
