//! The flags of an agent's hooks.

use std::{path::PathBuf, time::Duration};

use super::values::{hook, period};
use crate::{agent::HookConfig, os::hook::Hook};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_HEALTH_INTERVAL: Duration = Duration::from_secs(60);

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Hooks")]
pub struct HookFlags {
    /// Run as root before each task; if it fails, the task goes elsewhere and the host is closed
    #[arg(long, value_name = "PATH", value_parser = hook)]
    prolog: Option<PathBuf>,
    /// Run as root after each task, before its GPUs are granted again; a failure closes the host
    #[arg(long, value_name = "PATH", value_parser = hook)]
    epilog: Option<PathBuf>,
    /// Run as root at the start and then periodically; no task starts until it passes
    #[arg(long, value_name = "PATH", value_parser = hook)]
    health_check: Option<PathBuf>,
    /// The pause between two health checks [default: 60s]
    #[arg(long, value_name = "DUR", value_parser = period)]
    health_interval: Option<Duration>,
    /// After this, one of these three is killed and has failed [default: 60s]
    #[arg(long, value_name = "DUR", value_parser = period)]
    hook_timeout: Option<Duration>,
}

impl HookFlags {
    pub fn config(self) -> HookConfig {
        let timeout = self.hook_timeout.unwrap_or(DEFAULT_TIMEOUT);
        let hook = |name, path: Option<PathBuf>| path.map(|path| Hook { name, path, timeout });
        HookConfig {
            prolog: hook("prolog", self.prolog),
            epilog: hook("epilog", self.epilog),
            health_check: hook("health check", self.health_check),
            health_interval: self.health_interval.unwrap_or(DEFAULT_HEALTH_INTERVAL),
        }
    }
}
