//! The fence itself: one list of rules, enforced by the v1 controller or by BPF on v2.

use std::{fs::File, io, os::fd::AsFd, path::Path};

use cgroups_rs::fs::devices::{DevicePermissions, DeviceType, DevicesController};
use serde::{Deserialize, Serialize};

use super::{Cgroups, Controller, Directory, Version, bpf_program};
use crate::{
    containerizer::{Error, error::Context},
    sys,
};

/// Allows reading and writing a character device. No rule allows a block device or `mknod`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceRule {
    pub major: u32,
    /// `None` for all.
    pub minor: Option<u32>,
}

impl Cgroups {
    /// The kernel checks at `open`, so this must come before any process joins.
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
    let denied = controller.deny_device(DeviceType::All, ANY, ANY, &DevicePermissions::all());
    denied.map_err(io::Error::other)?;
    allowed.iter().try_for_each(|rule| {
        let (major, minor) = (rule.major.into(), rule.minor.map_or(ANY, i64::from));
        controller
            .allow_device(DeviceType::Char, major, minor, &READ_WRITE)
            .map_err(io::Error::other)
    })
}

fn attach_program(path: &Path, allowed: &[DeviceRule]) -> io::Result<()> {
    sys::bpf::attach(File::open(path)?.as_fd(), "berth_devices", &bpf_program::allowing(allowed))
}
