//! The agent's side of the containerizer: it sets up the cgroup that contains all tasks, and makes
//! a plan for each.

use std::{fmt, path::PathBuf};

use super::{
    Cgroups, Config, Cpusets, Error, Fences, Plan, Request, cgroup, check_kernel,
    error::Context,
    isolators::{self, Host},
    systemd_scope::{self, Scope},
};
use crate::gpu::DeviceNode;

pub struct Containerizer {
    host: Host,
    scope: Option<Scope>,
    config: Config,
    name: String,
    v1_cpuset: Option<PathBuf>,
}

impl Containerizer {
    /// Makes the cgroup `name` for all tasks, and tests that device rules work beneath it. No task
    /// will see the directories in `hidden_dirs`.
    pub fn start(config: &Config, name: &str, hidden_dirs: Vec<PathBuf>) -> Result<Self, Error> {
        check_kernel()?;
        let scope =
            if systemd_scope::is_systemd_running() { Some(Scope::open(name)?) } else { None };
        let parent = config.cgroup_parent.as_ref().or(scope.as_ref().map(|scope| &scope.path));
        let found = cgroup::discover(config.device_control, parent.map(PathBuf::as_path))?;
        let host = Host::detect(found.base.child(name), found.mount_points, config, hidden_dirs)?;
        let containerizer = Self {
            host,
            scope,
            config: config.clone(),
            name: name.to_owned(),
            v1_cpuset: found.v1_cpuset,
        };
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
        if self.config.may_move_to_leaf {
            base.move_to_leaf_if_alone(&format!("{}-agent", self.name))?;
        }
        base.enable_subtree_controllers()?;
        self.parent().enable_subtree_controllers()?;
        self.parent().apply(&isolators::shared_settings(&self.host))?;
        // Fail now, and not at the first launch, if device rules cannot be set.
        let trial = self.parent().child("trial");
        trial.destroy()?;
        let fenced = trial.create().and_then(|()| trial.restrict_devices(&[]));
        trial.destroy()?;
        fenced.context(|| "use the devices controller")
    }

    /// Fails if a task's cgroups could not be made. It restores the cgroup
    /// that contains all tasks, if someone has removed that.
    pub fn self_test(&mut self) -> Result<(), Error> {
        self.restore_scope()?;
        self.prepare(&self.parent().parent())
    }

    /// Sets everything up again if someone has stopped the systemd scope.
    pub fn restore_scope(&mut self) -> Result<(), Error> {
        if self.scope.as_mut().is_some_and(|scope| !scope.is_alive()) {
            *self = Self::start(&self.config, &self.name, self.host.hidden_dirs.clone())?;
        }
        Ok(())
    }

    /// The cgroup that holds one child for each attempt.
    pub fn parent(&self) -> &Cgroups {
        &self.host.parent
    }

    /// The cgroup directories that an executor must join to outlive the agent's systemd unit.
    pub fn executor_cgroups(&self) -> Vec<PathBuf> {
        self.scope.iter().flat_map(|scope| scope.executor_cgroups.clone()).collect()
    }

    /// `pins_dir` is where they keep track of pinned tasks.
    pub fn cpusets(&self, pins_dir: PathBuf) -> Cpusets {
        Cpusets::new(pins_dir, self.parent().clone(), self.v1_cpuset.clone())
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
        let mut task_cgroups: Vec<PathBuf> =
            self.parent().0.iter().map(|directory| directory.path.clone()).collect();
        task_cgroups.extend(self.executor_cgroups());
        Fences::attach(cgroups, agent, gpus, &task_cgroups)
    }
}

impl fmt::Display for Containerizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = self.parent().device_control();
        let limits = self.parent().version_of(cgroup::Controller::Memory);
        let place = if self.scope.is_some() { "a systemd scope" } else { "no systemd" };
        write!(f, "device control {devices}, limits by cgroup {limits}, {place}")
    }
}
