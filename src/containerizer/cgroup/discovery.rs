//! Finds each controller's hierarchy, and where in it the agent may make cgroups.

use std::{
    io,
    path::{Path, PathBuf},
};

use procfs_core::{
    FromRead, ProcessCGroup, ProcessCGroups,
    process::{MountInfo, MountInfos},
};

use super::{Cgroups, Controller, Directory, Version};
use crate::containerizer::{DeviceControl, Error, error::Context};

pub struct Discovered {
    /// The cgroup beneath which the agent makes its own.
    pub base: Cgroups,
    /// The mount point of every cgroup file system, whether Berth uses it or not.
    pub mount_points: Vec<PathBuf>,
    /// The same as `base`, for cpusets, if they have a v1 hierarchy.
    pub v1_cpuset: Option<PathBuf>,
}

/// Picks a hierarchy for each controller. `parent` is a path from the root of each hierarchy or, if
/// it is relative, from this process's cgroup.
pub fn discover(
    control: Option<DeviceControl>,
    parent: Option<&Path>,
) -> Result<Discovered, Error> {
    let (mounts, own) = read_mounts_and_cgroups()?;
    let parent = parent.unwrap_or(Path::new(""));

    let mut base: Vec<Directory> = Vec::new();
    for controller in [Controller::Devices, Controller::Cpu, Controller::Memory, Controller::Pids] {
        let v1 = locate(&mounts, &own, Some(controller.into()), parent);
        let v2 = locate(&mounts, &own, None, parent);
        let directory = choose(controller, control, v1, v2)?;
        match base.iter_mut().find(|known| known.path == directory.path) {
            Some(known) => known.controllers.push(controller),
            None => base.push(Directory { controllers: vec![controller], ..directory }),
        }
    }
    // systemd makes no directory for a scope in that hierarchy.
    let cpusets = [parent, Path::new("")].map(|path| locate(&mounts, &own, Some("cpuset"), path));
    let v1_cpuset = cpusets.into_iter().flatten().map(|dir| dir.path).find(|path| path.is_dir());
    let mount_points = mounts.into_iter().map(|mount| mount.mount_point).collect();
    Ok(Discovered { base: Cgroups(base), mount_points, v1_cpuset })
}

/// The directory of the v2 cgroup `path`, which need not exist. `None` if v2 is not mounted.
pub fn v2_directory(path: &Path) -> Result<Option<PathBuf>, Error> {
    let (mounts, own) = read_mounts_and_cgroups()?;
    Ok(locate(&mounts, &own, None, path).map(|directory| directory.path))
}

/// The directory of the cgroup with that absolute path, in each hierarchy where it exists.
pub fn directories_at(path: &Path) -> Result<Vec<(PathBuf, Version)>, Error> {
    let in_mount = |mount: MountInfo| {
        let directory = mount.mount_point.join(path.strip_prefix(&mount.root).ok()?);
        let version = if mount.fs_type == "cgroup2" { Version::V2 } else { Version::V1 };
        directory.is_dir().then_some((directory, version))
    };
    let (mounts, _) = read_mounts_and_cgroups()?;
    Ok(mounts.into_iter().filter_map(in_mount).collect())
}

/// Returns the mounted cgroup file systems, and this process's cgroup in each hierarchy.
fn read_mounts_and_cgroups() -> Result<(Vec<MountInfo>, Vec<ProcessCGroup>), Error> {
    let mounts = MountInfos::from_file("/proc/self/mountinfo").map_err(io::Error::other);
    let mut mounts = mounts.context(|| "list mounts")?.0;
    mounts.retain(|mount| mount.fs_type.starts_with("cgroup") && is_visible(mount));
    let own = ProcessCGroups::from_file("/proc/self/cgroup").map_err(io::Error::other);
    Ok((mounts, own.context(|| "find the agent's own cgroup")?.0))
}

