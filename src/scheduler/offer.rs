//! What an agent offers to which queues, and what is left of that under a load.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    cards::{Cards, Kinds, Shared},
    job::{Job, Placed},
};
use crate::model::{
    GPUS, Gpu, GpuGrant, GpuKind, GpuWish, PORTS, Ports, Quantities, Resources, Role, Scalar,
    TASK_SLOTS,
};

/// However little each asks for: an executor is outside every limit.
const MAX_TASKS_ON_AGENT: u64 = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Offer {
    /// One for each role. The unreserved one is first, and a role comes before those beneath it.
    pools: Vec<Pool>,
    kinds: Kinds,
    /// The share groups whose GPU is withheld, and so takes no more tasks.
    closed: BTreeSet<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pool {
    role: Role,
    amounts: Quantities,
    ports: Ports,
}

/// An amount for each pool. A task is charged to the deepest that admits it, and what that pool
/// lacks spills into the one above. So no record is needed of which pool a task was given.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Load(Vec<Quantities>, Cards);

/// What is left in each pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Room(Vec<Quantities>, Cards);

impl Room {
    pub fn total(&self, resource: &str) -> Scalar {
        self.0.iter().fold(Scalar::ZERO, |sum, pool| sum.plus(pool.get(resource)))
    }
}

impl Offer {
    /// Each of `gpus` comes with whether it is withheld.
    pub fn new<'a>(resources: &Resources, gpus: impl Iterator<Item = (&'a Gpu, bool)>) -> Self {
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
        let (mut busy, mut kinds) = (Quantities::default(), Kinds::new());
        for (gpu, is_withheld) in gpus {
            busy.add(&Quantities::from_iter([(
                &*gpu.resource(),
                Scalar::whole(is_withheld.into()),
            )]));
            if gpu.mig_profile.is_none() {
                *kinds.entry(gpu.kind()).or_default() += u32::from(!is_withheld);
            }
        }
        let pool = |(role, (offered, ports)): (Role, (Quantities, Ports))| {
            let mut amounts = offered.clone();
            amounts.set_aside(&busy);
            busy.set_aside(&offered);
            Pool { role, amounts, ports }
        };
        Self { pools: pools.into_iter().map(pool).collect(), kinds, closed: BTreeSet::new() }
    }

    pub fn closing(self, closed: BTreeSet<u64>) -> Self {
        Self { closed, ..self }
    }

    pub fn kinds(&self) -> impl Iterator<Item = &GpuKind> {
        self.kinds.keys()
    }

    pub fn no_load(&self) -> Load {
        Load(vec![Quantities::default(); self.pools.len()], Cards::default())
    }

    pub fn whole(&self) -> Room {
        Room(self.pools.iter().map(|pool| pool.amounts.clone()).collect(), Cards::default())
    }

    fn deepest(pools: &[Pool], queue: &str) -> usize {
        pools.iter().rposition(|pool| pool.role.admits(queue)).unwrap_or(0)
    }

    /// For tasks that have no ports or GPUs yet.
    pub fn plan(&self, load: &mut Load, job: &Job, count: u32) {
        let pool = Self::deepest(&self.pools, &job.ask.queue);
        if !job.shape().gpu.is_share && self.kinds.len() <= 1 {
            return load.0[pool].add(&job.footprint.times(count));
        }
        for _ in 0..count {
            let (grant, mut part) = (self.pick_gpus(load, job), own_part(job));
            // One that waits for a kind of GPU holds none of the other kinds.
            part.set(GPUS, part.get(GPUS).min(Scalar::whole(grant.kinds.len() as u64)));
            load.0[pool].add(&part);
            self.take_gpus(load, job, &grant);
        }
    }

    pub fn charge(&self, load: &mut Load, job: &Job, placed: &Placed) {
        self.each_part(job, &placed.ports, |pool, amounts| load.0[pool].add(amounts));
        self.take_gpus(load, job, &placed.grant);
    }

    pub fn discharge(&self, load: &mut Load, job: &Job, placed: &Placed) {
        self.each_part(job, &placed.ports, |pool, amounts| load.0[pool].debit(amounts));
        let Some(group) = placed.grant.share_group else {
            return load.1.give_back(&placed.grant.kinds);
        };
        let Some(shared) = load.1.shared.get_mut(&group) else { return };
        let used = shared.used.entry(job.ask.uid).or_default();
        *used = used.checked_sub(job.footprint.get(GPUS)).unwrap_or_default();
        shared.used.retain(|_, used| *used > Scalar::ZERO);
        if shared.used.is_empty()
            && let Some(Shared { pool, kinds, .. }) = load.1.shared.remove(&group)
        {
            load.0[pool].debit(&one_gpu());
            load.1.give_back(&kinds);
        }
    }

    /// The first share on a GPU takes all of it from the agent.
    fn take_gpus(&self, Load(pools, cards): &mut Load, job: &Job, grant: &GpuGrant) {
        let Some(group) = grant.share_group else { return cards.take(&grant.kinds) };
        let pool = Self::deepest(&self.pools, &job.ask.queue);
        if !cards.shared.contains_key(&group) {
            pools[pool].add(&one_gpu());
            cards.take(&grant.kinds);
        }
        let empty = || Shared { pool, kinds: grant.kinds.clone(), used: Default::default() };
        let shared = cards.shared.entry(group).or_insert_with(empty);
        let used = shared.used.entry(job.ask.uid).or_default();
        *used = used.plus(job.footprint.get(GPUS));
    }

    fn joinable<'a>(
        &'a self,
        cards: &'a Cards,
        job: &'a Job,
    ) -> impl Iterator<Item = (GpuGrant, u64)> {
        cards
            .joinable(&self.kinds, job, |pool| self.pools[pool].role.admits(&job.ask.queue))
            .filter(|(grant, _)| {
                grant.share_group.is_none_or(|group| !self.closed.contains(&group))
            })
    }

    pub fn has_shared_for(&self, room: &Room, job: &Job) -> bool {
        self.joinable(&room.1, job).next().is_some()
    }

    /// A share joins the fullest GPU that has room for it.
    pub fn pick_gpus(&self, Load(_, cards): &Load, job: &Job) -> GpuGrant {
        let joined =
            self.joinable(cards, job).min_by_key(|(_, count)| *count).map(|(grant, _)| grant);
        joined.unwrap_or_else(|| {
            let count = job.footprint.get(GPUS).thousandths().div_ceil(1000) as usize;
            let kinds =
                cards.free_for(&self.kinds, job).take(if self.kinds.len() > 1 { count } else { 0 });
            let unused = (0..).find(|group| !cards.shared.contains_key(group));
            GpuGrant {
                kinds: kinds.cloned().collect(),
                share_group: unused.filter(|_| job.shape().gpu.is_share),
            }
        })
    }

    /// A port belongs to the pool that has its number, whatever is free elsewhere.
    fn each_part(&self, job: &Job, ports: &[u16], mut visit: impl FnMut(usize, &Quantities)) {
        let mut scalars = own_part(job);
        scalars.set(PORTS, Scalar::ZERO);
        visit(Self::deepest(&self.pools, &job.ask.queue), &scalars);
        for (index, pool) in self.pools.iter().enumerate().filter(|_| !ports.is_empty()) {
            let count = ports.iter().filter(|&&port| pool.ports.contains(port)).count();
            visit(index, &Quantities::from_iter([(PORTS, Scalar::whole(count as u64))]));
        }
    }

    pub fn room(&self, load: &Load) -> Room {
        let mut room = load.0.clone();
        for (index, pool) in self.pools.iter().enumerate().rev() {
            let mut used = std::mem::replace(&mut room[index], pool.amounts.clone());
            room[index].set_aside(&used);
            if let Some(queue) = pool.role.queue() {
                used.set_aside(&pool.amounts);
                room[Self::deepest(&self.pools[..index], queue)].add(&used);
            }
        }
        Room(room, load.1.clone())
    }

    /// The part of `room` that the job may use, by its queue and by the GPUs that will do.
    pub fn open_to(&self, room: &Room, job: &Job) -> Quantities {
        let open =
            self.pools.iter().zip(&room.0).filter(|(pool, _)| pool.role.admits(&job.ask.queue));
        let mut sum = Quantities::default();
        open.for_each(|(_, amounts)| sum.add(amounts));
        if job.shape().gpu != GpuWish::default() {
            let is_choosy = job.shape().gpu != GpuWish { is_share: true, ..GpuWish::default() };
            let fit =
                if is_choosy { room.1.free_for(&self.kinds, job).count() } else { usize::MAX };
            let (whole, each) = (sum.gpus().min(fit) as u64, job.footprint.get(GPUS));
            let shares = whole * (1000 / each.thousandths().max(1))
                + self.joinable(&room.1, job).map(|(_, n)| n).sum::<u64>();
            sum.set(
                GPUS,
                if job.shape().gpu.is_share {
                    each.times(shares.try_into().unwrap_or(u32::MAX))
                } else {
                    Scalar::whole(whole)
                },
            );
        }
        sum
    }

    /// How many of the job's tasks fit in `room`.
    pub fn count_in(&self, room: &Room, job: &Job) -> u32 {
        match &room.0[..] {
            [only] if job.shape().gpu == GpuWish::default() => job.count_in(only),
            _ => job.count_in(&self.open_to(room, job)),
        }
    }

    pub fn count_beside(&self, load: &Load, job: &Job) -> u32 {
        self.count_in(&self.room(load), job)
    }

    /// Reserved ones first. Within a pool it goes on from `last`, so that a port which something
    /// outside Berth has taken fails one task, and not each.
    pub fn pick_ports(&self, job: &Job, taken: &BTreeSet<u16>, last: u16) -> Vec<u16> {
        let pools = self.pools.iter().rev().filter(|pool| pool.role.admits(&job.ask.queue));
        let ports = pools.flat_map(|pool| {
            let all = pool.ports.iter();
            all.clone()
                .filter(move |&port| port > last)
                .chain(all.filter(move |&port| port <= last))
        });
        ports.filter(|port| !taken.contains(port)).take(job.shape().ports.into()).collect()
    }
}

fn one_gpu() -> Quantities {
    Quantities::from_iter([(GPUS, Scalar::ONE)])
}

/// What a task is charged for by itself, which a shared GPU is not.
fn own_part(job: &Job) -> Quantities {
    let mut part = job.footprint.clone();
    if job.shape().gpu.is_share {
        part.set(GPUS, Scalar::ZERO);
    }
    part
}
