//! Lists the GPUs from the kernel driver's procfs.
//!
//! NVML omits a GPU that fails to open, which shifts the indexes of those after it. The procfs list
//! keeps such a GPU in its place, and reading it opens no GPU.

use std::io;

use rustix::{fs::Access, io::Errno};

use super::{Roots, detected::GpuIdentity, nodes, procfs::field};
use crate::os::if_present;

/// Returns the GPUs in PCI order, and creates any missing device node. An item is `None` if that
/// GPU's entry cannot be read. The whole list is `None` if the driver has no procfs.
pub fn from_procfs(roots: &Roots) -> io::Result<Option<Vec<Option<GpuIdentity>>>> {
    let dir = roots.driver.join("proc/driver/nvidia/gpus");
    let Some(entries) = if_present(fs_err::read_dir(&dir))? else { return Ok(None) };
    let mut bus_ids = Vec::new();
    for entry in entries {
        bus_ids.push(entry?.file_name().to_string_lossy().into_owned());
    }
    // Sort by length first, since a PCI domain may have more than four digits.
    bus_ids.sort_by_key(|bus_id| (bus_id.len(), bus_id.clone()));
    let mut identities = Vec::new();
    for bus_id in bus_ids {
        let information = std::fs::read_to_string(dir.join(&bus_id).join("information"));
        let information = information.unwrap_or_default();
        if field(&information, "GPU Excluded") == Some("Yes") {
            continue;
        }
        let identity = parse(identities.len() as u32, bus_id, &information);
        if let Some(identity) = &identity {
            nodes::make_gpu_node(roots, identity.minor);
        }
        if identity.as_ref().is_none_or(|identity| is_accessible(roots, identity.minor)) {
            identities.push(identity);
        }
    }
    Ok(Some(identities))
}

/// Inside a container, procfs also lists GPUs that the container has no node for or may not open.
fn is_accessible(roots: &Roots, minor: u32) -> bool {
    let node = roots.dev.join(format!("nvidia{minor}"));
    let access = rustix::fs::access(node, Access::READ_OK | Access::WRITE_OK);
    !matches!(access, Err(Errno::PERM | Errno::NOENT))
}

fn parse(index: u32, bus_id: String, information: &str) -> Option<GpuIdentity> {
    let field = |name: &str| field(information, name);
    Some(GpuIdentity {
        index,
        minor: field("Device Minor")?.parse().ok()?,
        bus_id: Some(bus_id),
        uuid: field("GPU UUID").filter(|uuid| !uuid.contains('?')).map(str::to_owned),
        model: field("Model").map(str::to_owned),
    })
}
