//! The arithmetic of one agent's resources: what it offers to which queues ([`Offer`]), what its
//! tasks use ([`Load`]), and what is left ([`Room`]).

use std::collections::{BTreeMap, BTreeSet};

use super::{
    gpu_usage::{GpuUsage, KindCounts, SharedGpu},
    job::{Job, MAX_TASKS_ON_AGENT, Placed},
    request_mix::Free,
};
use crate::model::{
    Capabilities, GPUS, Gpu, GpuGrant, GpuKind, GpuRequest, PORTS, Ports, Quantities, Resources,
    Role, Scalar, TASK_SLOTS,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Offer {
    /// One for each role. The unreserved one is first, and a role comes before those beneath it.
    pools: Vec<Pool>,
    kinds: KindCounts,
    /// The share groups whose GPU is withheld, and so takes no more tasks.
    closed_groups: BTreeSet<u64>,
    pub capabilities: Capabilities,
}

/// The resources that an agent sets aside for one role, as `cpus(system):1` does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pool {
    role: Role,
    amounts: Quantities,
    ports: Ports,
}

/// What tasks use of an offer.
///
/// A task is charged to the deepest pool that admits its queue, even if that overdraws the pool.
/// [`Offer::room`] passes the excess on to the pool above. So a task need not remember its pools.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Load {
    pools: Vec<Quantities>,
    gpus: GpuUsage,
}

/// What is free in each pool of an offer.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Room {
    pools: Vec<Quantities>,
    gpus: GpuUsage,
}

impl Room {
    /// How much of `resource` is free in all pools together.
    pub fn total(&self, resource: &str) -> Scalar {
        self.pools.iter().fold(Scalar::ZERO, |sum, pool| sum.plus(pool.get(resource)))
    }

    pub fn free(&self) -> Free {
        let mut total = Quantities::default();
        self.pools.iter().for_each(|pool| total.add(pool));
        Free {
            amounts: (&total).into(),
            fractions: self.gpus.shared.values().map(|gpu| gpu.left().thousandths()).collect(),
        }
    }
}

impl Offer {
    /// Each of `gpus` comes with whether it is withheld. Those that are do not count as offered.
    pub fn new<'a>(
        resources: &Resources,
        capabilities: Capabilities,
        gpus: impl Iterator<Item = (&'a Gpu, bool)>,
    ) -> Self {
        let slots = Quantities::from_iter([(TASK_SLOTS, Scalar::whole(MAX_TASKS_ON_AGENT))]);
        let mut by_role = BTreeMap::from([(Role::unreserved(), (slots, Ports::default()))]);
        for (name, role, amount) in resources.scalars() {
            let (amounts, _) = by_role.entry(role.clone()).or_default();
            amounts.set(name, amount);
        }
        for (role, ranges) in resources.ports() {
            let (amounts, ports) = by_role.entry(role.clone()).or_default();
            amounts.set(PORTS, Scalar::whole(ranges.len() as u64));
            *ports = ranges.clone();
        }

        let mut withheld = Quantities::default();
        let mut kinds = KindCounts::new();
        for (gpu, is_withheld) in gpus {
            if is_withheld {
                withheld.add(&Quantities::from_iter([(&*gpu.resource(), Scalar::ONE)]));
            }
            if gpu.mig_profile.is_none() {
                *kinds.entry(gpu.kind()).or_default() += u32::from(!is_withheld);
            }
        }

        // Withheld GPUs come out of the unreserved pool first, and then out of the next ones.
        let mut pools = Vec::new();
        for (role, (offered, ports)) in by_role {
            let mut amounts = offered.clone();
            amounts.saturating_subtract(&withheld);
            withheld.saturating_subtract(&offered);
            pools.push(Pool { role, amounts, ports });
        }
        Self { pools, kinds, closed_groups: BTreeSet::new(), capabilities }
    }

    pub fn with_closed_groups(self, closed_groups: BTreeSet<u64>) -> Self {
        Self { closed_groups, ..self }
    }

    pub fn kinds(&self) -> impl Iterator<Item = &GpuKind> {
        self.kinds.keys()
    }

    pub fn has_gpus(&self) -> bool {
        self.pools.iter().any(|pool| pool.amounts.get(GPUS) > Scalar::ZERO)
    }

    pub fn empty_load(&self) -> Load {
        Load { pools: vec![Quantities::default(); self.pools.len()], gpus: GpuUsage::default() }
    }

    /// The room of an idle agent.
    pub fn capacity(&self) -> Room {
        let pools = self.pools.iter().map(|pool| pool.amounts.clone()).collect();
        Room { pools, gpus: GpuUsage::default() }
    }

    /// The index of the pool that the job's tasks are charged to.
    fn pool_for(&self, job: &Job) -> usize {
        deepest_pool(&self.pools, &job.request.queue)
    }

