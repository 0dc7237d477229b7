//! Asks NVML what one GPU is, and which MIG instances it has.

use nvml_wrapper::{Device, Nvml, error::NvmlError};

use super::library::is_unsupported;
use crate::{
    gpu::{DetectedGpu, Instance},
    model::Gpu,
    sys,
};

/// Finds the GPU with that minor number. It tries each index, because a look-up by UUID can fail
/// when another GPU is faulty.
pub fn find_device(nvml: &Nvml, minor: u32) -> Result<Device<'_>, NvmlError> {
    let mut last_error = NvmlError::NotFound;
    for index in 0..nvml.device_count()? {
        let device = nvml.device_by_index(index);
        match device.and_then(|device| Ok((device.minor_number()?, device))) {
            Ok((found_minor, device)) if found_minor == minor => return Ok(device),
            Ok(_) | Err(NvmlError::NoPermission) => {}
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

/// Also returns the handle of each MIG instance, in the order of `DetectedGpu::instances`. The
/// GPU's index is left 0, for the supervisor to set.
pub fn describe<'a>(device: &Device<'a>) -> Result<(DetectedGpu, Vec<Device<'a>>), NvmlError> {
    let gpu = Gpu {
        uuid: device.uuid()?,
        index: 0,
        minor: device.minor_number()?,
        model: device.name().unwrap_or_else(|_| "unknown".to_owned()),
        memory_mib: total_mib(device),
        simulated: false,
        mig_profile: None,
    };
    let handles = instance_handles(device)?;
    let mut instances = None;
    if let Some(handles) = &handles {
        let described = handles.iter().map(|handle| describe_instance(handle, &gpu));
        instances = Some(described.collect::<Result<_, _>>()?);
    }
    Ok((DetectedGpu { gpu, bus_id: bus_id(device), instances }, handles.unwrap_or_default()))
}

/// `None` unless the GPU is in MIG mode.
pub fn instance_handles<'a>(device: &Device<'a>) -> Result<Option<Vec<Device<'a>>>, NvmlError> {
    let is_mig_on = match device.mig_mode() {
        Err(error) if is_unsupported(&error) => false,
        mode => mode?.current == 1,
    };
    if !is_mig_on {
        return Ok(None);
    }
    let mut handles = Vec::new();
    for index in 0..device.mig_device_count()? {
        match device.mig_device_by_index(index) {
            // The count is a maximum, and not every index is in use.
            Err(NvmlError::NotFound) => {}
            handle => handles.push(handle?),
        }
    }
    Ok(Some(handles))
}

/// The PCI address as sysfs writes it, with four digits for the domain where NVML has eight.
pub fn bus_id(device: &Device<'_>) -> Option<String> {
    let pci = device.pci_info().ok()?;
    let function = pci.bus_id.rsplit('.').next().unwrap_or("0");
    Some(format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device))
}

fn total_mib(device: &Device<'_>) -> Option<u64> {
    device.memory_info().ok().map(|memory| memory.total >> 20)
}

fn describe_instance(device: &Device<'_>, whole: &Gpu) -> Result<Instance, NvmlError> {
    let (gpu_instance, compute_instance) = sys::instance_ids(device)?;
    // The name ends with the profile, as in "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
    let mig_profile = device.name()?.rsplit(' ').next().map(str::to_owned);
    let gpu =
        Gpu { uuid: device.uuid()?, memory_mib: total_mib(device), mig_profile, ..whole.clone() };
    Ok(Instance { gpu, gpu_instance, compute_instance })
}
