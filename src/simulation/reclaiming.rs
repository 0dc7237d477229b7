//! Idle GPUs and preemption by priority: who may be a victim.

use super::{
    workload::{BUSY_GPU, UNKNOWN_GPU},
    world::World,
};
use crate::{
    master::cluster::{Change, Effects},
    model::Reason,
};

impl World {
    /// Call this before `effects` are committed.
    pub fn check_victims(&mut self, effects: &Effects) {
        let Some(master) = &self.master else { return };
        for change in &effects.changes {
            let Change::Task(task) = change else { continue };
            let is_new = self.store.tasks.get(&task.id).is_some_and(|stored| stored.kill.is_none());
            let Some((kill, job)) =
                task.kill.as_ref().filter(|_| is_new).zip(master.job(task.id.job))
            else {
                continue;
            };
            let message = task.kill_message.clone().unwrap_or_default();
            if kill.reason == Reason::GpuIdle {
                assert!(
                    self.store.warned.contains(&job.id),
                    "task {} is ended with no warning",
                    task.id
                );
                let is_idle = !task.gpus.is_empty()
                    && task.gpus.iter().all(|gpu| gpu != BUSY_GPU && gpu != UNKNOWN_GPU);
                assert!(is_idle, "task {} is ended, and has the GPUs {:?}", task.id, task.gpus);
            } else if let Some(rest) = message.strip_suffix(", which has a higher priority") {
                let preemptor =
                    master.job(rest.rsplit(' ').next().unwrap().parse().unwrap()).unwrap();
                assert_eq!(preemptor.spec.queue, job.spec.queue);
                assert!(
                    preemptor.spec.placement.priority > job.spec.placement.priority,
                    "task {} is no lower",
                    task.id
                );
                self.cases_checked.insert("preempted by priority");
            } else if let Some(name) = message.strip_prefix("preempted for the reservation ") {
                let reservation = &self.store.reservations[name];
                assert!(
                    reservation.evicts && reservation.from <= self.now.wall,
                    "task {} is evicted unasked",
                    task.id
                );
                self.cases_checked.insert("preempted for a reservation");
            }
        }
    }
}
