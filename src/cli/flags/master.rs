//! The master's flags.

use std::{path::PathBuf, time::Duration};

use super::{
    etcd::EtcdFlags,
    hooks,
    values::{certificate_lifetime, hook, host_port, page_address, period, retention},
};
use crate::{cli::client::DEFAULT_SOCKET, master, model::units::parse_duration, os::hook::Hook};

#[derive(clap::Args)]
#[command(next_help_heading = "Master")]
pub struct MasterFlags {
    /// Where local clients and agents connect
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Where agents and clients of other hosts connect, with mutual TLS
    #[arg(long, value_name = "HOST:PORT", value_parser = host_port)]
    listen: Option<String>,
    /// How long their certificates last; each is renewed after a third of that
    #[arg(long, value_name = "DUR", default_value = "90d", value_parser = certificate_lifetime)]
    certificate_lifetime: Duration,
    /// Let users on agents' hosts in without a login; root on any of them can then act as any user
    /// but root and this master's
    #[arg(long, requires = "listen")]
    trust_agents: bool,
    /// Serve a read-only page, /metrics and /healthz, to anyone who can connect; a bare port is on loopback
    #[arg(long, value_name = "HOST:PORT", value_parser = page_address)]
    http: Option<String>,
    /// How long a granted GPU may be unused before it is marked idle
    #[arg(long, value_name = "DUR", default_value = "30m", value_parser = parse_duration)]
    idle_after: Duration,
    /// Silence after which an agent is UNREACHABLE
    #[arg(long, value_name = "DUR", default_value = "60s", value_parser = period)]
    agent_timeout: Duration,
    /// A YAML file of queues, read again on SIGHUP [default: one queue, root.default]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// Run for each notable event, with that as JSON on its input
    #[arg(long, value_name = "PATH", value_parser = hook)]
    notify: Option<PathBuf>,
    /// How long a gang's task may be unreachable before the rest are stopped
    #[arg(long, value_name = "DUR", default_value = "10m", value_parser = parse_duration)]
    gang_patience: Duration,
    /// How long ended jobs and their events are kept
    #[arg(long, value_name = "DUR", default_value = "365d", value_parser = retention)]
    keep_jobs: Duration,
    /// How long a job that did not complete keeps its environment, for `berth retry`; 0 for not at all
    #[arg(long, value_name = "DUR", default_value = "7d", value_parser = parse_duration)]
    keep_environments: Duration,
    #[command(flatten)]
    etcd: EtcdFlags,
}

impl MasterFlags {
    pub fn config(self, state_dir: PathBuf) -> master::Config {
        master::Config {
            state_dir,
            socket: self.socket,
            listen: self.listen,
            trusts_agents: self.trust_agents,
            http: self.http,
            idle_after: self.idle_after,
            certificate_lifetime: self.certificate_lifetime,
            etcd: self.etcd.config(),
            agent_timeout: self.agent_timeout,
            gang_patience: self.gang_patience,
            keep_jobs: self.keep_jobs,
            keep_environments: self.keep_environments,
            queue_file: self.queues,
            notify_hook: self.notify.map(|path| Hook {
                name: "--notify program",
                path,
                timeout: hooks::DEFAULT_TIMEOUT,
            }),
            reloads_on_hangup: true,
        }
    }
}
