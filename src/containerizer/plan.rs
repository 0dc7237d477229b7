//! Everything about a container, as data.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroups, DeviceRule, Setting};
use crate::{
    gpu::DeviceNode,
    model::{OpenFiles, OsText, Scalar, User},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub cgroups: Cgroups,
    pub settings: Vec<Setting>,
    /// All other devices are denied.
    pub allowed_devices: Vec<DeviceRule>,
    /// What the private `/dev` holds, whether allowed or not.
    pub nodes: Vec<DeviceNode>,
    /// In order.
    pub mounts: Vec<Mount>,
    /// In MiB.
    pub memory_limit: Option<Scalar>,
    pub oom_score: i32,
    pub process: Process,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mount {
    /// A new file system, with no setuid programs.
    New { kind: String, target: PathBuf, options: String },
    /// Shows a directory in another place.
    Bind { source: PathBuf, target: PathBuf },
    /// If the path exists, makes it and all mounts beneath it read-only.
    ReadOnly(PathBuf),
    /// If the path exists, covers it with an empty directory or with `/dev/null`.
    Hide(PathBuf),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Process {
    pub command: Vec<OsText>,
    /// Of two entries with one name, the later wins. Nothing sees these before the final `execve`.
    pub environment: Vec<OsText>,
    pub workdir: OsText,
    pub user: User,
    pub umask: u32,
    pub open_files: Option<OpenFiles>,
    pub output_file: Option<OsText>,
    pub takes_input: bool,
}

impl Process {
    pub fn set_variable(&mut self, name: &str, value: impl std::fmt::Display) {
        self.environment.push(format!("{name}={value}").as_str().into());
    }

    pub fn variable(&self, name: &str) -> Option<&std::ffi::OsStr> {
        let mut variables = self.environment.iter().rev().filter_map(OsText::as_variable);
        variables.find(|(found, _)| *found == name).map(|(_, value)| value)
    }
}
