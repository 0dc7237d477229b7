//! The agents, and an index of the open ones by how full they are. The index lets a pass find the
//! best agent for a task without looking at every agent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    job::{AgentName, Job, Jobs},
    offer::{Load, Offer, Room},
    request_mix::RequestMix,
};
use crate::model::{
    CPUS, Capabilities, GPUS, Gpu, JobId, MEM, Quantities, Resources, Scalar, TaskId,
};

/// How many classes of each tier are compared for one task.
const CLASSES_COMPARED: usize = 8;

/// What the master says of an agent.
pub struct AgentOffer<'a> {
    pub resources: &'a Resources,
    pub capabilities: Capabilities,
    /// Each with whether it is withheld.
    pub gpus: &'a [(&'a Gpu, bool)],
    /// The share groups whose GPU takes no more tasks.
    pub closed_groups: BTreeSet<u64>,
    /// Only an open agent gets new tasks.
    pub is_open: bool,
}

impl<'a> AgentOffer<'a> {
    /// An open agent with nothing but resources.
    pub fn of(resources: &'a Resources) -> Self {
        let capabilities = Capabilities::default();
        Self { resources, capabilities, gpus: &[], closed_groups: BTreeSet::new(), is_open: true }
    }
}

#[derive(Clone, Default)]
pub(super) struct Node {
    /// All that the agent has registered, withheld GPUs included.
    pub registered: Offer,
    /// What tasks can be given: `registered` without the withheld GPUs.
    pub offer: Arc<Offer>,
    /// Whether it takes new tasks. One that is draining or disconnected does not.
    pub is_open: bool,
    pub load: Load,
    pub tasks: BTreeSet<TaskId>,
    /// Those of `tasks` that have been told to stop.
    pub stopping: BTreeSet<TaskId>,
    /// For each preemptor, how many of its tasks have been promised room here.
    pub promised: BTreeMap<JobId, u32>,
    pub used_ports: BTreeSet<u16>,
    /// The port that was given out last.
    pub last_port: u16,
    /// The sum of its resources over all roles.
    pub total: Quantities,
    /// Where it is in the index. `None` unless it is open.
    index_key: Option<(Tier, Class)>,
}

/// The first level of the index. The fields of `Tier` and then those of [`Class`] are the order of
/// packing: of two agents that are equally good for a task, the first gets it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Tier {
    has_gpus: bool,
    /// All its GPUs are free or, if it has none, it runs no task.
    is_unused: bool,
    free_gpus: Scalar,
}

/// The second level of the index. The agents of one class are alike, so one test covers them all.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    free_cpus: Scalar,
    free_mem: Scalar,
    room: Room,
    offer: Arc<Offer>,
}

type Classes = BTreeMap<Class, BTreeSet<AgentName>>;

#[derive(Clone, Default)]
pub(super) struct Nodes {
    by_name: BTreeMap<AgentName, Node>,
    index: BTreeMap<Tier, Classes>,
    /// How many open agents have each offer.
    open_offers: BTreeMap<Arc<Offer>, u32>,
    /// The resources of all agents, open or not.
    pub total: Quantities,
    /// The same, of those that have GPUs.
    pub total_with_gpus: Quantities,
}

impl Node {
    /// Its load without the stopping tasks, and with the promised ones.
    pub fn projected_load(&self, jobs: &Jobs) -> Load {
        let mut load = self.load.clone();
        for task in &self.stopping {
            let job = &jobs[&task.job];
            self.offer.remove_task(&mut load, job, &job.placed[&task.index]);
        }
        for (id, count) in &self.promised {
            self.offer.add_planned_tasks(&mut load, &jobs[id], *count);
        }
        load
    }

    /// Whether a task of that job is placed here, or has been promised room here.
    fn has_task_of(&self, job: JobId) -> bool {
        let first = self.tasks.range(TaskId { job, index: 0 }..).next();
        first.is_some_and(|task| task.job == job) || self.promised.contains_key(&job)
    }

    fn compute_index_key(&self) -> (Tier, Class) {
        let room = self.offer.room(&self.load);
        let all_gpus = self.total.get(GPUS);
        let free_gpus = room.total(GPUS);
        let has_gpus = all_gpus > Scalar::ZERO;
        let is_unused = if has_gpus { free_gpus == all_gpus } else { self.tasks.is_empty() };
        let class = Class {
            free_cpus: room.total(CPUS),
            free_mem: room.total(MEM),
            room,
            offer: self.offer.clone(),
        };
        (Tier { has_gpus, is_unused, free_gpus }, class)
    }
}

