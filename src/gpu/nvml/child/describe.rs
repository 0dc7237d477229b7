//! Asks NVML which GPUs there are, and how they are connected.

use std::collections::BTreeSet;

use nvml_wrapper::{
    Device, Nvml,
    enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel},
    error::NvmlError,
};

use super::{Failure, Listing};
use crate::{
    gpu::{
        Found, Instance,
        topology::{Link, Topology},
    },
    model::Gpu,
    sys,
};

/// A GPU's handle, and that of each unit with its UUID.
pub(super) struct Handles<'a> {
    pub uuid: String,
    pub index: u32,
    pub device: Device<'a>,
    pub instances: Option<Vec<(String, Device<'a>)>>,
}

pub(super) fn list<'a>(
    nvml: &'a Nvml,
    skipped: &BTreeSet<u32>,
    asking: impl Fn(Option<u32>),
) -> Result<(Listing, Vec<Handles<'a>>), Failure> {
    let count = nvml.device_count().map_err(|error| Failure::Driver(error.to_string()))?;
    let mut listing =
        Listing { driver_version: nvml.sys_driver_version().ok(), ..Listing::default() };
    let mut all: Vec<Handles<'a>> = Vec::new();
    // By index, because a look-up by UUID can fail for another GPU's fault.
    for index in (0..count).filter(|index| !skipped.contains(index)) {
        asking(Some(index));
        match describe(nvml, index) {
            Ok((found, handles)) => {
                all.iter().for_each(|other| connect(&mut listing.topology, other, &handles));
                listing.found.push(found);
                all.push(handles);
            }
            Err(error) => {
                let is_lost = matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired);
                listing.problems.push(Failure::Gpu { index, cause: error.to_string(), is_lost });
            }
        }
    }
    asking(None);
    Ok((listing, all))
}

pub(super) fn describe(nvml: &Nvml, index: u32) -> Result<(Found, Handles<'_>), NvmlError> {
    let device = nvml.device_by_index(index)?;
    let gpu = Gpu {
        uuid: device.uuid()?,
        index,
        minor: device.minor_number()?,
        model: device.name().unwrap_or_else(|_| "unknown".to_owned()),
        memory_mib: total_mib(&device),
        simulated: false,
        mig_profile: None,
    };
    // NVML writes the PCI domain with eight digits, and sysfs with four.
    let bus_id = device.pci_info().ok().map(|pci| {
        let function = pci.bus_id.rsplit('.').next().unwrap_or("0");
        format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device)
    });
    let is_divided = match device.mig_mode() {
        Err(
            NvmlError::NotSupported
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound,
        ) => false,
        mode => mode?.current == 1,
    };
    let both = is_divided.then(|| instances(&device, &gpu)).transpose()?;
    let (instances, handles) = both.map(|both| both.into_iter().unzip()).unzip();
    let handles = Handles { uuid: gpu.uuid.clone(), index, device, instances: handles };
    Ok((Found { gpu, bus_id, instances }, handles))
}

fn total_mib(device: &Device<'_>) -> Option<u64> {
    device.memory_info().ok().map(|memory| memory.total >> 20)
}

type InstanceWithHandle<'a> = (Instance, (String, Device<'a>));

fn instances<'a>(
    parent: &Device<'a>,
    whole: &Gpu,
) -> Result<Vec<InstanceWithHandle<'a>>, NvmlError> {
    let mut instances = Vec::new();
    for place in 0..parent.mig_device_count()? {
        let device = match parent.mig_device_by_index(place) {
            Err(NvmlError::NotFound) => continue,
            device => device?,
        };
        let ((gpu_instance, compute_instance), uuid) =
            (sys::instance_ids(&device)?, device.uuid()?);
        // The name ends with the profile, as in "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
        let mig_profile = device.name()?.rsplit(' ').next().map(str::to_owned);
        let gpu = Gpu {
            uuid: uuid.clone(),
            memory_mib: total_mib(&device),
            mig_profile,
            ..whole.clone()
        };
        instances.push((Instance { gpu, gpu_instance, compute_instance }, (uuid, device)));
    }
    Ok(instances)
}

fn connect(topology: &mut Topology, a: &Handles<'_>, b: &Handles<'_>) {
    let over_nvlink = a.device.p2p_status(&b.device, P2pCapabilitiesIndex::NvLink);
    let ancestor = || a.device.topology_common_ancestor(a.device.nvml().device_by_index(b.index)?);
    let link = match over_nvlink {
        Ok(P2pStatus::Ok) => Link::NvLink,
        _ => match ancestor() {
            Ok(TopologyLevel::Internal | TopologyLevel::Single) => Link::OneSwitch,
            Ok(TopologyLevel::Multiple) => Link::Switches,
            Ok(TopologyLevel::HostBridge) => Link::HostBridge,
            Ok(TopologyLevel::Node) => Link::NumaNode,
            _ => return,
        },
    };
    topology.connect(a.index, b.index, link);
}
