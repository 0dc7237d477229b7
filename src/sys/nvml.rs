//! The NVML calls for MIG that nvml-wrapper lacks.

use nvml_wrapper::{
    Device, EventSet, Nvml,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::nvmlEventData_t;

/// Those of a MIG device's GPU instance and of its compute instance.
pub fn instance_ids(device: &Device<'_>) -> Result<(u32, u32), NvmlError> {
    let library = device.nvml().lib();
    let of_gpu = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let of_compute = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let (mut gpu, mut compute) = (0, 0);
    // SAFETY: the handle lives as long as `device`, and each call writes one integer.
    unsafe {
        nvml_try(of_gpu(device.handle(), &mut gpu))?;
        nvml_try(of_compute(device.handle(), &mut compute))?;
    }
    Ok((gpu, compute))
}

/// The number of the next XID, and its GPU instance if it has one.
pub fn wait_for_xid(nvml: &Nvml, events: &EventSet<'_>) -> Result<(u64, Option<u32>), NvmlError> {
    const TIMEOUT_MS: u32 = 60_000;
    let wait = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    // SAFETY: zeros are a valid event, which the call fills in, and the set lives as long as `events`.
    let event = unsafe {
        let mut event: nvmlEventData_t = std::mem::zeroed();
        nvml_try(wait(events.handle(), &mut event, TIMEOUT_MS)).map(|()| event)?
    };
    Ok((event.eventData, Some(event.gpuInstanceId).filter(|&id| id != u32::MAX)))
}
