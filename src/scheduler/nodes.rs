//! The agents, sorted by how full they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Name,
    job::Job,
    offer::{Load, Offer, Room},
};
use crate::model::{CPUS, GPUS, Gpu, JobId, MEM, Quantities, Resources, Scalar, TaskId};

#[derive(Default)]
pub(super) struct Node {
    pub registered: Offer,
    /// The same, less the GPUs that are held outside Berth.
    pub offer: Arc<Offer>,
    pub is_open: bool,
    pub load: Load,
    pub tasks: BTreeSet<TaskId>,
    /// Those of `tasks` that have been told to stop.
    pub leaving: BTreeSet<TaskId>,
    /// How many tasks of which jobs get the room that those leave.
    pub promised: BTreeMap<JobId, u32>,
    pub ports: BTreeSet<u16>,
    pub last_port: u16,
    total: Quantities,
    /// Where the index has it, if it is open.
    rank: Option<(Tier, Class)>,
}

/// With [`Class`], the order of packing: the first agent that fits a task gets it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Tier {
    has_gpus: bool,
    is_whole: bool,
    gpus: Scalar,
}

/// Agents that are alike in all this are looked at once.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    cpus: Scalar,
    mem: Scalar,
    room: Room,
    offer: Arc<Offer>,
}

#[derive(Default)]
pub(super) struct Nodes {
    by_name: BTreeMap<Name, Node>,
    index: BTreeMap<Tier, BTreeMap<Class, BTreeSet<Name>>>,
    /// How many open agents have each offer.
    offers: BTreeMap<Arc<Offer>, u32>,
    /// Of all agents, open or not.
    pub total: Quantities,
}

impl Node {
    /// Its load once evictions have run their course.
    pub fn load_soon(&self, jobs: &BTreeMap<JobId, Job>) -> Load {
        let mut load = self.load.clone();
        for task in &self.leaving {
            let job = &jobs[&task.job];
            self.offer.discharge(&mut load, job, &job.placed[&task.index]);
        }
        self.promised.iter().for_each(|(id, count)| self.offer.plan(&mut load, &jobs[id], *count));
        load
    }

    pub fn has_task_of(&self, job: JobId) -> bool {
        let mut from_its_first = self.tasks.range(TaskId { job, index: 0 }..);
        from_its_first.next().is_some_and(|task| task.job == job)
            || self.promised.contains_key(&job)
    }

    fn rank(&self) -> (Tier, Class) {
        let (room, all_gpus) = (self.offer.room(&self.load), self.total.get(GPUS));
        let (gpus, cpus, mem) = (room.total(GPUS), room.total(CPUS), room.total(MEM));
        let has_gpus = all_gpus > Scalar::ZERO;
        let is_whole = if has_gpus { gpus == all_gpus } else { self.tasks.is_empty() };
        (Tier { has_gpus, is_whole, gpus }, Class { cpus, mem, room, offer: self.offer.clone() })
    }
}

