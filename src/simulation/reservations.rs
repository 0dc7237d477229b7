//! What an operator does with reservations, and what they must guarantee.

use std::time::Duration;

use super::{workload, world::World};
use crate::{
    master::cluster::{Change, Effects, WantedRoom},
    model::{GPUS, Job, Reservation, Target, TaskState},
};

impl World {
    pub fn reserve_or_delete(&mut self, n: usize) {
        let name = format!("r{n}");
        if self.store.reservations.contains_key(&name) {
            self.in_master(|master| master.delete_reservation(&name));
            return;
        }
        let random = &mut self.random;
        let from = self.now.wall.plus(Duration::from_secs(random.choice([0, 5, 40]).unwrap()));
        let reservation = Reservation {
            name,
            from,
            until: from.plus(Duration::from_secs(random.u64(1..30))),
            room: Default::default(),
            users: (random.u32(..4) > 0).then(|| workload::user().name).into_iter().collect(),
            queues: Default::default(),
            evicts: random.bool(),
        };
        let room = match random.bool() {
            true => WantedRoom::Agents([format!("node{n}")].into()),
            false => WantedRoom::Gpus(random.u64(1..4)),
        };
        self.in_master(|master| master.reserve(reservation, room));
    }

    /// A job whose reservation is gone would wait for ever.
    pub fn end_reservations(&mut self) {
        for name in self.store.reservations.keys().cloned().collect::<Vec<_>>() {
            self.in_master(|master| master.delete_reservation(&name));
        }
        for job in self.live_jobs() {
            if self.store.jobs[&job].spec.placement.reservation.is_some() {
                self.in_master(|master| master.kill(Target { job, index: None }, None));
            }
        }
    }

    /// A task starts on reserved room only if it ends in time or belongs there, and one that names a
    /// reservation starts nowhere else. Call this before `effects` are committed.
    pub fn check_reservations(&mut self, effects: &Effects) {
        let Some(master) = &self.master else { return };
        let now = self.now.wall;
        for change in &effects.changes {
            let Change::Task(task) = change else { continue };
            let is_new = self
                .store
                .tasks
                .get(&task.id)
                .is_none_or(|stored| stored.attempts.len() < task.attempts.len());
            let Some(job) =
                master.job(task.id.job).filter(|_| is_new && task.state == TaskState::Staging)
            else {
                continue;
            };
            let agent = &task.current_attempt().unwrap().agent;
            let belongs = |job: &Job, to: &Reservation| {
                job.spec.placement.reservation.as_ref() == Some(&to.name) && !to.is_maintenance()
            };
            let mut is_in_own = false;
            for reservation in master.reservations().filter(|one| one.until > now) {
                let Some(part) = reservation.room.get(agent) else { continue };
                let ends_in_time = |job: &Job| {
                    job.spec
                        .task
                        .time_limit
                        .is_some_and(|limit| now.plus(limit) <= reservation.from)
                };
                if belongs(job, reservation) {
                    is_in_own = reservation.from <= now;
                    self.cases_checked.insert("started in a reservation");
                } else if ends_in_time(job) {
                    self.cases_checked.insert("started before a reservation");
                } else {
                    // Those with no limit that are not being stopped surely still run then.
                    let tasks = master
                        .agent(agent)
                        .unwrap()
                        .attempts
                        .values()
                        .filter(|id| master.tasks(id.job)[id.index as usize].kill.is_none());
                    let others = tasks.map(|id| master.job(id.job).unwrap()).filter(|job| {
                        !belongs(job, reservation) && job.spec.task.time_limit.is_none()
                    });
                    let held: usize = others.map(|job| job.spec.task.resources.gpus()).sum();
                    let all = master.agent(agent).unwrap().record.info.gpus.len();
                    let wants_gpus = job.spec.task.resources.gpus() > 0;
                    let fits = part.as_ref().is_some_and(|part| {
                        !wants_gpus || held + part.get(GPUS).floor() as usize <= all
                    });
                    assert!(
                        fits,
                        "task {} has started on the room of {}",
                        task.id, reservation.name
                    );
                }
            }
            assert_eq!(
                is_in_own,
                job.spec.placement.reservation.is_some(),
                "task {} has started outside its reservation",
                task.id
            );
        }
    }
}
