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

    /// What one of the job's tasks needs of the resources that this divides on that agent.
    fn need_of(&self, job: &Job, agent: &str) -> Quantities {
        let divided = self.room.get(agent).into_iter().flatten().flat_map(Quantities::iter);
        divided.map(|(name, _)| (name, job.shape().resources.get(name))).collect()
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

    /// Whether the job names no reservation, or its own is under way.
    pub(super) fn has_its_reservation(&self, job: &Job) -> bool {
        job.shape().reservation.is_none() || self.own_reservation(job).is_some()
    }

    fn own_reservation(&self, job: &Job) -> Option<&Reserved> {
        self.reservations
            .iter()
            .find(|own| own.is_for(job) && (own.from..own.until).contains(&self.now))
    }

    /// The job's part of the agent under each reservation that divides it: members have what is
    /// reserved, and the others the rest. `None` if the job may not start there at all.
    fn parts_for(&self, job: &Job, agent: &str) -> Option<Vec<(&Reserved, Quantities)>> {
        let own = self.own_reservation(job).filter(|own| own.room.contains_key(agent));
        if own.is_none() && job.shape().reservation.is_some() {
            return None;
        }
        let mut parts = Vec::new();
        for reserved in &self.reservations {
            let Some(amounts) = reserved.room.get(agent) else { continue };
            // Maintenance comes on top of other reservations.
            let must_yield =
                reserved.meets(job, self.now) && !own.is_some_and(|own| own.is_maintenance);
            match amounts {
                _ if reserved.is_for(job) => {
                    parts.extend(amounts.clone().map(|part| (reserved, part)))
                }
                _ if !must_yield => {}
                Some(amounts) if !job.shape().is_exclusive => {
                    parts.push((reserved, unreserved(self.nodes.get(agent)?, amounts)))
                }
                _ => return None,
            }
        }
        Some(parts)
    }

    /// For each of those parts: what one of the job's tasks needs of it, and what is left of it once the
    /// stopping tasks have ended and the promised ones have started.
    pub(super) fn parts_left(
        &self,
        job: &Job,
        agent: &str,
    ) -> Option<Vec<(Quantities, Quantities)>> {
        let left_of = |(reserved, mut left): (&Reserved, Quantities)| {
            let (node, is_member) = (self.nodes.get(agent)?, reserved.is_for(job));
            let placed =
                self.tasks_during(reserved, node, is_member).map(|task| (&self.jobs[&task.job], 1));
            let promised = node.promised.iter().map(|(id, count)| (&self.jobs[id], *count));
            let promised = promised.filter(|(other, _)| {
                reserved.is_for(other) == is_member && reserved.meets(other, self.now)
            });
            for (other, count) in placed.chain(promised) {
                left.saturating_subtract(&other.shape().resources.times(count));
            }
            Some((reserved.need_of(job, agent), left))
        };
        self.parts_for(job, agent)?.into_iter().map(left_of).collect()
    }

    /// How many of the job's tasks the reservations let start on that agent now.
    pub(super) fn allowed_by_reservations(&self, job: &Job, agent: &str) -> u32 {
        let counts = self
            .parts_left(job, agent)
            .map(|parts| parts.into_iter().map(|(need, left)| left.count_of(&need)));
        counts.map_or(0, |counts| counts.min().unwrap_or(u32::MAX))
    }

    /// The same, if no other task ran there.
    pub(super) fn allowed_when_idle(&self, job: &Job, agent: &str) -> u32 {
        let counts = self.parts_for(job, agent).map(|parts| {
            parts.into_iter().map(|(reserved, part)| part.count_of(&reserved.need_of(job, agent)))
        });
        counts.map_or(0, |counts| counts.min().unwrap_or(u32::MAX))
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
            // A task that was slow to start can outlast the time that was expected of it.
            let is_there = (reserved.from..reserved.until).contains(&self.now)
                || reserved.meets(job, job.placed[&task.index].since);
            reserved.is_for(job) == of_members && is_there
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

    /// `None` if the job only has to wait for other tasks in its reservation.
    fn obstacle_within(&self, own: &Reserved, job: &Job) -> Option<Obstacle> {
        let agents =
            || own.room.keys().filter(|agent| self.nodes.get_eligible(agent, job).is_some());
        let fitting = |agent: &String| {
            self.nodes.get(agent).map_or(0, |node| node.offer.tasks_that_fit_when_idle(job))
        };
        let room: u64 = agents()
            .map(|agent| u64::from(fitting(agent).min(self.allowed_when_idle(job, agent))))
            .sum();
        if room >= job.shape().together.into() {
            return None;
        }
        let is_in_the_way = |other: &&Reserved| {
            !other.is_for(job)
                && other.meets(job, self.now)
                && agents().any(|agent| other.room.contains_key(agent))
        };
        Some(match self.reservations.iter().filter(is_in_the_way).min_by_key(|other| other.from) {
            Some(other) => Obstacle::Reserved {
                name: other.name.clone(),
                window: wait_until(other.from, self.now),
            },
            None => Obstacle::ReservationFull { name: own.name.clone(), could_fit: false },
        })
    }

    /// For a job that finds no room. `None` unless a reservation is the cause.
    pub(super) fn reservation_obstacle(&self, job: &Job, now: MonotonicTime) -> Option<Obstacle> {
        let until = |time| wait_until(time, now);
        if let Some(name) = job.shape().reservation.clone() {
            match self.reservations.iter().find(|reserved| reserved.is_for(job)) {
                None => return Some(Obstacle::AwaitsReservation { name, begins_in: None }),
                Some(own) if own.from > self.now => {
                    let begins_in = Some(until(own.from).unwrap_or_default());
                    return Some(Obstacle::AwaitsReservation { name, begins_in });
                }
                Some(own) => {
                    return Some(
                        self.obstacle_within(own, job)
                            .unwrap_or(Obstacle::ReservationFull { name, could_fit: true }),
                    );
                }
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

fn wait_until(time: MonotonicTime, now: MonotonicTime) -> Option<Duration> {
    Some(Duration::from_secs(time.since(now).as_secs())).filter(|wait| !wait.is_zero())
}
