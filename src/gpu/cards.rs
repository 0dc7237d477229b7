//! The GPUs that the kernel driver lists in its procfs.
//!
//! NVML leaves out a GPU that does not open, and moves the later indexes down. This list has it in
//! its place, and reading the list opens no GPU.

use std::{io, path::Path};

use rustix::{fs::Access, io::Errno};
use serde::{Deserialize, Serialize};

use super::{DetectedGpu, Roots, nodes};
use crate::{model::Gpu, os::if_present};

/// What is known of a GPU before it is opened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// What NVML's would be if every GPU worked.
    pub index: u32,
    pub minor: u32,
    pub bus_id: Option<String>,
    /// The driver learns it when the GPU is first opened.
    pub uuid: Option<String>,
    pub model: Option<String>,
}

impl Card {
    /// Stands for a GPU that has not been opened.
    pub fn found(&self) -> DetectedGpu {
        let place = self.bus_id.as_deref().unwrap_or_default();
        let gpu = Gpu {
            uuid: self.uuid.clone().unwrap_or_else(|| format!("GPU-unknown-{place}")),
            index: self.index,
            minor: self.minor,
            model: self.model.clone().unwrap_or_else(|| "unknown".to_owned()),
            memory_mib: None,
            simulated: false,
            mig_profile: None,
        };
        DetectedGpu { gpu, bus_id: self.bus_id.clone(), instances: None }
    }
}

/// In PCI order, and with any missing node made. `None` stands for a GPU whose entry cannot be read,
/// and as the whole result for a procfs that is not there.
pub fn from_procfs(roots: &Roots) -> io::Result<Option<Vec<Option<Card>>>> {
    let folder = roots.driver.join("proc/driver/nvidia/gpus");
    let Some(entries) = if_present(fs_err::read_dir(&folder))? else { return Ok(None) };
    let name =
        |entry: io::Result<fs_err::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let mut bus_ids: Vec<String> = entries.map(name).collect::<io::Result<_>>()?;
    // A domain may have more than four digits.
    bus_ids.sort_by_key(|bus_id| (bus_id.len(), bus_id.clone()));
    let mut cards = Vec::new();
    for bus_id in bus_ids {
        let information = std::fs::read_to_string(folder.join(&bus_id).join("information"));
        let information = information.unwrap_or_default();
        if field(&information, "GPU Excluded") == Some("Yes") {
            continue;
        }
        let card = parse(cards.len() as u32, bus_id, &information);
        if let Some(card) = &card {
            nodes::make_gpu_node(roots, card.minor);
        }
        if card.as_ref().is_none_or(|card| is_ours(roots, card.minor)) {
            cards.push(card);
        }
    }
    Ok(Some(cards))
}

/// In a container, the list may have GPUs that the container has no node for, or is denied.
fn is_ours(roots: &Roots, minor: u32) -> bool {
    let node = roots.dev.join(format!("nvidia{minor}"));
    let access = rustix::fs::access(node, Access::READ_OK | Access::WRITE_OK);
    !matches!(access, Err(Errno::PERM | Errno::NOENT))
}

fn parse(index: u32, bus_id: String, information: &str) -> Option<Card> {
    let field = |name: &str| field(information, name);
    Some(Card {
        index,
        minor: field("Device Minor")?.parse().ok()?,
        bus_id: Some(bus_id),
        uuid: field("GPU UUID").filter(|uuid| !uuid.contains('?')).map(str::to_owned),
        model: field("Model").map(str::to_owned),
    })
}

/// The value in a line `NAME: VALUE`, which is the form of the driver's files in procfs.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// One of the kernel module's parameters.
pub fn parameter(driver_root: &Path, name: &str) -> Option<u32> {
    let text = std::fs::read_to_string(driver_root.join("proc/driver/nvidia/params")).ok()?;
    field(&text, name)?.parse().ok()
}
