//! Reservations. A task starts on reserved room only if it belongs there, or is sure to have ended
//! when the reservation begins.

use std::{cmp::Reverse, time::Duration};

use super::{
    job::{Job, JobRequest},
    nodes::Node,
    state::{Reserved, Scheduler},
};
use crate::model::{JobId, MonotonicTime, Obstacle, Quantities, TaskId};

impl Reserved {
    fn is_for(&self, job: &Job) -> bool {
        job.request.may_use_reservation && job.shape().reservation.as_ref() == Some(&self.name)
    }

    /// Whether a task of the job that starts at `start` may still run while this lasts.
    fn meets(&self, job: &Job, start: MonotonicTime) -> bool {
        start < self.until && job.deadline_from(start).is_none_or(|deadline| deadline > self.from)
    }
}

impl Scheduler {
    pub fn set_reservations(&mut self, reservations: Vec<Reserved>) {
        self.reservations = reservations;
    }

    pub(super) fn next_change_of_reservations(&self) -> Option<MonotonicTime> {
        let times = self.reservations.iter().flat_map(|reserved| [reserved.from, reserved.until]);
        times.filter(|&time| time > self.now).min()
    }

    /// How many of the job's tasks the reservations let start on that agent now.
    pub(super) fn allowed_by_reservations(&self, job: &Job, agent: &str) -> u32 {
        let Some(node) = self.nodes.get(agent).filter(|_| !self.reservations.is_empty()) else {
            return if job.shape().reservation.is_some() { 0 } else { u32::MAX };
        };
        let mut is_in_own = job.shape().reservation.is_none();
        let mut allowed = u32::MAX;
        for reserved in &self.reservations {
            let Some(amounts) = reserved.room.get(agent) else { continue };
            let is_member = reserved.is_for(job);
            is_in_own |= is_member && (reserved.from..reserved.until).contains(&self.now);
            if is_member || reserved.meets(job, self.now) {
                allowed = allowed.min(match amounts {
                    None if is_member => u32::MAX,
                    None => 0,
                    Some(_) if job.shape().is_exclusive && !is_member => 0,
                    Some(amounts) => self.room_left(reserved, amounts, node, is_member, job),
                });
            }
        }
        if is_in_own { allowed } else { 0 }
    }

    /// On a node of which `amounts` are reserved, members may have those and the others the rest.
    fn room_left(
        &self,
        reserved: &Reserved,
        amounts: &Quantities,
        node: &Node,
        is_member: bool,
        job: &Job,
    ) -> u32 {
        let mut left = if is_member { amounts.clone() } else { unreserved(node, amounts) };
        for task in self.tasks_during(reserved, node, is_member) {
            left.saturating_subtract(&self.jobs[&task.job].shape().resources);
        }
        let wanted = job
            .shape()
            .resources
            .iter()
            .filter(|(name, _)| amounts.iter().any(|(own, _)| own == *name));
        left.count_of(&wanted.collect())
    }

    /// The node's tasks that may run while the reservation lasts: its members, or the others.
    fn tasks_during<'a>(
        &'a self,
        reserved: &'a Reserved,
        node: &'a Node,
        of_members: bool,
    ) -> impl Iterator<Item = TaskId> {
        node.tasks.difference(&node.stopping).copied().filter(move |task| {
            let job = &self.jobs[&task.job];
            reserved.is_for(job) == of_members && reserved.meets(job, job.placed[&task.index].since)
        })
    }

    /// The tasks that may still hold some of the reservation's room when it begins. Where it has only a
    /// part of an agent, those are the newest.
    pub fn tasks_in_the_way(&self, name: &str) -> Vec<TaskId> {
        let mut in_the_way = Vec::new();
        for reserved in self.reservations.iter().filter(|reserved| reserved.name == name) {
            for (agent, amounts) in &reserved.room {
                let Some(node) = self.nodes.get(agent) else { continue };
                let mut tasks: Vec<TaskId> = self.tasks_during(reserved, node, false).collect();
                tasks.sort_by_key(|task| self.jobs[&task.job].placed[&task.index].since);
                let mut left = amounts.as_ref().map(|amounts| unreserved(node, amounts));
                let mut fits = |task: &TaskId| {
                    left.as_mut().is_some_and(|left| {
                        left.subtract(&self.jobs[&task.job].shape().resources).is_ok()
                    })
                };
                in_the_way.extend(tasks.into_iter().filter(|task| !fits(task)));
            }
        }
        in_the_way
    }

    /// The reservation that the job's running tasks would get in the way of, if it had `request`.
    pub fn reservation_crossed_by(&mut self, id: JobId, request: JobRequest) -> Option<String> {
        let old_request = self.jobs.get(&id)?.request.clone();
        let counts = |scheduler: &Self| -> Vec<usize> {
            scheduler
                .reservations
                .iter()
                .map(|reserved| scheduler.tasks_in_the_way(&reserved.name).len())
                .collect()
        };
        let before = counts(self);
        self.update_job(id, request);
        let after = counts(self);
        self.update_job(id, old_request);
        let crossed = before.iter().zip(after).position(|(before, after)| after > *before)?;
        Some(self.reservations[crossed].name.clone())
    }

    /// For a job that finds no room. `None` unless a reservation is the cause.
    pub(super) fn reservation_obstacle(&self, job: &Job, now: MonotonicTime) -> Option<Obstacle> {
        let until = |time: MonotonicTime| {
            Some(Duration::from_secs(time.since(now).as_secs())).filter(|wait| !wait.is_zero())
        };
        if let Some(name) = job.shape().reservation.clone() {
            match self.reservations.iter().find(|reserved| reserved.is_for(job)) {
                None => return Some(Obstacle::AwaitsReservation { name, begins_in: None }),
                Some(own) if own.from > self.now => {
                    let begins_in = Some(until(own.from).unwrap_or_default());
                    return Some(Obstacle::AwaitsReservation { name, begins_in });
                }
                Some(_) => return None,
            }
        }
        let with_room = self
            .nodes
            .with_room_for(job)
            .filter(|(agent, _)| self.nodes.get_eligible(agent, job).is_some());
        let kept =
            with_room.filter(|(agent, count)| self.allowed_by_reservations(job, agent) < *count);
        let blocking = kept.flat_map(|(agent, _)| {
            self.reservations.iter().filter(|reserved| {
                reserved.room.contains_key(&**agent) && reserved.meets(job, self.now)
            })
        });
        let latest = blocking.min_by_key(|reserved| Reverse(reserved.from))?;
        Some(Obstacle::Reserved { name: latest.name.clone(), window: until(latest.from) })
    }
}

fn unreserved(node: &Node, reserved: &Quantities) -> Quantities {
    let mut rest = node.total.clone();
    rest.saturating_subtract(reserved);
    rest
}
