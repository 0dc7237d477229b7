//! The master's configuration. `cli/flags/master.rs` has the flag and the default for each field.

use std::{path::PathBuf, time::Duration};

use super::store::etcd;
use crate::os::hook::Hook;

#[derive(Clone)]
pub struct Config {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    /// The `HOST:PORT` for agents and clients of other hosts.
    pub listen: Option<String>,
    /// Whether an agent may say which user is calling on its socket.
    pub trusts_agents: bool,
    /// The `HOST:PORT` for the web page and the metrics.
    pub http: Option<String>,
    /// How long a granted GPU may be unused before it is shown as idle.
    pub idle_after: Duration,
    pub certificate_lifetime: Duration,
    /// Without it, the cluster is stored in SQLite and has this one master.
    pub etcd: Option<etcd::Config>,
    /// How long an agent may be silent before it is unreachable.
    pub agent_timeout: Duration,
    /// How long after that the rest of a gang with a task on that agent is stopped.
    pub gang_patience: Duration,
    /// How long ended jobs and their events are kept.
    pub keep_jobs: Duration,
    /// How long a job that has not completed keeps its environment, for `berth retry`.
    pub keep_environments: Duration,
    pub queue_file: Option<PathBuf>,
    pub notify_hook: Option<Hook>,
    /// Whether SIGHUP reloads the queue file. Under `run --local` it ends the job instead.
    pub reloads_on_hangup: bool,
}
