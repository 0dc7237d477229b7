//! A job that must wait reserves a place, on agents and within its queues' limits. Later jobs may
//! use what it leaves over, and whatever they are sure to have given back by the time it can start.

use std::collections::BTreeMap;

use super::{
    Name, Scheduler, Spots, forecast::UNKNOWN, job::Job, offer::Load, share::Scale, tree::Scope,
};
use crate::model::{JobId, Quantities, Time};

/// How many jobs may reserve on agents in a pass, and how many may try to.
const MOST_HOLDERS: usize = 8;
const MOST_TRIES: usize = 64;
/// How many agents are compared, beyond one for each task.
const CANDIDATES: usize = 16;

#[derive(Default)]
pub(super) struct Reservations {
    /// They are worked out only if a later job fits somewhere, which on a full cluster none does.
    requested: Vec<JobId>,
    holders: usize,
    tries: usize,
    /// With the resource that each holder lacks there.
    on_agents: BTreeMap<Name, Vec<(Hold<Load>, String)>>,
    in_quotas: BTreeMap<Scope, Hold<Quantities>>,
}

struct Hold<T> {
    job: JobId,
    start: Time,
    /// What will be in use then, the job included.
    used: T,
}

impl<T> Hold<T> {
    fn concerns_task_ending(&self, end: Option<Time>) -> bool {
        self.start == UNKNOWN || end.is_none_or(|end| end > self.start)
    }
}

impl Reservations {
    pub fn request(&mut self, job: JobId) {
        self.requested.push(job);
    }

    pub fn holds_no_agent(&self) -> bool {
        self.on_agents.is_empty()
    }

    pub fn lay(&mut self, scheduler: &mut Scheduler, now: Time, scale: &Scale) {
        for id in std::mem::take(&mut self.requested) {
            let job = &scheduler.jobs[&id];
            let wanted = job.wanted();
            let starts =
                scheduler.tree.quotas(job).map(|quota| scheduler.start_within(quota, &wanted));
            let (mut start, mut spots) =
                (starts.max().flatten().unwrap_or(now).max(now), Spots::new());
            let is_within_quotas =
                scheduler.tree.quotas(job).all(|quota| quota.has_room_for(&wanted));
            if is_within_quotas && self.holders < MOST_HOLDERS && self.tries < MOST_TRIES {
                self.tries += 1;
                if let Some(found) = self.earliest_spots(scheduler, job, now, scale) {
                    (start, spots) = found;
                    self.holders += 1;
                }
            }
            self.hold_agents(scheduler, job, start, &spots);
            self.hold_quotas(scheduler, job, start, !spots.is_empty());
            let reserved = spots.into_iter().map(|(name, _)| name).collect();
            scheduler.edit_job(id, |job| job.reserved = reserved);
        }
    }

    /// Where it has reserved before comes first, so that it moves only to a better place.
    fn earliest_spots(
        &self,
        scheduler: &Scheduler,
        job: &Job,
        now: Time,
        scale: &Scale,
    ) -> Option<(Time, Spots)> {
        let together = job.shape().together as usize;
        let roomiest =
            scheduler.nodes.roomiest(job).take(together + CANDIDATES + self.on_agents.len());
        let mut candidates = BTreeMap::new();
        for (order, name) in job.reserved.iter().chain(roomiest).enumerate() {
            candidates.entry(name).or_insert(order);
        }
        let mut openings = Vec::new();
        for (name, order) in candidates {
            let Some(node) = scheduler.node_for(job, name) else {
                continue;
            };
            // Two that wait for the same thing there start one after the other, and one hold does.
            let mut holds = self.on_agents.get(name).into_iter().flatten();
            if !holds.any(|(_, lack)| *lack == scheduler.lack(node, job)) {
                let found = scheduler.openings(node, job, now, scale);
                openings.extend(found.into_iter().map(|opening| (opening, order, name)));
            }
        }
        openings.sort_unstable();
        let ((start, _), ..) = *openings.get(together - 1)?;
        let mut spots = BTreeMap::new();
        openings[..together]
            .iter()
            .for_each(|&(.., name)| *spots.entry(name.clone()).or_default() += 1);
        Some((start, spots.into_iter().collect()))
    }

