//! Decides where tasks go. No I/O, no clock, no hash order.
//!
//! First come, first served: a task that must wait sets aside what it needs on every agent that
//! could hold it, and later tasks get only what is left over. So nothing starves.

use std::fmt;

use crate::model::{CPUS, JobId, MEM, Quantities, Scalar};

/// An agent, as the scheduler sees it.
pub struct Node<'a> {
    pub name: &'a str,
    /// What it would have if it were idle.
    pub capacity: &'a Quantities,
    /// The same, less what is held outside Berth.
    pub attainable: Quantities,
    pub free: Quantities,
    /// It is connected and not draining.
    pub takes_tasks: bool,
    /// How many it has.
    pub tasks: usize,
}

/// However little each asks for: an executor is outside every limit.
const MAX_TASKS_ON_AGENT: usize = 1000;

impl Node<'_> {
    fn is_open(&self) -> bool {
        self.takes_tasks && self.tasks < MAX_TASKS_ON_AGENT
    }
}

/// One walk through the waiting jobs, oldest first.
pub struct Pass<'a> {
    slots: Vec<Slot<'a>>,
}

struct Slot<'a> {
    node: Node<'a>,
    /// What is free and not set aside.
    unclaimed: Quantities,
    first_claimant: Option<JobId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Wait {
    NoAgents,
    FitsNoAgent { resource: String, wanted: Scalar, most: Scalar },
    AgentsAway,
    Short { agent: String, resource: String, wanted: Scalar, free: Scalar, capacity: Scalar },
    Behind(JobId),
    Crowded(String),
}

impl<'a> Pass<'a> {
    /// Agents are tried in the order given.
    pub fn new(nodes: impl Iterator<Item = Node<'a>>) -> Self {
        let slot =
            |node: Node<'a>| Slot { unclaimed: node.free.clone(), node, first_claimant: None };
        Self { slots: nodes.map(slot).collect() }
    }

    /// Every task needs some CPU, so without any the walk can stop.
    pub fn is_exhausted(&self) -> bool {
        !self.slots.iter().any(|s| s.node.is_open() && s.unclaimed.get(CPUS) > Scalar::ZERO)
    }

    /// Gives one task of `job` an agent, or has it wait.
    pub fn place(&mut self, job: JobId, wanted: &Quantities) -> Option<&'a str> {
        let fits = |slot: &&mut Slot<'_>| slot.node.is_open() && slot.unclaimed.covers(wanted);
        if let Some(slot) = self.slots.iter_mut().find(fits) {
            slot.unclaimed.set_aside(wanted);
            slot.node.free.set_aside(wanted);
            slot.node.tasks += 1;
            return Some(slot.node.name);
        }
        for slot in self.slots.iter_mut().filter(|slot| slot.node.attainable.covers(wanted)) {
            slot.unclaimed.set_aside(wanted);
            slot.first_claimant.get_or_insert(job);
        }
        None
    }

    /// Why `place` would have a task wait now, if it would.
    pub fn explain(&self, wanted: &Quantities) -> Option<Wait> {
        let large_enough = || self.slots.iter().filter(|slot| slot.node.capacity.covers(wanted));
        let present = || large_enough().filter(|slot| slot.node.takes_tasks);
        if large_enough().next().is_none() {
            return Some(self.explain_misfit(wanted));
        } else if present().any(|slot| slot.node.is_open() && slot.unclaimed.covers(wanted)) {
            return None;
        } else if let Some(slot) = present().find(|slot| slot.unclaimed.covers(wanted)) {
            return Some(Wait::Crowded(slot.node.name.to_owned()));
        } else if let Some(slot) = present().find(|slot| slot.node.free.covers(wanted)) {
            return slot.first_claimant.map(Wait::Behind);
        }
        let shortages =
            present().filter_map(|s| Some((&s.node, s.node.free.first_short_of(wanted)?)));
        let nearest = shortages.rev().max_by_key(|(node, resource)| node.free.get(resource));
        Some(nearest.map_or(Wait::AgentsAway, |(node, resource)| Wait::Short {
            agent: node.name.to_owned(),
            resource: resource.to_owned(),
            wanted: wanted.get(resource),
            free: node.free.get(resource),
            capacity: node.capacity.get(resource),
        }))
    }

    fn explain_misfit(&self, wanted: &Quantities) -> Wait {
        // Narrow the agents one resource at a time, to name the one that leaves none.
        let mut left: Vec<&Quantities> = self.slots.iter().map(|slot| slot.node.capacity).collect();
        for (resource, amount) in wanted.iter() {
            let Some(most) = left.iter().map(|capacity| capacity.get(resource)).max() else {
                break;
            };
            if most < amount {
                return Wait::FitsNoAgent { resource: resource.to_owned(), wanted: amount, most };
            }
            left.retain(|capacity| capacity.get(resource) >= amount);
        }
        Wait::NoAgents
    }
}

impl Wait {
    pub fn fits_no_agent(&self) -> bool {
        matches!(self, Self::NoAgents | Self::FitsNoAgent { .. })
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = |resource: &String| {
            if resource == MEM { "MiB of mem".into() } else { resource.clone() }
        };
        match self {
            Self::NoAgents => write!(f, "no agent is registered"),
            Self::FitsNoAgent { resource, wanted, most } => write!(
                f,
                "no agent can fit it: it needs {wanted} {}, and the most on offer is {most}",
                unit(resource)
            ),
            Self::AgentsAway => write!(f, "every agent that could fit it is draining or away"),
            Self::Short { agent, resource, wanted, free, capacity } => write!(
                f,
                "waiting for {wanted} {}: {agent} has {free} of {capacity} free",
                unit(resource)
            ),
            Self::Crowded(agent) => {
                write!(f, "{agent} runs {MAX_TASKS_ON_AGENT} tasks, which is the most")
            }
            Self::Behind(job) => write!(f, "waiting behind job {job}, which came first"),
        }
    }
}

#[cfg(test)]
mod tests;