impl Nodes {
    pub fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name)
    }

    /// Only for changes that leave the node's room as it is. Others go through [`Self::edit`].
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Node> {
        self.by_name.get_mut(name)
    }

    /// The node, if it is open, and the job's `--on`, `--exclude` and `--nodes` allow one more task there.
    pub fn get_eligible(&self, name: &str, job: &Job) -> Option<&Node> {
        let shape = job.shape();
        self.get(name).filter(|node| {
            node.is_open
                && shape.on.as_deref().is_none_or(|on| on == name)
                && !shape.excluded.contains(name)
                && !(shape.one_per_host && node.has_task_of(job.id))
        })
    }

    /// Each job that has a task on some node. One may come many times.
    pub fn placed_jobs(&self) -> impl Iterator<Item = JobId> {
        self.by_name.values().flat_map(|node| &node.tasks).map(|task| task.job)
    }

    pub fn are_all_closed(&self) -> bool {
        self.open_offers.is_empty()
    }

    pub fn open(&self) -> impl Iterator<Item = &Node> {
        self.by_name.values().filter(|node| node.is_open)
    }

    /// Adds a node, or replaces its offer and keeps its tasks.
    pub fn set(&mut self, name: &str, agent: AgentOffer<'_>, jobs: &Jobs) {
        let AgentOffer { resources, capabilities, gpus, closed_groups, is_open } = agent;
        let mut node = self.remove(name).unwrap_or_default();
        let offer = Offer::new(resources, capabilities.clone(), gpus.iter().copied());
        node.registered =
            Offer::new(resources, capabilities, gpus.iter().map(|(gpu, _)| (*gpu, false)));
        node.offer = Arc::new(offer.with_closed_groups(closed_groups));
        node.total = resources.total();
        node.is_open = is_open;
        node.load = node.offer.empty_load();
        for task in &node.tasks {
            let job = &jobs[&task.job];
            node.offer.add_task(&mut node.load, job, &job.placed[&task.index]);
        }
        self.total.add(&node.total);
        if node.total.gpus() > 0 {
            self.total_with_gpus.add(&node.total);
        }
        if is_open {
            *self.open_offers.entry(node.offer.clone()).or_default() += 1;
        }
        let name = AgentName::from(name);
        self.by_name.insert(name.clone(), node);
        // An edit that changes nothing puts the node in the index.
        self.edit(&name, |_| ());
    }

    pub fn remove(&mut self, name: &str) -> Option<Node> {
        self.unindex(name);
        let node = self.by_name.remove(name)?;
        self.total.saturating_subtract(&node.total);
        if node.total.gpus() > 0 {
            self.total_with_gpus.saturating_subtract(&node.total);
        }
        match self.open_offers.get_mut(&node.offer).filter(|_| node.is_open) {
            Some(1) => _ = self.open_offers.remove(&node.offer),
            Some(count) => *count -= 1,
            None => {}
        }
        Some(node)
    }

    /// Changes a node, and moves it to its new place in the index.
    pub fn edit(&mut self, name: &AgentName, change: impl FnOnce(&mut Node)) {
        self.unindex(name);
        let Some(node) = self.by_name.get_mut(name) else { return };
        change(node);
        node.index_key = node.is_open.then(|| node.compute_index_key());
        if let Some((tier, class)) = node.index_key.clone() {
            self.index.entry(tier).or_default().entry(class).or_default().insert(name.clone());
        }
    }

    fn unindex(&mut self, name: &str) {
        if let Some(node) = self.by_name.get_mut(name)
            && let Some((tier, class)) = node.index_key.take()
            && let Some(classes) = self.index.get_mut(&tier)
            && let Some(names) = classes.get_mut(&class)
        {
            names.remove(name);
            if names.is_empty() {
                classes.remove(&class);
            }
        }
    }

    /// The node that the job's `--on` names, or all nodes if it has none. They may be closed, or
    /// excluded.
    pub fn candidates<'a>(
        &'a self,
        job: &Job,
    ) -> impl Iterator<Item = (&'a AgentName, &'a Node)> + use<'a> {
        let on = job.shape().on.as_deref();
        let named = on.and_then(|on| self.by_name.get_key_value(on));
        let all = on.is_none().then_some(&self.by_name);
        named.into_iter().chain(all.into_iter().flatten())
    }

    /// The [`Self::candidates`] that the job does not exclude.
    pub fn allowed<'a>(
        &'a self,
        job: &Job,
    ) -> impl Iterator<Item = (&'a AgentName, &'a Node)> + use<'a> {
        let shape = job.request.shape.clone();
        self.candidates(job).filter(move |(name, _)| !shape.excluded.contains(&***name))
    }

    /// The node that the job's `--on` names, if it is open.
    fn named_by(&self, job: &Job) -> Option<(&AgentName, &Node)> {
        self.by_name.get_key_value(job.shape().on.as_deref()?).filter(|(_, node)| node.is_open)
    }

    /// The whole index, or nothing for a job with `--on`, which gets [`Self::named_by`] instead.
    fn tiers_for<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = (&'a Tier, &'a Classes)> {
        self.index.iter().filter(|_| job.shape().on.is_none())
    }

    /// The open nodes that have room for some of the job's tasks now, each with the number of those
    /// tasks. The fullest node comes first.
    pub fn with_room_for<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = (&'a AgentName, u32)> {
        // A fraction of a GPU joins one that its user already shares before it takes a whole one.
        let with_joinable_gpu = self
            .tiers_for(job)
            .filter(|_| job.shape().gpu.is_share)
            .flat_map(|(_, classes)| classes)
            .filter(|(class, _)| class.offer.has_joinable_gpu(&class.room, job));
        let smallest = Class { free_cpus: job.footprint.get(CPUS), ..Class::default() };
        let with_enough_gpus_and_cpus = self
            .tiers_for(job)
            .filter(|(tier, _)| tier.free_gpus >= Scalar::whole(job.footprint.gpus() as u64))
            .flat_map(move |(_, classes)| classes.range(smallest.clone()..));
        let indexed = with_joinable_gpu
            .chain(with_enough_gpus_and_cpus)
            .map(|(class, names)| (class.offer.tasks_that_fit(&class.room, job), names))
            .filter(|(count, _)| *count > 0)
            .flat_map(|(count, names)| names.iter().map(move |name| (name, count)));
        let named = self
            .named_by(job)
            .map(|(name, node)| (name, node.offer.tasks_that_fit_beside(&node.load, job)))
            .filter(|(_, count)| *count > 0);
        named.into_iter().chain(indexed)
    }

    /// Some of the nodes of [`Self::with_room_for`]: the fullest of each tier, in the order of how few
    /// GPUs one of the job's tasks would strand there.
    pub fn least_stranding<'a>(
        &'a self,
        job: &'a Job,
        mix: &RequestMix,
    ) -> impl Iterator<Item = &'a AgentName> + use<'a> {
        let smallest = Class { free_cpus: job.footprint.get(CPUS), ..Class::default() };
        let find = |joins: bool| {
            let needed = if joins { 0 } else { job.footprint.get(GPUS).thousandths() };
            let mut found = Vec::new();
            for (tier, classes) in
                self.tiers_for(job).filter(|(tier, _)| tier.free_gpus.thousandths() >= needed)
            {
                let fits = |(class, _): &(&Class, _)| {
                    (!joins || class.offer.has_joinable_gpu(&class.room, job))
                        && class.offer.tasks_that_fit(&class.room, job) > 0
                };
                found.extend(
                    classes
                        .range(&smallest..)
                        .filter(fits)
                        .take(CLASSES_COMPARED)
                        .map(|found| (tier, found)),
                );
            }
            found
        };
        let mut found = if job.shape().gpu.is_share { find(true) } else { Vec::new() };
        let joins = !found.is_empty();
        if !joins {
            found = find(false);
        }
        let request = (&*job.footprint).into();
        found.sort_by_cached_key(|(tier, (class, _))| {
            (tier.has_gpus, mix.cost(class.room.free(), tier.is_unused, request, joins))
        });
        found.into_iter().flat_map(|(_, (_, names))| names)
    }

    /// The open nodes that could run one of the job's tasks if they were idle. Those without GPUs
    /// come first, and otherwise the emptiest does.
    pub fn emptiest_first<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a AgentName> {
        let mut tiers: Vec<_> = self.tiers_for(job).collect();
        tiers.retain(|(tier, _)| tier.has_gpus || job.footprint.get(GPUS) == Scalar::ZERO);
        tiers.sort_by_key(|(tier, _)| (!tier.has_gpus, tier.free_gpus, tier.is_unused));
        let is_large_enough = |offer: &Offer| offer.tasks_that_fit_when_idle(job) > 0;
        let classes = tiers.into_iter().rev().flat_map(|(_, classes)| classes.iter().rev());
        let indexed = classes.filter(move |(class, _)| is_large_enough(&class.offer));
        let named = self.named_by(job).filter(|(_, node)| is_large_enough(&node.offer));
        named.map(|(name, _)| name).into_iter().chain(indexed.flat_map(|(_, names)| names))
    }

    /// Whether the open nodes could take the job's next placement if they were idle.
    pub fn could_run(&self, job: &Job) -> bool {
        let mut needed = job.shape().together;
        if job.shape().on.is_some() {
            let named = self.named_by(job);
            return named
                .is_some_and(|(_, node)| node.offer.tasks_that_fit_when_idle(job) >= needed);
        }
        // The sum below includes the excluded nodes, so they raise what it must reach.
        let excluded = job.shape().excluded.iter().filter_map(|name| self.get(name));
        for node in excluded.filter(|node| node.is_open) {
            needed = needed.saturating_add(node.offer.tasks_that_fit_when_idle(job));
        }
        let mut tasks: u32 = 0;
        for (offer, nodes) in &self.open_offers {
            tasks =
                tasks.saturating_add(offer.tasks_that_fit_when_idle(job).saturating_mul(*nodes));
            if tasks >= needed {
                return true;
            }
        }
        false
    }
}