impl Nodes {
    pub fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name)
    }

    pub fn open(&self) -> impl Iterator<Item = &Node> {
        self.by_name.values().filter(|node| node.is_open)
    }

    /// For changes that leave its room as it is.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Node> {
        self.by_name.get_mut(name)
    }

    pub fn set(
        &mut self,
        name: &str,
        offered: &Resources,
        gpus: &[(&Gpu, bool)],
        closed: BTreeSet<u64>,
        is_open: bool,
        jobs: &BTreeMap<JobId, Job>,
    ) {
        let mut node = self.remove(name).unwrap_or_default();
        (node.registered, node.offer) = (
            Offer::new(offered, gpus.iter().map(|(gpu, _)| (*gpu, false))),
            Offer::new(offered, gpus.iter().copied()).closing(closed).into(),
        );
        (node.total, node.is_open, node.load) = (offered.total(), is_open, node.offer.no_load());
        for task in &node.tasks {
            let job = &jobs[&task.job];
            node.offer.charge(&mut node.load, job, &job.placed[&task.index]);
        }
        self.total.add(&node.total);
        if is_open {
            *self.offers.entry(node.offer.clone()).or_default() += 1;
        }
        let name = Name::from(name);
        self.by_name.insert(name.clone(), node);
        self.edit(&name, |_| ());
    }

    pub fn remove(&mut self, name: &str) -> Option<Node> {
        self.unindex(name);
        let node = self.by_name.remove(name)?;
        self.total.set_aside(&node.total);
        match self.offers.get_mut(&node.offer).filter(|_| node.is_open) {
            Some(1) => _ = self.offers.remove(&node.offer),
            Some(count) => *count -= 1,
            None => {}
        }
        Some(node)
    }

    pub fn edit(&mut self, name: &Name, change: impl FnOnce(&mut Node)) {
        self.unindex(name);
        let Some(node) = self.by_name.get_mut(name) else { return };
        change(node);
        node.rank = node.is_open.then(|| node.rank());
        if let Some((tier, class)) = node.rank.clone() {
            self.index.entry(tier).or_default().entry(class).or_default().insert(name.clone());
        }
    }

    fn unindex(&mut self, name: &str) -> Option<()> {
        let (tier, class) = self.by_name.get_mut(name)?.rank.take()?;
        let classes = self.index.get_mut(&tier)?;
        let names = classes.get_mut(&class)?;
        names.remove(name);
        if names.is_empty() {
            classes.remove(&class);
        }
        Some(())
    }

    /// The agent that `--on` names, or all of them, open or not.
    pub fn allowed<'a>(
        &'a self,
        job: &Job,
    ) -> impl Iterator<Item = (&'a Name, &'a Node)> + use<'a> {
        let named = job.shape().on.as_deref().and_then(|on| self.by_name.get_key_value(on));
        named
            .into_iter()
            .chain(job.shape().on.is_none().then_some(&self.by_name).into_iter().flatten())
    }

    fn named(&self, job: &Job) -> Option<(&Name, &Node)> {
        self.by_name.get_key_value(job.shape().on.as_deref()?).filter(|(_, node)| node.is_open)
    }

    fn tiers<'a>(
        &'a self,
        job: &'a Job,
    ) -> impl DoubleEndedIterator<Item = (&'a Tier, &'a BTreeMap<Class, BTreeSet<Name>>)> {
        self.index.iter().filter(|_| job.shape().on.is_none())
    }

    /// The open agents with room for some of the job's tasks, and for how many. The fullest is first.
    pub fn fitting<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = (&'a Name, u32)> {
        let least = Class { cpus: job.footprint.get(CPUS), ..Class::default() };
        let tiers = self
            .tiers(job)
            .filter(|(tier, _)| tier.gpus >= Scalar::whole(job.footprint.gpus() as u64));
        let classes = tiers.flat_map(move |(_, classes)| classes.range(least.clone()..));
        // A share goes where its user has a shared GPU with room, before it takes a whole one.
        let all =
            self.tiers(job).filter(|_| job.shape().gpu.is_share).flat_map(|(_, classes)| classes);
        let with_shared = all.filter(|(class, _)| class.offer.has_shared_for(&class.room, job));
        let indexed = with_shared
            .chain(classes)
            .map(|(class, names)| (class.offer.count_in(&class.room, job), names))
            .filter(|(count, _)| *count > 0)
            .flat_map(|(count, names)| names.iter().map(move |name| (name, count)));
        let named =
            self.named(job).map(|(name, node)| (name, node.offer.count_beside(&node.load, job)));
        named.filter(|(_, count)| *count > 0).into_iter().chain(indexed)
    }

    /// The open agents that could run one of the job's tasks if they were idle. The emptiest is
    /// first, but those without GPUs come before all others.
    pub fn roomiest<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Name> {
        let mut tiers: Vec<_> = self.tiers(job).collect();
        tiers.retain(|(tier, _)| tier.has_gpus || job.footprint.get(GPUS) == Scalar::ZERO);
        tiers.sort_by_key(|(tier, _)| (!tier.has_gpus, tier.gpus, tier.is_whole));
        let is_large_enough = |offer: &Offer| offer.count_in(&offer.whole(), job) > 0;
        let classes = tiers.into_iter().rev().flat_map(|(_, classes)| classes.iter().rev());
        let indexed = classes.filter(move |(class, _)| is_large_enough(&class.offer));
        let named = self.named(job).filter(|(_, node)| is_large_enough(&node.offer));
        named.map(|(name, _)| name).into_iter().chain(indexed.flat_map(|(_, names)| names))
    }

    /// Whether the open agents could take its next placement if they were idle.
    pub fn could_run(&self, job: &Job) -> bool {
        let named = self.named(job).map(|(_, node)| (&node.offer, &1));
        let all = self.offers.iter().take_while(|_| job.shape().on.is_none());
        let mut places: u32 = 0;
        named.into_iter().chain(all).any(|(offer, agents)| {
            places =
                places.saturating_add(offer.count_in(&offer.whole(), job).saturating_mul(*agents));
            places >= job.shape().together
        })
    }
}
