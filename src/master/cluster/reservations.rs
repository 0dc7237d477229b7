//! `berth reserve`: makes and removes reservations, and tells the scheduler of them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{Agent, Change, Cluster};
use crate::{
    model::{
        CPUS, GPUS, JobId, JobSpec, MEM, Outcome, Quantities, Reason, Refusal, Reservation, Scalar,
        User, full_queue_name,
    },
    scheduler::Reserved,
};

const MAX_RESERVATIONS: usize = 100;

pub enum WantedRoom {
    Agents(BTreeSet<String>),
    Gpus(u64),
}

#[derive(Debug, thiserror::Error)]
pub enum ReservationError {
    #[error("there is a reservation {0} already\n  help: delete it first, or choose another name")]
    Exists(String),
    #[error("there may be {MAX_RESERVATIONS} reservations\n  help: delete one")]
    TooMany,
    #[error("that time has passed\n  help: give a later --from, or a longer --for")]
    Past,
    #[error("there is no agent named {0}\n  help: see `berth agents`")]
    NoAgent(String),
    #[error(
        "agent {agent} is in the reservation {other} then\n  help: choose other agents, or another time"
    )]
    Overlaps { agent: String, other: String },
    #[error(
        "only {0} GPUs can be reserved then\n  help: a host must be in service, and can be in one reservation at a time"
    )]
    TooFewGpus(u64),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Cluster {
    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        self.reservations.values()
    }

    /// The `room` of `reservation` is filled in here.
    pub fn reserve(
        &mut self,
        mut reservation: Reservation,
        wanted: WantedRoom,
    ) -> Result<(), ReservationError> {
        if self.reservations.contains_key(&reservation.name) {
            return Err(ReservationError::Exists(reservation.name));
        } else if self.reservations.len() >= MAX_RESERVATIONS {
            return Err(ReservationError::TooMany);
        } else if reservation.until <= self.now.wall.max(reservation.from) {
            return Err(ReservationError::Past);
        }
        let queues = &self.settings.queues;
        let known = |name: &String| {
            let name = full_queue_name(name);
            queues
                .find(&name)
                .map(|index| queues.0[index].name.clone())
                .ok_or(Refusal::Unknown(name))
        };
        reservation.queues = reservation.queues.iter().map(known).collect::<Result<_, _>>()?;
        reservation.room = match wanted {
            WantedRoom::Agents(names) => self.whole_agents(&reservation, names)?,
            WantedRoom::Gpus(count) => self.choose_gpus(&reservation, count)?,
        };
        self.set_reservation(reservation.name.clone(), Some(reservation));
        Ok(())
    }

    pub fn delete_reservation(&mut self, name: &str) -> Result<(), Refusal> {
        self.reservations.get(name).ok_or_else(|| Refusal::NoReservation(name.to_owned()))?;
        self.set_reservation(name.to_owned(), None);
        Ok(())
    }

    /// The name of the maintenance that has the whole agent now.
    pub fn maintenance_of(&self, agent: &str) -> Option<&str> {
        let has_begun = |r: &&Reservation| r.is_maintenance() && r.from <= self.now.wall;
        Some(
            &self.reservations().filter(has_begun).find(|r| r.room.get(agent) == Some(&None))?.name,
        )
    }

    pub fn jobs_in_the_way(&self, name: &str) -> BTreeSet<JobId> {
        self.scheduler.tasks_in_the_way(name).iter().map(|task| task.job).collect()
    }

    pub(super) fn check_reservation(&self, user: &User, spec: &JobSpec) -> Result<(), Refusal> {
        let Some(name) = spec.placement.reservation.clone() else { return Ok(()) };
        match self.reservations.get(&name) {
            None => Err(Refusal::NoReservation(name)),
            Some(reservation) if reservation.admits(user, &spec.queue) => Ok(()),
            Some(_) => Err(Refusal::NotReserved(name)),
        }
    }

    /// Removes those that have ended, and clears the way for those that have begun and may do so.
    pub(super) fn run_reservations(&mut self) {
        let now = self.now.wall;
        let begun =
            self.reservations.values().filter(|r| r.until <= now || (r.evicts && r.from <= now));
        for (name, has_ended) in begun.map(|r| (r.name.clone(), r.until <= now)).collect::<Vec<_>>()
        {
            if has_ended {
                self.set_reservation(name, None);
                continue;
            }
            let mut victims = self.scheduler.tasks_in_the_way(&name);
            victims.retain(|&id| self.task(id).is_some_and(|task| task.kill.is_none()));
            self.evict(
                victims,
                &Outcome::because(
                    Reason::Preempted,
                    format!("preempted for the reservation {name}"),
                ),
            );
        }
    }

    /// Call this after a change to them, and after a step of the wall clock, which they follow.
    pub(super) fn sync_reservations(&mut self) {
        let reserved = |one: &Reservation| Reserved {
            name: one.name.clone(),
            from: self.now.to_monotonic(one.from),
            until: self.now.to_monotonic(one.until),
            is_maintenance: one.is_maintenance(),
            room: one.room.clone(),
        };
        self.scheduler.set_reservations(self.reservations.values().map(reserved).collect());
        self.batch.needs_scheduling |= !self.reservations.is_empty();
    }

    fn set_reservation(&mut self, name: String, reservation: Option<Reservation>) {
        self.store(Change::Reservation(name.clone(), reservation.clone()));
        self.reservations.remove(&name);
        self.reservations.extend(reservation.map(|reservation| (name.clone(), reservation)));
        // A job may have been submitted to an earlier one of that name, which was for others.
        let naming =
            self.live_jobs().filter(|job| job.spec.placement.reservation.as_ref() == Some(&name));
        for job in naming.cloned().collect::<Vec<_>>() {
            self.scheduler
                .update_job(job.id, self.scheduler_request(&job.user, &job.spec, &job.status));
        }
        self.sync_reservations();
        self.batch.needs_scheduling = true;
    }

    /// Another that has the agent at the same time. Maintenance may come on top of any.
    fn rival(&self, reservation: &Reservation, agent: &str) -> Option<&Reservation> {
        let mut others = self.reservations.values().filter(|_| !reservation.is_maintenance());
        others.find(|other| other.overlaps(reservation) && other.room.contains_key(agent))
    }

    fn whole_agents(
        &self,
        reservation: &Reservation,
        names: BTreeSet<String>,
    ) -> Result<BTreeMap<String, Option<Quantities>>, ReservationError> {
        let whole = |agent: String| match self.rival(reservation, &agent) {
            _ if !self.agents.contains_key(&agent) => Err(ReservationError::NoAgent(agent)),
            Some(other) => Err(ReservationError::Overlaps { agent, other: other.name.clone() }),
            None => Ok((agent, None)),
        };
        names.into_iter().map(whole).collect()
    }

    /// Takes the largest hosts first, and of those the ones with the fewest GPUs in use.
    fn choose_gpus(
        &self,
        reservation: &Reservation,
        count: u64,
    ) -> Result<BTreeMap<String, Option<Quantities>>, ReservationError> {
        let gpus_of = |agent: &Agent| agent.record.info.resources.total().gpus() as u64;
        let is_usable = |agent: &&Agent| {
            let is_taken = self.reservations().any(|other| {
                other.overlaps(reservation) && other.room.contains_key(&agent.record.info.name)
            });
            gpus_of(agent) > 0 && !agent.record.draining && !agent.record.unreachable && !is_taken
        };
        let mut agents: Vec<&Agent> = self.agents().filter(is_usable).collect();
        agents.sort_by_key(|agent| (Reverse(gpus_of(agent)), agent.used.get(GPUS)));
        let mut room = BTreeMap::new();
        let mut left = count;
        for agent in agents {
            let (all, total) = (gpus_of(agent), agent.record.info.resources.total());
            let taken = left.min(all);
            let part = |name| {
                (
                    name,
                    Scalar::from_thousandths(
                        total.get(name).thousandths().saturating_mul(taken) / all,
                    )
                    .unwrap_or_default(),
                )
            };
            let amounts = (taken < all).then(|| [CPUS, GPUS, MEM].into_iter().map(part).collect());
            room.extend((taken > 0).then(|| (agent.record.info.name.clone(), amounts)));
            left -= taken;
        }
        if left == 0 { Ok(room) } else { Err(ReservationError::TooFewGpus(count - left)) }
    }
}
