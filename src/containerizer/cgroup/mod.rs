//! Cgroups. Each controller is used from whichever hierarchy has it, so one cgroup of ours is a
//! directory in each of up to four hierarchies.

pub mod bpf_program;
mod devices;
mod discovery;
mod memory_watch;
mod teardown;
mod usage;

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use self::{
    devices::DeviceRule,
    discovery::{directories_at, discover, v2_directory},
    memory_watch::MemoryWatch,
    teardown::children,
};
use super::{Error, error::Context};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Controller {
    Devices,
    Cpu,
    Memory,
    Pids,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Version {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum DeviceControl {
    V1,
    Ebpf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    pub path: PathBuf,
    pub mount_point: PathBuf,
    pub version: Version,
    pub controllers: Vec<Controller>,
}

/// A value for one of a controller's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting {
    pub controller: Controller,
    pub file: String,
    pub value: String,
    /// The file exists only if the kernel counts swap, and matters only if the host has any.
    pub limits_swap: bool,
}

impl Setting {
    pub fn new(controller: Controller, file: &str, value: impl ToString) -> Self {
        Self { controller, file: file.to_owned(), value: value.to_string(), limits_swap: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroups(pub(super) Vec<Directory>);

impl Cgroups {
    pub fn child(&self, name: &str) -> Self {
        let beneath = |dir: &Directory| Directory { path: dir.path.join(name), ..dir.clone() };
        Self(self.0.iter().map(beneath).collect())
    }

    pub fn parent(&self) -> Self {
        let mut parent = self.clone();
        parent.0.iter_mut().for_each(|dir| _ = dir.path.pop());
        parent
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.0.iter().all(|dir| dir.path.ends_with(name))
    }

    pub fn exists(&self) -> bool {
        self.0.iter().any(|dir| dir.path.exists())
    }

    pub fn device_control(&self) -> DeviceControl {
        match self.version_of(Controller::Devices) {
            Version::V1 => DeviceControl::V1,
            Version::V2 => DeviceControl::Ebpf,
        }
    }

    pub(super) fn version_of(&self, controller: Controller) -> Version {
        self.directory_of(controller).map_or(Version::V2, |dir| dir.version)
    }

    fn directory_of(&self, controller: Controller) -> Result<&Directory, Error> {
        let found = self.0.iter().find(|dir| dir.controllers.contains(&controller));
        found.ok_or(Error::NoController(controller.into()))
    }

    fn of_version(&self, version: Version) -> impl Iterator<Item = &Directory> {
        self.0.iter().filter(move |dir| dir.version == version)
    }

    pub(super) fn create(&self) -> Result<(), Error> {
        self.0.iter().try_for_each(|Directory { path, .. }| match std::fs::create_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                Err(Error::ReadOnly(path.clone()))
            }
            made => made.context(|| format!("make the cgroup {}", path.display())),
        })
    }

    /// On v2, a cgroup with processes cannot hand controllers down. If its only one is ours, as
    /// in a container, that moves to the child `leaf`.
    pub(super) fn step_aside_if_alone(&self, leaf: &str) -> Result<(), Error> {
        let needs_controllers = |dir: &&Directory| dir.controllers != [Controller::Devices];
        for Directory { path, .. } in self.of_version(Version::V2).filter(needs_controllers) {
            let listed =
                fs_err::read_to_string(path.join("cgroup.procs")).context(|| "read a cgroup")?;
            if listed.trim() == std::process::id().to_string() {
                let moved = std::fs::create_dir_all(path.join(leaf))
                    .and_then(|()| write(&path.join(leaf).join("cgroup.procs"), "0"));
                moved.context(|| format!("move the agent beneath {}", path.display()))?;
            }
        }
        Ok(())
    }

    /// On v2, a cgroup has only the controllers that its parent hands down.
    pub(super) fn share_controllers(&self) -> Result<(), Error> {
        for Directory { path, controllers, .. } in self.of_version(Version::V2) {
            let file = path.join("cgroup.subtree_control");
            let shared = fs_err::read_to_string(&file).context(|| "read a cgroup")?;
            let names = controllers.iter().filter(|c| **c != Controller::Devices).map(<&str>::from);
            let missing = names.filter(|name| !shared.split_whitespace().any(|s| s == *name));
            let request: String = missing.map(|name| format!("+{name} ")).collect();
            match write(&file, &request) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    return Err(Error::Occupied(path.clone()));
                }
                written => written.context(|| format!("write to {}", file.display()))?,
            }
        }
        Ok(())
    }

    /// A limit that cannot be set is an error: it is never skipped.
    pub(super) fn apply(&self, settings: &[Setting]) -> Result<(), Error> {
        for Setting { controller, file, value, limits_swap } in settings {
            let path = self.directory_of(*controller)?.path.join(file);
            match write(&path, value) {
                Err(error) if *limits_swap && error.kind() == io::ErrorKind::NotFound => {
                    if rustix::system::sysinfo().totalswap > 0 {
                        return Err(error).context(|| {
                            "limit swap, which the kernel does not count (boot with swapaccount=1)"
                        });
                    }
                }
                written => written.context(|| format!("write {value} to {}", path.display()))?,
            }
        }
        Ok(())
    }

    /// For `CLONE_INTO_CGROUP`.
    pub(super) fn open_v2(&self) -> Result<Option<File>, Error> {
        let open = |dir: &Directory| {
            File::open(&dir.path).context(|| format!("open the cgroup {}", dir.path.display()))
        };
        self.of_version(Version::V2).next().map(open).transpose()
    }

    /// Moves this process, which must have one thread. Through `tasks` that takes no global lock.
    pub(super) fn join_v1(&self) -> Result<(), Error> {
        self.of_version(Version::V1).try_for_each(|Directory { path, .. }| {
            write(&path.join("tasks"), "0").context(|| format!("join {}", path.display()))
        })
    }
}

/// Unlike `fs::write`, never tries to create the file, so a missing one is `NotFound`.
fn write(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}
