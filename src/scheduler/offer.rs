//! What an agent offers to which queues, and what is left of that under a load.

use std::collections::{BTreeMap, BTreeSet};

use super::job::Job;
use crate::model::{GPUS, PORTS, Ports, Quantities, Resources, Role, Scalar, TASK_SLOTS};

/// However little each asks for: an executor is outside every limit.
const MAX_TASKS_ON_AGENT: u64 = 1000;

/// One pool for each role. The unreserved one is first, and a role comes before those beneath it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Offer(Vec<Pool>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pool {
    role: Role,
    amounts: Quantities,
    ports: Ports,
}

/// An amount for each pool. A task is charged to the deepest that admits it, and what that pool
/// lacks spills into the one above. So no record is needed of which pool a task was given.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Load(Vec<Quantities>);

/// What is left in each pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Room(Vec<Quantities>);

impl Room {
    pub fn total(&self, resource: &str) -> Scalar {
        self.0.iter().fold(Scalar::ZERO, |sum, pool| sum.plus(pool.get(resource)))
    }
}

impl Offer {
    pub fn new(resources: &Resources, busy_gpus: usize) -> Self {
        let slots = Quantities::from_iter([(TASK_SLOTS, Scalar::whole(MAX_TASKS_ON_AGENT))]);
        let mut pools = BTreeMap::from([(Role::unreserved(), (slots, Ports::default()))]);
        for (name, role, amount) in resources.scalars() {
            pools.entry(role.clone()).or_default().0.set(name, amount);
        }
        for (role, ranges) in resources.ports() {
            let (amounts, ports) = pools.entry(role.clone()).or_default();
            amounts.set(PORTS, Scalar::whole(ranges.len() as u64));
            *ports = ranges.clone();
        }
        let mut busy = Quantities::from_iter([(GPUS, Scalar::whole(busy_gpus as u64))]);
        let pool = |(role, (offered, ports)): (Role, (Quantities, Ports))| {
            let mut amounts = offered.clone();
            amounts.set_aside(&busy);
            busy.set_aside(&offered);
            Pool { role, amounts, ports }
        };
        Self(pools.into_iter().map(pool).collect())
    }

    pub fn no_load(&self) -> Load {
        Load(vec![Quantities::default(); self.0.len()])
    }

    pub fn whole(&self) -> Room {
        Room(self.0.iter().map(|pool| pool.amounts.clone()).collect())
    }

    fn deepest(pools: &[Pool], queue: &str) -> usize {
        pools.iter().rposition(|pool| pool.role.admits(queue)).unwrap_or(0)
    }

    /// For tasks that have no ports yet.
    pub fn plan(&self, load: &mut Load, job: &Job, count: u32) {
        load.0[Self::deepest(&self.0, &job.ask.queue)].add(&job.footprint.times(count));
    }

    pub fn charge(&self, load: &mut Load, job: &Job, ports: &[u16]) {
        self.each_part(job, ports, |pool, amounts| load.0[pool].add(amounts));
    }

    pub fn discharge(&self, load: &mut Load, job: &Job, ports: &[u16]) {
        self.each_part(job, ports, |pool, amounts| load.0[pool].debit(amounts));
    }

    /// A port belongs to the pool that has its number, whatever is free elsewhere.
    fn each_part(&self, job: &Job, ports: &[u16], mut visit: impl FnMut(usize, &Quantities)) {
        let mut scalars = job.footprint.clone();
        scalars.set(PORTS, Scalar::ZERO);
        visit(Self::deepest(&self.0, &job.ask.queue), &scalars);
        for (index, pool) in self.0.iter().enumerate().filter(|_| !ports.is_empty()) {
            let count = ports.iter().filter(|&&port| pool.ports.contains(port)).count();
            visit(index, &Quantities::from_iter([(PORTS, Scalar::whole(count as u64))]));
        }
    }

    pub fn room(&self, load: &Load) -> Room {
        let mut room = load.0.clone();
        for (index, pool) in self.0.iter().enumerate().rev() {
            let mut used = std::mem::replace(&mut room[index], pool.amounts.clone());
            room[index].set_aside(&used);
            if let Some(queue) = pool.role.queue() {
                used.set_aside(&pool.amounts);
                room[Self::deepest(&self.0[..index], queue)].add(&used);
            }
        }
        Room(room)
    }

    /// The part of `room` that the job's queue may use.
    pub fn open_to(&self, room: &Room, job: &Job) -> Quantities {
        let open = self.0.iter().zip(&room.0).filter(|(pool, _)| pool.role.admits(&job.ask.queue));
        let mut sum = Quantities::default();
        open.for_each(|(_, amounts)| sum.add(amounts));
        sum
    }

    /// How many of the job's tasks fit in `room`.
    pub fn count_in(&self, room: &Room, job: &Job) -> u32 {
        match &room.0[..] {
            [only] => job.count_in(only),
            _ => job.count_in(&self.open_to(room, job)),
        }
    }

    pub fn count_beside(&self, load: &Load, job: &Job) -> u32 {
        self.count_in(&self.room(load), job)
    }

    /// Reserved ones first. Within a pool it goes on from `last`, so that a port which something
    /// outside Berth has taken fails one task, and not each.
    pub fn pick_ports(&self, job: &Job, taken: &BTreeSet<u16>, last: u16) -> Vec<u16> {
        let pools = self.0.iter().rev().filter(|pool| pool.role.admits(&job.ask.queue));
        let ports = pools.flat_map(|pool| {
            let all = pool.ports.iter();
            all.clone()
                .filter(move |&port| port > last)
                .chain(all.filter(move |&port| port <= last))
        });
        ports.filter(|port| !taken.contains(port)).take(job.shape().ports.into()).collect()
    }
}
