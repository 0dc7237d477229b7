//! Creates, configures and joins cgroups. Each controller is used from whichever hierarchy has it,
//! so one [`Cgroups`] is a directory in each of up to four hierarchies.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::containerizer::{DeviceControl, Error, error::Context};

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

/// A cgroup's directory in one hierarchy, with the controllers that Berth uses there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    pub path: PathBuf,
    pub mount_point: PathBuf,
    pub version: Version,
    pub controllers: Vec<Controller>,
}

/// A value to write to one of a controller's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting {
    pub controller: Controller,
    pub file: String,
    pub value: String,
    /// Marks a swap limit. Its file exists only if the kernel accounts for swap, and it may be
    /// missing on a host without swap.
    pub limits_swap: bool,
}

impl Setting {
    pub fn new(controller: Controller, file: &str, value: impl ToString) -> Self {
        Self { controller, file: file.to_owned(), value: value.to_string(), limits_swap: false }
    }
}

/// One cgroup, as its directory in each hierarchy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroups(pub(in crate::containerizer) Vec<Directory>);

impl Cgroups {
    pub fn child(&self, name: &str) -> Self {
        let beneath = |dir: &Directory| Directory { path: dir.path.join(name), ..dir.clone() };
        Self(self.0.iter().map(beneath).collect())
    }

    pub fn parent(&self) -> Self {
        let mut parent = self.clone();
        for dir in &mut parent.0 {
            dir.path.pop();
        }
        parent
    }

    pub(super) fn name(&self) -> String {
        let name = self.0.first().and_then(|dir| dir.path.file_name());
        name.unwrap_or_default().to_string_lossy().into_owned()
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

    pub(in crate::containerizer) fn version_of(&self, controller: Controller) -> Version {
        self.directory_of(controller).map_or(Version::V2, |dir| dir.version)
    }

    pub(super) fn directory_of(&self, controller: Controller) -> Result<&Directory, Error> {
        let found = self.0.iter().find(|dir| dir.controllers.contains(&controller));
        found.ok_or(Error::NoController(controller.into()))
    }

    pub(super) fn of_version(&self, version: Version) -> impl Iterator<Item = &Directory> {
        self.0.iter().filter(move |dir| dir.version == version)
    }

    /// Makes the directories that do not exist yet.
    pub(in crate::containerizer) fn create(&self) -> Result<(), Error> {
        for Directory { path, .. } in &self.0 {
            match std::fs::create_dir(path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                    return Err(Error::ReadOnly(path.clone()));
                }
                made => made.context(|| format!("make the cgroup {}", path.display()))?,
            }
        }
        Ok(())
    }

    /// Moves this process to the child cgroup `leaf` if it is the only process here, as it is in a
    /// container. On v2, a cgroup that has processes cannot enable controllers for its children.
    pub(in crate::containerizer) fn move_to_leaf_if_alone(&self, leaf: &str) -> Result<(), Error> {
        let needs_controllers = |dir: &&Directory| dir.controllers != [Controller::Devices];
        for Directory { path, .. } in self.of_version(Version::V2).filter(needs_controllers) {
            let listed =
                fs_err::read_to_string(path.join("cgroup.procs")).context(|| "read a cgroup")?;
            if listed.trim() == std::process::id().to_string() {
                let leaf_path = path.join(leaf);
                let step = || format!("move the agent beneath {}", path.display());
                std::fs::create_dir_all(&leaf_path).context(step)?;
                write(&leaf_path.join("cgroup.procs"), "0").context(step)?;
            }
        }
        Ok(())
    }

    /// On v2, a cgroup has only the controllers in its parent's `cgroup.subtree_control`.
    pub(in crate::containerizer) fn enable_subtree_controllers(&self) -> Result<(), Error> {
        for Directory { path, controllers, .. } in self.of_version(Version::V2) {
            let file = path.join("cgroup.subtree_control");
            let enabled = fs_err::read_to_string(&file).context(|| "read a cgroup")?;
            let mut request = String::new();
            for controller in controllers {
                let name: &str = controller.into();
                let is_enabled = enabled.split_whitespace().any(|found| found == name);
                // v2 controls devices by BPF, and has no such controller.
                if *controller != Controller::Devices && !is_enabled {
                    request += &format!("+{name} ");
                }
            }
            match write(&file, &request) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    return Err(Error::Occupied(path.clone()));
                }
                written => written.context(|| format!("write to {}", file.display()))?,
            }
        }
        Ok(())
    }

    /// Writes each setting. A limit that cannot be set is an error, and is never skipped.
    pub(in crate::containerizer) fn apply(&self, settings: &[Setting]) -> Result<(), Error> {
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

    /// Opens the v2 directory, if there is one, for `CLONE_INTO_CGROUP`.
    pub(in crate::containerizer) fn open_v2(&self) -> Result<Option<File>, Error> {
        let Some(Directory { path, .. }) = self.of_version(Version::V2).next() else {
            return Ok(None);
        };
        let dir = File::open(path).context(|| format!("open the cgroup {}", path.display()))?;
        Ok(Some(dir))
    }

    /// Moves this process, which must have one thread, into the v1 directories. It writes to
    /// `tasks`, because a write to `cgroup.procs` takes a global lock in the kernel.
    pub(in crate::containerizer) fn join_v1(&self) -> Result<(), Error> {
        for Directory { path, .. } in self.of_version(Version::V1) {
            write(&path.join("tasks"), "0").context(|| format!("join {}", path.display()))?;
        }
        Ok(())
    }
}

/// Unlike `fs::write`, never tries to create the file, so a missing one is `NotFound`.
pub(super) fn write(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}
