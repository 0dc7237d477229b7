//! Everything about a container, as data.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroups, DeviceRule, Setting};
use crate::{
    gpu::{DeviceNode, Driver},
    model::{OpenFiles, OsText, Scalar, User, Volume, WindowSize},
};

/// In an image. It is also in LD_LIBRARY_PATH, which is where Triton looks.
pub const DRIVER_LIBRARIES: &str = "/usr/local/nvidia/lib64";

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
    /// Set by the executor, once it has the image. The mounts above are then what volumes, and the
    /// image's `/proc`, `/dev` and `/sys`, are taken from.
    pub image: Option<ImageRoot>,
    /// What an image is given, if the task has GPUs.
    pub driver: Option<Driver>,
    /// Each comes before those within it.
    pub volumes: Vec<Volume>,
    /// In MiB.
    pub memory_limit: Option<Scalar>,
    pub oom_score: i32,
    pub process: Process,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ImageRoot {
    /// The base first.
    pub layers: Vec<PathBuf>,
    /// An empty directory, for what the task changes.
    pub scratch: PathBuf,
    /// The user's name and home in the image.
    pub login: String,
    pub home: PathBuf,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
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
    pub terminal: Option<WindowSize>,
}

impl Process {
    pub fn set_variable(&mut self, name: &str, value: impl std::fmt::Display) {
        self.environment.push(format!("{name}={value}").as_str().into());
    }

    pub fn variable(&self, name: &str) -> Option<&std::ffi::OsStr> {
        let mut variables = self.environment.iter().rev().filter_map(OsText::as_variable);
        variables.find(|(found, _)| *found == name).map(|(_, value)| value)
    }

    /// The absolute paths in a list such as `PATH`.
    pub fn folders_in(&self, variable: &str) -> impl Iterator<Item = PathBuf> {
        let list = self.variable(variable).unwrap_or_default();
        std::env::split_paths(list).filter(|folder| folder.is_absolute())
    }
}
