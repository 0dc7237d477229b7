//! The agent's flags.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};

use super::{
    hooks::HookFlags,
    host::HostFlags,
    values::{address, agent_name, cgroup_path, feature, output_cap, period, retention, uid},
};
use crate::{
    agent, containerizer, gpu,
    model::{GPUS, Resources},
    rpc::Address,
};

pub const DEFAULT_OUTPUT_CAP: u64 = 256 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Agent")]
pub struct AgentFlags {
    /// This agent's name [default: the host's]
    #[arg(long, value_parser = agent_name)]
    pub name: Option<String>,
    /// Override or add resources, as in `cpus:8;mem:31155;licences:4` [default: detected]
    #[arg(long, value_name = "TEXT")]
    pub resources: Option<Resources>,
    /// A name that jobs can ask for with their --feature, such as nvlink; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = feature)]
    pub feature: Vec<String>,
    /// Besides root, who may be the master at the other end of the socket
    #[arg(long, value_name = "NAME", default_value = "0", hide_default_value = true, value_parser = uid)]
    pub master_user: u32,
    /// Where other hosts reach this one's tasks [default: its address toward the master]
    #[arg(long, value_name = "HOST", value_parser = address)]
    pub advertise: Option<String>,
    /// How much of each of a task's output streams is stored; past it, the middle is dropped
    /// [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = output_cap)]
    pub max_output: Option<u64>,
    /// How long the output of ended tasks is kept
    #[arg(long, value_name = "DUR", default_value = "90d", value_parser = retention)]
    pub keep_output: Duration,
    /// Change what an XID leads to: task, gpu (a note there), quarantine or ignore
    #[arg(long, value_name = "N=ACTION", value_delimiter = ',')]
    pub xid: Vec<gpu::XidRule>,
    /// How often GPUs and tasks are looked at
    #[arg(long, value_name = "DUR", default_value = "5s", value_parser = period)]
    pub sample_interval: Duration,
    /// Deny the managed GPUs to everything under this v2 cgroup, such as user.slice, until
    /// `berth unfence`; may be repeated
    #[arg(long, value_name = "CGROUP", value_parser = cgroup_path)]
    pub fence: Vec<PathBuf>,
    #[command(flatten)]
    pub host: HostFlags,
    #[command(flatten)]
    pub hooks: HookFlags,
}

impl AgentFlags {
    pub fn config(self, state_dir: PathBuf, master: Address) -> Result<agent::Config> {
        let resources = self.resources.unwrap_or_default();
        let gpus = self.host.gpu_config(resources.mentions(GPUS).then(|| resources.total().gpus()));
        Ok(agent::Config {
            name: self.name.map_or_else(host_name, Ok)?,
            images: self.host.image_config(&state_dir)?,
            state_dir,
            master,
            token: None,
            socket: None,
            master_uid: self.master_user,
            advertise: self.advertise,
            resources,
            features: self.feature.into_iter().collect(),
            gpus,
            containers: containerizer::Config {
                may_move_to_leaf: true,
                ..self.host.container_config()
            },
            xid_rules: self.xid,
            sample_interval: self.sample_interval,
            fences: self.fence,
            hooks: self.hooks.config(),
            output_cap: self.max_output.unwrap_or(DEFAULT_OUTPUT_CAP),
            keep_output: self.keep_output,
            launch_timeout: self.host.launch_timeout(),
            max_writable_bytes: self.host.max_writable_bytes(),
            tasks_end_with_agent: false,
        })
    }
}

fn host_name() -> Result<String> {
    let name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    agent_name(&name)
        .with_context(|| format!("give --name, since the host's name `{name}` will not do"))
}