/// False for a mount that a later one has covered, which `mountinfo` still lists.
fn is_visible(mount: &MountInfo) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
    let found = statx(CWD, &mount.mount_point, AtFlags::empty(), StatxFlags::MNT_ID);
    found.is_ok_and(|found| i32::try_from(found.stx_mnt_id) == Ok(mount.mnt_id))
}

/// Prefers v1, unless `--device-control` decides, and checks that the controller is usable there.
fn choose(
    controller: Controller,
    control: Option<DeviceControl>,
    v1: Option<Directory>,
    v2: Option<Directory>,
) -> Result<Directory, Error> {
    let name: &'static str = controller.into();
    let absent = |wanted, needs| Error::NoDeviceControl { wanted, needs };
    let directory = match control.filter(|_| controller == Controller::Devices) {
        Some(wanted @ DeviceControl::V1) => {
            v1.ok_or(absent(wanted, "the v1 devices controller"))?
        }
        Some(wanted @ DeviceControl::Ebpf) => v2.ok_or(absent(wanted, "cgroup v2"))?,
        None => v1.or(v2).ok_or(Error::NoController(name))?,
    };
    if !directory.path.is_dir() {
        return Err(Error::NoParent(directory.path));
    }
    if directory.version == Version::V2 && controller != Controller::Devices {
        let available = fs_err::read_to_string(directory.path.join("cgroup.controllers"))
            .context(|| "list controllers")?;
        if !available.split_whitespace().any(|found| found == name) {
            return Err(Error::NoController(name));
        }
    }
    Ok(directory)
}

/// Finds the cgroup `parent` in the v1 hierarchy of the controller `name` or, with `None`, in the v2 one.
fn locate(
    mounts: &[MountInfo],
    own: &[ProcessCGroup],
    name: Option<&str>,
    parent: &Path,
) -> Option<Directory> {
    let own = own.iter().find(|cgroup| match name {
        Some(name) => cgroup.controllers.iter().any(|found| found == name),
        None => cgroup.hierarchy == 0,
    })?;
    let wanted = Path::new(&own.pathname).join(parent);
    let mut candidates = mounts.iter().filter(|mount| match name {
        Some(name) => mount.super_options.contains_key(name),
        None => mount.fs_type == "cgroup2",
    });
    candidates.find_map(|mount| {
        Some(Directory {
            path: mount.mount_point.join(wanted.strip_prefix(&mount.root).ok()?),
            mount_point: mount.mount_point.clone(),
            version: if name.is_some() { Version::V1 } else { Version::V2 },
            controllers: Vec::new(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn located(controller: Option<Controller>, parent: &str) -> Option<PathBuf> {
        let mounts = [
            "1 0 0:1 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
            "2 0 0:2 /box /cg/memory rw - cgroup cgroup rw,memory",
            "3 0 0:3 / /cg/unified rw - cgroup2 cgroup2 rw",
        ];
        let mounts = mounts.map(|line| MountInfo::from_line(line).unwrap());
        let own = "2:memory:/box/shell\n1:cpu,cpuacct:/\n0::/user\n";
        let own = ProcessCGroups::from_read(own.as_bytes()).unwrap().0;
        locate(&mounts, &own, controller.map(Into::into), Path::new(parent))
            .map(|directory| directory.path)
    }

    #[test]
    fn our_own_cgroup_is_found_under_shared_and_partial_mounts() {
        assert_eq!(located(Some(Controller::Cpu), ""), Some("/cg/cpu,cpuacct".into()));
        assert_eq!(located(Some(Controller::Memory), ""), Some("/cg/memory/shell".into()));
        assert_eq!(located(None, ""), Some("/cg/unified/user".into()));
        assert_eq!(located(Some(Controller::Pids), ""), None);
    }

    #[test]
    fn a_parent_never_escapes_its_mount() {
        assert_eq!(located(None, "jobs"), Some("/cg/unified/user/jobs".into()));
        assert_eq!(located(None, "/jobs"), Some("/cg/unified/jobs".into()));
        assert_eq!(located(Some(Controller::Memory), "/jobs"), None);
    }
}
