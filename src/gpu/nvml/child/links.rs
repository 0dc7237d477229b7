//! Asks NVML how GPUs are connected.

use nvml_wrapper::{
    Device, Nvml,
    enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel},
};

use super::describe::find_device;
use crate::gpu::{nvml::protocol::Links, topology::Link};

pub fn among(nvml: &Nvml, minors: &[u32]) -> Links {
    let device = |minor: u32| find_device(nvml, minor).ok();
    let mut links = Links::new();
    for (position, &a) in minors.iter().enumerate() {
        for &b in &minors[..position] {
            if let Some(link) = device(a).zip(device(b)).and_then(|(a, b)| link(&a, b)) {
                links.push((a, b, link));
            }
        }
    }
    links
}

fn link(a: &Device<'_>, b: Device<'_>) -> Option<Link> {
    if matches!(a.p2p_status(&b, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok)) {
        return Some(Link::NvLink);
    }
    match a.topology_common_ancestor(b).ok()? {
        TopologyLevel::Internal | TopologyLevel::Single => Some(Link::OneSwitch),
        TopologyLevel::Multiple => Some(Link::Switches),
        TopologyLevel::HostBridge => Some(Link::HostBridge),
        TopologyLevel::Node => Some(Link::NumaNode),
        TopologyLevel::System => None,
    }
}
