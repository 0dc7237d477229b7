//! Fences a process in. Isolators describe a container in a [`Plan`], which is plain data; the
//! executor hands that to [`launch`], the only code that acts on it.

mod cgroup;
mod error;
mod init;
mod isolators;
mod launcher;
mod plan;
mod report;

use std::path::PathBuf;

pub use cgroup::{Cgroups, DeviceControl, MemoryWatch};
pub use error::Error;
pub use init::keep_capabilities;
pub use isolators::{Request, host_memory_mib};
pub use launcher::{Container, launch};
pub use plan::Plan;
pub use report::{Order, Report};

use self::{error::Context, isolators::Host};

#[derive(Clone, Debug)]
pub struct Config {
    pub device_control: Option<DeviceControl>,
    pub cgroup_parent: Option<PathBuf>,
    pub max_processes: Option<u64>,
}

/// The part that lives in the agent: it owns the cgroup that holds all tasks, and makes plans.
pub struct Containerizer {
    host: Host,
}

impl Containerizer {
    /// Makes the cgroup `name`, and proves that a task's devices can be fenced beneath it.
    /// No task will see the directories in `private`.
    pub fn start(config: &Config, name: &str, private: Vec<PathBuf>) -> Result<Self, Error> {
        let found = cgroup::discover(config.device_control, config.cgroup_parent.as_deref())?;
        let host = Host::survey(found.base.child(name), found.mount_points, config, private)?;
        let containerizer = Self { host };
        match containerizer.prepare(&found.base) {
            Ok(()) => Ok(containerizer),
            Err(error) => {
                containerizer.parent().remove_if_unused();
                Err(error)
            }
        }
    }

    fn prepare(&self, base: &Cgroups) -> Result<(), Error> {
        base.share_controllers()?;
        self.parent().create()?;
        self.parent().share_controllers()?;
        self.parent().apply(&isolators::shared_settings(&self.host))?;
        let trial = self.parent().child("trial");
        trial.destroy()?;
        let fenced = trial.create().and_then(|()| trial.restrict_devices(&[]));
        trial.destroy()?;
        fenced.context(|| "use the devices controller")
    }

    /// The cgroup that holds one child for each attempt.
    pub fn parent(&self) -> &Cgroups {
        &self.host.parent
    }

    pub fn plan(&self, request: &Request<'_>) -> Plan {
        isolators::plan(&self.host, request)
    }
}
