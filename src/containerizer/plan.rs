//! Everything about a container, as plain data.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroups, Cpusets, DeviceRule, PinRequest, Setting};
use crate::{
    gpu::{DeviceNode, Driver},
    model::{DEFAULTS_VARIABLE, OsText, Scalar, TaskSpec, User, Volume},
};

/// Where an image gets the driver's libraries. It is added to LD_LIBRARY_PATH, where Triton looks.
pub const DRIVER_LIBRARIES: &str = "/usr/local/nvidia/lib64";

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub cgroups: Cgroups,
    pub settings: Vec<Setting>,
    /// All other devices are denied.
    pub allowed_devices: Vec<DeviceRule>,
    /// The nodes in the private `/dev`, including those that the task may not open.
    pub nodes: Vec<DeviceNode>,
    /// Performed in this order.
    pub mounts: Vec<Mount>,
    /// Set by the executor once it has pulled the image. `mounts` still apply first: volumes, and
    /// the image's `/proc`, `/dev` and `/sys`, are bound from their result.
    pub image: Option<ImageRoot>,
    /// The driver to inject into the image. `None` if the task has no GPUs.
    pub driver: Option<Driver>,
    /// Sorted so that a volume comes before those that are mounted inside it.
    pub volumes: Vec<Volume>,
    /// In MiB.
    pub memory_limit: Option<Scalar>,
    pub oom_score: i32,
    pub cpusets: Cpusets,
    pub pin: Option<PinRequest>,
    /// The task's temporary folder. One in an image has none, since its `/tmp` is its own.
    pub scratch: Option<PathBuf>,
    pub process: Process,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ImageRoot {
    /// The layers' directories, with the base layer first.
    pub layers: Vec<PathBuf>,
    /// An empty directory for the overlay's upper layer, which takes the task's changes.
    pub scratch: PathBuf,
    /// The user's name and home in the image.
    pub login: String,
    pub home: PathBuf,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mount {
    /// A new file system, with no setuid programs.
    New { kind: String, target: PathBuf, options: String },
    /// A bind mount.
    Bind { source: PathBuf, target: PathBuf },
    /// If the path exists, makes it and all mounts beneath it read-only.
    ReadOnly(PathBuf),
    /// If the path exists, covers it with an empty directory or with `/dev/null`.
    Hide(PathBuf),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub user: User,
    /// The task's spec, as the isolators have completed it. It has no `image`, so that no registry
    /// login reaches init.
    ///
    /// If a name occurs twice in its environment, the later entry wins. Only the user's command
    /// sees those variables: init does not run with them.
    pub spec: TaskSpec,
}

impl Process {
    pub fn set_variable(&mut self, name: &str, value: impl std::fmt::Display) {
        self.spec.environment.push(format!("{name}={value}").as_str().into());
    }

    /// Sets the variable unless the user has, and notes in `BERTH_DEFAULTS` that it is ours.
    pub fn set_default(&mut self, name: &str, value: impl std::fmt::Display) {
        if self.variable(name).is_none() {
            self.replace_default(name, value);
        }
    }

    pub fn replace_default(&mut self, name: &str, value: impl std::fmt::Display) {
        let earlier = self.variable(DEFAULTS_VARIABLE).unwrap_or_default().display().to_string();
        self.set_variable(DEFAULTS_VARIABLE, format_args!("{earlier}{name}={value};"));
        self.set_variable(name, value);
    }

    pub fn variable(&self, name: &str) -> Option<&std::ffi::OsStr> {
        let mut variables = self.spec.environment.iter().rev().filter_map(OsText::as_variable);
        variables.find(|(found, _)| *found == name).map(|(_, value)| value)
    }

    /// The absolute paths in a colon-separated variable such as `PATH`.
    pub fn dirs_in(&self, variable: &str) -> impl Iterator<Item = PathBuf> {
        let list = self.variable(variable).unwrap_or_default();
        std::env::split_paths(list).filter(|dir| dir.is_absolute())
    }
}
