//! Fences a process in. Isolators describe a container in a [`Plan`], which is plain data; the
//! executor hands that to [`launch`], the only code that acts on it.

mod cgroup;
mod error;
mod fence;
mod init;
mod isolators;
mod kernel;
mod launcher;
mod plan;
mod report;
mod scope;

use std::{fmt, path::PathBuf};

pub use cgroup::{Cgroups, DeviceControl, MemoryWatch};
pub use error::Error;
pub use fence::{Fences, find as find_fences, lift as lift_fences};
pub use init::{keep_capabilities, read_only_copy, resize_terminal};
pub use isolators::{Request, host_memory_mib, use_image};
pub use kernel::check_kernel;
pub use launcher::{Container, launch};
pub use plan::Plan;
pub use report::{Channel, ExecCommand, Order, Report};
pub use scope::{is_unit, join as join_executors};

use self::{error::Context, isolators::Host, scope::Scope};
use crate::gpu::DeviceNode;

#[derive(Clone, Debug)]
pub struct Config {
    pub device_control: Option<DeviceControl>,
    pub cgroup_parent: Option<PathBuf>,
    pub max_processes: Option<u64>,
    /// Whether this process may move to a child of its cgroup for good, as a daemon may.
    pub may_step_aside: bool,
}

/// The part that lives in the agent: it owns the cgroup that holds all tasks, and makes plans.
pub struct Containerizer {
    host: Host,
    scope: Option<Scope>,
    config: Config,
    name: String,
}

impl Containerizer {
    /// Makes the cgroup `name`, and proves that a task's devices can be fenced beneath it.
    /// No task will see the directories in `private`.
    pub fn start(config: &Config, name: &str, private: Vec<PathBuf>) -> Result<Self, Error> {
        check_kernel()?;
        let scope = scope::is_systemd_running().then(|| Scope::open(name)).transpose()?;
        let parent = config.cgroup_parent.as_ref().or(scope.as_ref().map(|scope| &scope.path));
        let found = cgroup::discover(config.device_control, parent.map(PathBuf::as_path))?;
        let host = Host::survey(found.base.child(name), found.mount_points, config, private)?;
        let containerizer = Self { host, scope, config: config.clone(), name: name.to_owned() };
        match containerizer.prepare(&found.base) {
            Ok(()) => Ok(containerizer),
            Err(error) => {
                containerizer.parent().remove_if_unused();
                Err(error)
            }
        }
    }

    fn prepare(&self, base: &Cgroups) -> Result<(), Error> {
        self.parent().create()?;
        if self.config.may_step_aside {
            base.step_aside_if_alone(&format!("{}-agent", self.name))?;
        }
        base.share_controllers()?;
        self.parent().share_controllers()?;
        self.parent().apply(&isolators::shared_settings(&self.host))?;
        let trial = self.parent().child("trial");
        trial.destroy()?;
        let fenced = trial.create().and_then(|()| trial.restrict_devices(&[]));
        trial.destroy()?;
        fenced.context(|| "use the devices controller")
    }

    /// Starts afresh if someone has stopped our scope.
    pub fn restore_scope(&mut self) -> Result<(), Error> {
        if self.scope.as_mut().is_some_and(|scope| !scope.is_kept()) {
            *self = Self::start(&self.config, &self.name, self.host.private.clone())?;
        }
        Ok(())
    }

    /// The cgroup that holds one child for each attempt.
    pub fn parent(&self) -> &Cgroups {
        &self.host.parent
    }

    /// What an executor must join so as to outlive the agent's unit.
    pub fn executor_homes(&self) -> Vec<PathBuf> {
        self.scope.iter().flat_map(|scope| scope.homes.clone()).collect()
    }

    pub fn plan(&self, request: &Request<'_>) -> Plan {
        isolators::plan(&self.host, request)
    }

    /// Denies `gpus` to everything under `cgroups`. `agent` is eight characters that tell this
    /// agent's fences from another's.
    pub fn fence(
        &self,
        cgroups: &[PathBuf],
        agent: &str,
        gpus: &[DeviceNode],
    ) -> Result<Fences, Error> {
        let ours = self.parent().0.iter().map(|directory| directory.path.clone());
        Fences::raise(cgroups, agent, gpus, &ours.chain(self.executor_homes()).collect::<Vec<_>>())
    }
}

impl fmt::Display for Containerizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (devices, limits) =
            (self.parent().device_control(), self.parent().version_of(cgroup::Controller::Memory));
        let place = if self.scope.is_some() { "a systemd scope" } else { "no systemd" };
        write!(f, "device control {devices}, limits by cgroup {limits}, {place}")
    }
}