    fn hold_agents(&mut self, scheduler: &Scheduler, job: &Job, start: Time, spots: &Spots) {
        for (name, count) in spots {
            let Some(node) = scheduler.nodes.get(name) else { continue };
            let mut used = node.load_soon(&scheduler.jobs);
            for (_, task) in scheduler.endings_on(node).into_iter().filter(|e| ends_by(e.0, start))
            {
                scheduler.take_off(node, &mut used, task);
            }
            node.offer.plan(&mut used, job, *count);
            let hold = (Hold { job: job.id, start, used }, scheduler.lack(node, job));
            self.on_agents.entry(name.clone()).or_default().push(hold);
        }
    }

    /// A job that has a place on agents holds all its quotas, or others would take them meanwhile.
    /// Any other holds them only as far out as the first that stops it.
    fn hold_quotas(&mut self, scheduler: &Scheduler, job: &Job, start: Time, has_spots: bool) {
        let wanted = job.wanted();
        let first_full = scheduler.tree.quotas(job).position(|quota| !quota.has_room_for(&wanted));
        let held = if has_spots { usize::MAX } else { first_full.map_or(0, |at| at + 1) };
        for quota in scheduler.tree.quotas(job).take(held) {
            self.in_quotas.entry(quota.scope).or_insert_with(|| {
                let mut used = quota.account.soon.clone();
                let endings = scheduler.endings_within(quota).take_while(|e| ends_by(e.0, start));
                endings.for_each(|(_, amounts)| used.set_aside(amounts));
                used.add(&wanted);
                Hold { job: job.id, start, used }
            });
        }
    }

    /// Adds the jobs that this one would delay within a quota.
    pub fn check_quotas(
        &self,
        scheduler: &Scheduler,
        job: &Job,
        end: Option<Time>,
        objectors: &mut Vec<(JobId, Time)>,
    ) {
        objectors.extend(scheduler.tree.quotas(job).filter_map(|quota| {
            let hold = self.in_quotas.get(&quota.scope).filter(|h| h.concerns_task_ending(end))?;
            quota.limits.passed_by(&hold.used, &job.wanted()).map(|_| (hold.job, hold.start))
        }));
    }

    /// How many of `count` tasks delay nobody on that agent. Adds the jobs that more would delay.
    pub fn spare(
        &self,
        scheduler: &Scheduler,
        name: &Name,
        job: &Job,
        end: Option<Time>,
        mut count: u32,
        objectors: &mut Vec<(JobId, Time)>,
    ) -> u32 {
        let Some((holds, node)) = self.on_agents.get(name).zip(scheduler.nodes.get(name)) else {
            return count;
        };
        for (hold, _) in holds.iter().filter(|(hold, _)| hold.concerns_task_ending(end)) {
            let spare = node.offer.count_beside(&hold.used, job);
            if spare < count {
                objectors.push((hold.job, hold.start));
                count = spare;
            }
        }
        count
    }

    /// The job is placed, and so leaves less over.
    pub fn admit(&mut self, scheduler: &Scheduler, job: &Job, end: Option<Time>, spots: &Spots) {
        for (name, count) in spots {
            let Some((holds, node)) = self.on_agents.get_mut(name).zip(scheduler.nodes.get(name))
            else {
                continue;
            };
            for (hold, _) in holds.iter_mut().filter(|(hold, _)| hold.concerns_task_ending(end)) {
                node.offer.plan(&mut hold.used, job, *count);
            }
        }
        for quota in scheduler.tree.quotas(job) {
            let hold = self.in_quotas.get_mut(&quota.scope).filter(|h| h.concerns_task_ending(end));
            hold.into_iter().for_each(|hold| hold.used.add(&job.wanted()));
        }
    }
}

fn ends_by(end: Time, start: Time) -> bool {
    start != UNKNOWN && end <= start
}