    /// Adds `count` tasks that are not placed yet, and so have no ports or GPUs of their own.
    pub fn add_planned_tasks(&self, load: &mut Load, job: &Job, count: u32) {
        let pool = self.pool_for(job);
        if !job.shape().gpu.is_share && self.kinds.len() <= 1 {
            load.pools[pool].add(&job.footprint.times(count));
            return;
        }
        for _ in 0..count {
            let grant = self.pick_gpus(load, job);
            let mut amounts = unshared_footprint(job);
            // A task that waits for one kind of GPU must not hold those of other kinds.
            amounts.set(GPUS, amounts.get(GPUS).min(Scalar::whole(grant.kinds.len() as u64)));
            load.pools[pool].add(&amounts);
            self.add_gpus(load, job, &grant);
        }
    }

    pub fn add_task(&self, load: &mut Load, job: &Job, placed: &Placed) {
        self.for_each_charge(job, &placed.ports, |pool, amounts| load.pools[pool].add(amounts));
        self.add_gpus(load, job, &placed.grant);
    }

    pub fn remove_task(&self, load: &mut Load, job: &Job, placed: &Placed) {
        self.for_each_charge(job, &placed.ports, |pool, amounts| load.pools[pool].debit(amounts));
        let Some(group) = placed.grant.share_group else {
            load.gpus.remove(&placed.grant.kinds);
            return;
        };
        let Some(shared) = load.gpus.shared.get_mut(&group) else { return };
        let used = shared.used.entry(job.request.uid).or_default();
        *used = used.checked_sub(job.footprint.get(GPUS)).unwrap_or_default();
        shared.used.retain(|_, used| *used > Scalar::ZERO);
        if shared.used.is_empty()
            && let Some(SharedGpu { pool, kinds, .. }) = load.gpus.shared.remove(&group)
        {
            load.pools[pool].debit(&one_gpu());
            load.gpus.remove(&kinds);
        }
    }

    /// The first task on a shared GPU charges the whole GPU to its pool. Later ones charge none.
    fn add_gpus(&self, load: &mut Load, job: &Job, grant: &GpuGrant) {
        let Some(group) = grant.share_group else {
            load.gpus.add(&grant.kinds);
            return;
        };
        let pool = self.pool_for(job);
        if !load.gpus.shared.contains_key(&group) {
            load.pools[pool].add(&one_gpu());
            load.gpus.add(&grant.kinds);
        }
        let unused = || SharedGpu { pool, kinds: grant.kinds.clone(), used: BTreeMap::new() };
        let shared = load.gpus.shared.entry(group).or_insert_with(unused);
        let used = shared.used.entry(job.request.uid).or_default();
        *used = used.plus(job.footprint.get(GPUS));
    }

    /// Calls `visit` with each pool that a placed task is charged to, and the amounts. A port is
    /// charged to the pool that has its number, and all else to the job's own pool.
    fn for_each_charge(&self, job: &Job, ports: &[u16], mut visit: impl FnMut(usize, &Quantities)) {
        let mut scalars = unshared_footprint(job);
        scalars.set(PORTS, Scalar::ZERO);
        visit(self.pool_for(job), &scalars);
        if ports.is_empty() {
            return;
        }
        for (index, pool) in self.pools.iter().enumerate() {
            let count = ports.iter().filter(|&&port| pool.ports.contains(port)).count();
            visit(index, &Quantities::from_iter([(PORTS, Scalar::whole(count as u64))]));
        }
    }

