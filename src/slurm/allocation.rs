//! What `sbatch` tells its job, and what the job tells its steps. Both go in variables, as JSON.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::unistd::{User, getgid, getuid};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    array::Element,
    file_pattern::Writer,
    hostlist,
    layout::Share,
    values::CLUSTER,
    variables::{self, PREFIX, Variables},
};

pub const BATCH_VARIABLE: &str = "BERTH_SLURM_BATCH";
pub const ALLOCATION_VARIABLE: &str = "BERTH_SLURM_ALLOCATION";
pub const RANK_VARIABLE: &str = "BERTH_SLURM_RANK";

/// The script travels in variables too, since only its owner's tasks ever see those.
pub fn script_variable(piece: usize) -> String {
    format!("{PREFIX}SCRIPT_{piece}")
}

/// A job may wait through an upgrade, so a new field needs a default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Batch {
    pub name: String,
    pub shares: Vec<Share>,
    pub has_rank_count: bool,
    pub cpus_per_rank: Option<u32>,
    pub element: Option<Element>,
    /// The submitter's values of the variables that Berth sets for a gang.
    pub rendezvous: BTreeMap<String, String>,
    pub step_signal: Option<StepSignal>,
}

/// `--signal` without `B:`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StepSignal {
    pub number: i32,
    pub seconds_before: u32,
}

/// What the master has given a job. `cpus` and `gpus` are those of each node.
pub struct Granted {
    pub job: u64,
    pub nodes: Vec<String>,
    pub cpus: u32,
    pub gpus: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Allocation {
    pub job: u64,
    pub name: String,
    pub user: String,
    /// The array's id, and the job's index in it.
    pub element: Option<(u64, u32)>,
    /// By the index of the task that holds each.
    pub nodes: Vec<(String, Share)>,
    pub step_signal: Option<StepSignal>,
    /// Where its steps keep their counter and locks. Only the host that starts them has it.
    pub dir: PathBuf,
}

impl Allocation {
    pub fn new(batch: &Batch, granted: Granted, dir: &Path) -> Result<Self> {
        let mut shares = batch.shares.clone();
        let largest = shares.first().map_or(0, |share| share.cpus);
        for share in &mut shares {
            // Every node gets what the first needs, and a queue or --exclusive may have added to that.
            share.cpus += granted.cpus.saturating_sub(largest);
            share.gpus = granted.gpus;
            if !batch.has_rank_count {
                share.ranks = (share.cpus / batch.cpus_per_rank.unwrap_or(1).max(1)).max(1);
            }
        }
        Ok(Self {
            job: granted.job,
            name: batch.name.clone(),
            user: User::from_uid(getuid())?.map_or_else(|| getuid().to_string(), |user| user.name),
            element: batch.element.map(|own| (own.array.unwrap_or(granted.job), own.index)),
            nodes: granted.nodes.into_iter().zip(shares).collect(),
            step_signal: batch.step_signal,
            dir: dir.to_owned(),
        })
    }

    pub fn writer(&self, step: Option<u64>, node_index: usize, rank: usize) -> Writer<'_> {
        let Self { job, name, user, element, .. } = self;
        let node = self.nodes.get(node_index).map_or("", |(name, _)| name);
        Writer { job: *job, element: *element, name, user, step, node, node_index, rank }
    }

    /// Those that are the same in every process of the job.
    pub fn variables(&self) -> Result<Variables> {
        let (names, shares): (Vec<_>, Vec<_>) = self.nodes.iter().cloned().unzip();
        let mut all = Variables::default();
        all.set(ALLOCATION_VARIABLE, serde_json::to_string(self)?);
        all.set("SLURM_CLUSTER_NAME", CLUSTER);
        all.set("SLURM_JOB_ID SLURM_JOBID", self.job);
        all.set("SLURM_JOB_USER", &self.user);
        all.set("SLURM_JOB_UID", getuid());
        all.set("SLURM_JOB_GID", getgid());
        all.set("SLURM_JOB_NODELIST SLURM_NODELIST", hostlist::compress(&names));
        all.set("SLURM_JOB_NUM_NODES SLURM_NNODES", names.len());
        all.set(
            "SLURM_JOB_CPUS_PER_NODE",
            variables::counts(shares.iter().map(|share| share.cpus)),
        );
        all.set("SLURM_TASKS_PER_NODE", variables::counts(shares.iter().map(|share| share.ranks)));
        all.set_some("SLURM_ARRAY_JOB_ID", self.element.map(|(array, _)| array));
        all.set_some("SLURM_ARRAY_TASK_ID", self.element.map(|(_, index)| index));
        Ok(all)
    }
}

pub fn from_variable<T: DeserializeOwned>(name: &str) -> Result<T> {
    let json = env::var(name).with_context(|| format!("{name} is not set"))?;
    serde_json::from_str(&json).with_context(|| format!("{name} is damaged"))
}
