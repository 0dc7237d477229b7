//! How many nodes a job takes, and what it needs on each. Slurm's "task" is called a rank here.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{
    job_options::JobOptions,
    values::{self, Gpus},
};

#[derive(Clone, Default)]
pub struct Request {
    pub nodes: Option<u32>,
    pub ranks: Option<u32>,
    pub ranks_per_node: Option<u32>,
    pub cpus_per_rank: Option<u32>,
    pub cpus_per_gpu: Option<u32>,
    pub gpus: Option<Gpus>,
    pub gpus_per_node: Option<Gpus>,
    pub gpus_per_rank: Option<Gpus>,
    pub ranks_per_gpu: Option<u32>,
    /// The ranks of a node share the CPUs of one.
    pub overcommits: bool,
    pub is_cyclic: bool,
    /// Each rank sees all of its step's GPUs on its node.
    pub is_unbound: bool,
}

/// What one node of a job has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub ranks: u32,
    pub cpus: u32,
    pub gpus: u32,
}

impl Request {
    pub fn of(options: &JobOptions) -> Result<Self> {
        let per_node = options.value("gpus-per-node", values::gpus)?;
        let gres = options.value("gres", values::gres)?;
        let agree = per_node.as_ref().zip(gres.as_ref()).is_none_or(|(a, b)| a.count == b.count);
        ensure!(agree, "--gres and --gpus-per-node ask for different numbers of GPUs");
        let mut request = Self {
            nodes: options.value("nodes", values::node_count)?,
            ranks: options.value("ntasks", values::count)?,
            ranks_per_node: options.value("ntasks-per-node", values::count)?,
            cpus_per_rank: options.value("cpus-per-task", values::count)?,
            cpus_per_gpu: options.value("cpus-per-gpu", values::count)?,
            gpus: options.value("gpus", values::gpus)?,
            gpus_per_node: per_node.or(gres),
            gpus_per_rank: options.value("gpus-per-task", values::gpus)?,
            ranks_per_gpu: options.value("ntasks-per-gpu", values::count)?,
            overcommits: options.has("overcommit"),
            is_cyclic: options.value("distribution", values::is_cyclic)?.unwrap_or(false),
            is_unbound: options.value("gpu-bind", values::is_unbound)?.unwrap_or(false),
        };
        if let Some(each) = request.ranks_per_gpu {
            request.apply_ranks_per_gpu(each)?;
        }
        Ok(request)
    }

    /// The number of GPUs gives that of the ranks, or the other way round.
    fn apply_ranks_per_gpu(&mut self, each: u32) -> Result<()> {
        ensure!(self.gpus_per_rank.is_none(), "--ntasks-per-gpu cannot go with --gpus-per-task");
        match (&self.gpus, &self.gpus_per_node, self.ranks) {
            (Some(all), _, _) => self.ranks = Some(all.count.saturating_mul(each).max(1)),
            (_, Some(per_node), _) => {
                self.ranks_per_node = Some(per_node.count.saturating_mul(each).max(1))
            }
            (_, _, Some(ranks)) => {
                self.gpus = Some(Gpus { model: None, count: ranks.div_ceil(each) })
            }
            _ => bail!("--ntasks-per-gpu needs --gpus, --gres or --ntasks"),
        }
        Ok(())
    }

    pub fn gpu_model(&self) -> Option<&str> {
        let all = [&self.gpus, &self.gpus_per_node, &self.gpus_per_rank];
        all.into_iter().flatten().find_map(|gpus| gpus.model.as_deref())
    }

    /// The number of nodes, if the request settles it.
    pub fn node_count(&self) -> Option<u32> {
        let for_ranks = self.ranks.zip(self.ranks_per_node).map(|(all, each)| all.div_ceil(each));
        let for_gpus = self.gpus.as_ref().zip(self.gpus_per_node.as_ref());
        let for_gpus = for_gpus.map(|(all, each)| all.count.div_ceil(each.count.max(1)).max(1));
        let nodes = self.nodes.or(for_ranks).or(for_gpus)?;
        Some(nodes.min(self.ranks.unwrap_or(nodes)))
    }

    /// The number of ranks, if the request settles it.
    pub fn rank_count(&self, nodes: u32) -> Option<u32> {
        let for_gpus = self.gpus.as_ref().zip(self.gpus_per_rank.as_ref());
        let for_gpus = for_gpus.and_then(|(all, each)| all.count.checked_div(each.count));
        self.ranks.or(self.ranks_per_node.map(|each| each.saturating_mul(nodes))).or(for_gpus)
    }

    pub fn cpus_for(&self, ranks: u32) -> u32 {
        self.cpus_per_rank.unwrap_or(1).saturating_mul(if self.overcommits { 1 } else { ranks })
    }

    /// Spreads the request evenly. What does not divide goes to the first nodes.
    pub fn shares(&self, nodes: u32) -> Result<Vec<Share>> {
        let ranks = self.rank_count(nodes).unwrap_or(nodes).max(nodes);
        let most = self.ranks_per_node.unwrap_or(ranks);
        ensure!(
            ranks.div_ceil(nodes) <= most,
            "{ranks} tasks do not fit on {nodes} node(s) with --ntasks-per-node={most}"
        );
        let count = |gpus: &Option<Gpus>| gpus.as_ref().map_or(0, |gpus| gpus.count);
        let share = |node: u32| {
            let part_of = |total: u32| total / nodes + u32::from(node < total % nodes);
            let ranks = part_of(ranks);
            let gpus = part_of(count(&self.gpus))
                .max(count(&self.gpus_per_node))
                .max(count(&self.gpus_per_rank).saturating_mul(ranks));
            let for_gpus = self.cpus_per_gpu.unwrap_or(0).saturating_mul(gpus);
            let cpus = self.cpus_for(ranks).max(for_gpus);
            Share { ranks, cpus, gpus }
        };
        Ok((0..nodes).map(share).collect())
    }
}
