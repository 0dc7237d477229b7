//! Device access control: one list of rules, enforced by the v1 controller or by BPF on v2.

use std::{fs::File, io, os::fd::AsFd, path::Path};

use cgroups_rs::fs::devices::{DevicePermissions, DeviceType, DevicesController};

use super::{Cgroups, Controller, DeviceRule, Directory, Version, bpf_program};
use crate::{
    containerizer::{Error, error::Context},
    sys,
};

impl Cgroups {
    /// Denies every device but those in `allowed`. The kernel checks only at `open`, so call this
    /// before any process joins the cgroup.
    pub(in crate::containerizer) fn restrict_devices(
        &self,
        allowed: &[DeviceRule],
    ) -> Result<(), Error> {
        let Directory { path, mount_point, version, .. } =
            self.directory_of(Controller::Devices)?;
        match version {
            Version::V1 => write_rules(path, mount_point, allowed),
            Version::V2 => attach_program(path, allowed),
        }
        .context(|| format!("restrict the devices of {}", path.display()))
    }
}

fn write_rules(path: &Path, mount_point: &Path, allowed: &[DeviceRule]) -> io::Result<()> {
    const ANY: i64 = -1;
    const READ_WRITE: [DevicePermissions; 2] = [DevicePermissions::Read, DevicePermissions::Write];
    let controller = DevicesController::new(path.to_owned(), mount_point.to_owned());
    controller
        .deny_device(DeviceType::All, ANY, ANY, &DevicePermissions::all())
        .map_err(io::Error::other)?;
    for rule in allowed {
        let major = rule.major.into();
        let minor = rule.minor.map_or(ANY, i64::from);
        controller
            .allow_device(DeviceType::Char, major, minor, &READ_WRITE)
            .map_err(io::Error::other)?;
    }
    Ok(())
}

fn attach_program(path: &Path, allowed: &[DeviceRule]) -> io::Result<()> {
    sys::bpf::attach(File::open(path)?.as_fd(), "berth_devices", &bpf_program::allow_only(allowed))
}
