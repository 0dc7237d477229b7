//! The agent's settings, which its flags fill in.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use crate::{
    containerizer, gpu, image,
    model::Resources,
    os::hook::Hook,
    rpc::{Address, Token},
};

pub struct Config {
    pub name: String,
    pub state_dir: PathBuf,
    pub master: Address,
    /// For the first contact with a master on another host.
    pub token: Option<Token>,
    /// Where it forwards this host's users to a master on another host.
    pub socket: Option<PathBuf>,
    /// The user, besides root, who may listen on the master's socket.
    pub master_uid: u32,
    /// The address at which other hosts reach this one's tasks.
    pub advertise: Option<String>,
    pub resources: Resources,
    pub features: BTreeSet<String>,
    pub gpus: gpu::Config,
    pub xid_rules: Vec<gpu::XidRule>,
    pub sample_interval: Duration,
    pub containers: containerizer::Config,
    pub images: image::Config,
    /// Cgroups that are denied the managed GPUs.
    pub fences: Vec<PathBuf>,
    pub hooks: HookConfig,
    /// Bytes stored of each stream of each attempt.
    pub output_cap: u64,
    /// How long the output of an ended attempt is kept.
    pub keep_output: Duration,
    /// How long a launch may take from its container's creation until its command runs.
    pub launch_timeout: Duration,
    /// How much a task may write to its image's writable layer.
    pub max_writable_bytes: u64,
    /// True under `run --local`. A daemon's tasks outlive it.
    pub tasks_end_with_agent: bool,
}

#[derive(Clone)]
pub struct HookConfig {
    pub prolog: Option<Hook>,
    pub epilog: Option<Hook>,
    /// Without one, a fault lasts for `health_interval` at most.
    pub health_check: Option<Hook>,
    pub health_interval: Duration,
}
