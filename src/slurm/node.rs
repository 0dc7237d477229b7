//! Agents and queues in Slurm's words: nodes and partitions. Every partition has every node.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{output::record::Tres, variables};
use crate::{
    cli::client::{Client, collect},
    model::{CPUS, GPUS, MEM, Quantities, Resources, natural_order},
    rpc::pb::{self, AgentState},
};

pub struct Node {
    pub agent: pb::Agent,
    pub offer: Resources,
    total: Quantities,
}

pub async fn nodes(client: &mut Client) -> Result<Vec<Node>> {
    let node = |agent: pb::Agent| {
        let offer = Resources::try_from(&agent.resources[..])?;
        Ok(Node { total: offer.total(), offer, agent })
    };
    let agents = collect(client.list_agents(pb::ListAgentsRequest::default()).await).await?;
    let mut nodes: Vec<Node> = agents.into_iter().map(node).collect::<Result<_>>()?;
    nodes.sort_by_cached_key(|node| natural_order(&node.agent.name));
    Ok(nodes)
}

pub async fn partitions(client: &mut Client) -> Result<Vec<pb::Queue>> {
    let queues = collect(client.list_queues(pb::ListQueuesRequest {}).await).await?;
    Ok(queues.into_iter().filter(|queue| queue.takes_jobs).collect())
}

impl Node {
    pub fn has(&self) -> Tres {
        let [cpus, mib, gpus] = [CPUS, MEM, GPUS].map(|name| self.total.get(name).floor());
        Tres { cpus, mib, nodes: 0, gpus }
    }

    pub fn used(&self) -> Tres {
        let used = |name| self.agent.used.get(name).copied().unwrap_or(0).div_ceil(1000);
        Tres { cpus: used(CPUS).min(self.has().cpus), mib: used(MEM), nodes: 0, gpus: used(GPUS) }
    }

    pub fn is_draining(&self) -> bool {
        self.agent.state() == AgentState::Draining
    }

    pub fn takes_jobs(&self) -> bool {
        self.agent.state() == AgentState::Active && !self.agent.has_host_fault
    }

    /// The short name and the long one, whether or not it is drained.
    pub fn base_state(&self) -> (&'static str, &'static str) {
        match self.agent.live_tasks {
            _ if self.agent.state() == AgentState::Unreachable => ("down*", "down*"),
            _ if self.agent.has_host_fault => ("down", "down"),
            0 => ("idle", "idle"),
            _ if self.used().cpus == self.has().cpus => ("alloc", "allocated"),
            _ => ("mix", "mixed"),
        }
    }

    pub fn state(&self) -> (&'static str, &'static str) {
        match (self.is_draining(), self.agent.live_tasks) {
            (true, 0) => ("drain", "drained"),
            (true, _) => ("drng", "draining"),
            _ => self.base_state(),
        }
    }

    /// Why it takes no jobs.
    pub fn reason(&self) -> Option<&str> {
        let reason = match self.agent.state() {
            AgentState::Unreachable => "Not responding",
            AgentState::Draining if self.agent.drain_reason.is_empty() => "drained",
            AgentState::Draining => &self.agent.drain_reason,
            _ => self.agent.message.lines().next().unwrap_or_default(),
        };
        (!self.takes_jobs()).then_some(reason)
    }

    /// Such as `gpu:h100:8`, for the GPUs that `counts` picks.
    pub fn gres(&self, counts: impl Fn(&pb::GpuUse) -> bool) -> String {
        let mut kinds: BTreeMap<String, usize> = BTreeMap::new();
        for gpu in &self.agent.gpus {
            let Some(whole) = gpu.gpu.as_ref().filter(|gpu| gpu.mig_profile.is_empty()) else {
                continue;
            };
            let kind =
                gpu_type(&whole.model).map_or("gpu".to_owned(), |name| format!("gpu:{name}"));
            *kinds.entry(kind).or_default() += usize::from(counts(gpu));
        }
        variables::list(kinds.iter().map(|(kind, count)| format!("{kind}:{count}")))
    }
}

/// The first word of the model's name that has a digit. `--gres` finds the GPU by it.
fn gpu_type(model: &str) -> Option<String> {
    let has_digit = |word: &&str| word.contains(|c: char| c.is_ascii_digit());
    model.split([' ', '-']).find(has_digit).map(str::to_ascii_lowercase)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpus_type_is_what_people_call_it() {
        let models = ["NVIDIA H100 80GB HBM3", "Tesla V100-SXM2-32GB", "NVIDIA GeForce RTX 4090"];
        assert_eq!(models.map(|model| gpu_type(model).unwrap()), ["h100", "v100", "4090"]);
    }
}