    /// The shared GPUs that the job may join, each with how many more of its tasks fit there.
    fn joinable_gpus<'a>(
        &'a self,
        usage: &'a GpuUsage,
        job: &'a Job,
    ) -> impl Iterator<Item = (GpuGrant, u64)> {
        let may_use_pool = |pool: usize| self.pools[pool].role.admits(&job.request.queue);
        usage.joinable(&self.kinds, job, may_use_pool).filter(|(grant, _)| {
            grant.share_group.is_none_or(|group| !self.closed_groups.contains(&group))
        })
    }

    pub fn has_joinable_gpu(&self, room: &Room, job: &Job) -> bool {
        self.joinable_gpus(&room.gpus, job).next().is_some()
    }

    /// Chooses the kinds of GPU for one task. One that wants a fraction joins the fullest shared
    /// GPU that it fits on, or else starts a new share group.
    pub fn pick_gpus(&self, load: &Load, job: &Job) -> GpuGrant {
        let left_of =
            |grant: &GpuGrant| grant.share_group.map(|group| load.gpus.shared[&group].left());
        let fullest = self.joinable_gpus(&load.gpus, job).min_by_key(|(grant, _)| left_of(grant));
        if let Some((grant, _)) = fullest {
            return grant;
        }
        let mut grant = GpuGrant::default();
        if self.kinds.len() > 1 {
            let count = job.footprint.get(GPUS).ceil() as usize;
            grant.kinds = load.gpus.free_for(&self.kinds, job).take(count).cloned().collect();
        }
        if job.shape().gpu.is_share {
            grant.share_group = (0..).find(|group| !load.gpus.shared.contains_key(group));
        }
        grant
    }

    /// Chooses the ports for one task, from the deepest pool first. Within a pool it starts after
    /// `last`, so that a port which is in use outside Berth fails one task rather than every task.
    pub fn pick_ports(&self, job: &Job, used: &BTreeSet<u16>, last: u16) -> Vec<u16> {
        let pools = self.pools.iter().rev().filter(|pool| pool.role.admits(&job.request.queue));
        let ports = pools.flat_map(|pool| {
            let later = pool.ports.iter().filter(move |&port| port > last);
            let earlier = pool.ports.iter().filter(move |&port| port <= last);
            later.chain(earlier)
        });
        ports.filter(|port| !used.contains(port)).take(job.shape().ports.into()).collect()
    }

    /// What `load` leaves free.
    pub fn room(&self, load: &Load) -> Room {
        // Each entry starts as the pool's load, and is turned into its room, the deepest first.
        let mut pools = load.pools.clone();
        for (index, pool) in self.pools.iter().enumerate().rev() {
            let mut used = std::mem::replace(&mut pools[index], pool.amounts.clone());
            pools[index].saturating_subtract(&used);
            if let Some(queue) = pool.role.queue() {
                used.saturating_subtract(&pool.amounts);
                pools[deepest_pool(&self.pools[..index], queue)].add(&used);
            }
        }
        Room { pools, gpus: load.gpus.clone() }
    }

    /// The part of `room` that the job may use: the pools that admit its queue, and the GPUs that
    /// it accepts.
    pub fn usable_by(&self, room: &Room, job: &Job) -> Quantities {
        let mut usable = Quantities::default();
        for (pool, free) in self.pools.iter().zip(&room.pools) {
            if pool.role.admits(&job.request.queue) {
                usable.add(free);
            }
        }
        if job.shape().gpu != GpuRequest::default() {
            usable.set(GPUS, self.usable_gpus(room, job, usable.gpus()));
        }
        usable
    }

    /// For a job that wants a certain kind of GPU, or a fraction of one. `free_gpus` is the number
    /// of whole GPUs in the pools that it may use.
    fn usable_gpus(&self, room: &Room, job: &Job, free_gpus: usize) -> Scalar {
        let request = &job.shape().gpu;
        let accepts_any_kind = *request == GpuRequest { is_share: true, ..GpuRequest::default() };
        let whole_gpus = if accepts_any_kind {
            free_gpus as u64
        } else {
            free_gpus.min(room.gpus.free_for(&self.kinds, job).count()) as u64
        };
        if !request.is_share {
            return Scalar::whole(whole_gpus);
        }
        // A fraction cannot span two GPUs, so count the tasks that fit on each.
        let fraction = job.footprint.get(GPUS);
        let on_whole = whole_gpus * (1000 / fraction.thousandths().max(1));
        let on_shared: u64 = self.joinable_gpus(&room.gpus, job).map(|(_, tasks)| tasks).sum();
        fraction.times((on_whole + on_shared).try_into().unwrap_or(u32::MAX))
    }

    /// How many tasks of the job's next placement fit in `room`.
    pub fn tasks_that_fit(&self, room: &Room, job: &Job) -> u32 {
        match &room.pools[..] {
            _ if !self.capabilities.cover(&job.shape().needs) => 0,
            // It would keep GPUs from everyone, and be charged for none.
            _ if job.takes_host_without_gpus() && self.has_gpus() => 0,
            // The common case needs no sum.
            [only] if job.shape().gpu == GpuRequest::default() => job.tasks_that_fit(only),
            _ => job.tasks_that_fit(&self.usable_by(room, job)),
        }
    }

    pub fn tasks_that_fit_beside(&self, load: &Load, job: &Job) -> u32 {
        self.tasks_that_fit(&self.room(load), job)
    }

    pub fn tasks_that_fit_when_idle(&self, job: &Job) -> u32 {
        self.tasks_that_fit(&self.capacity(), job)
    }
}

/// The index of the most specific pool that `queue` may use.
fn deepest_pool(pools: &[Pool], queue: &str) -> usize {
    pools.iter().rposition(|pool| pool.role.admits(queue)).unwrap_or(0)
}

fn one_gpu() -> Quantities {
    Quantities::from_iter([(GPUS, Scalar::ONE)])
}

/// The job's footprint without its fraction of a GPU, since a shared GPU is charged as a whole.
fn unshared_footprint(job: &Job) -> Quantities {
    let mut footprint = Quantities::clone(&job.footprint);
    if job.shape().gpu.is_share {
        footprint.set(GPUS, Scalar::ZERO);
    }
    footprint
}
