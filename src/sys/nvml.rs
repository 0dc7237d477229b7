//! The NVML calls that nvml-wrapper lacks, or makes in a way that does not suit every driver.

use nvml_wrapper::{
    Device, EventSet,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_IN_PROGRESS,
    NVML_GPU_FABRIC_STATE_NOT_STARTED, nvmlEventData_t, nvmlGpuFabricInfo_t,
};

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

pub struct XidEvent<'a> {
    /// `None` unless the event names another than the one that was listened to.
    pub other_device: Option<Device<'a>>,
    pub number: u64,
    pub gpu_instance: Option<u32>,
}

pub fn wait_for_xid<'a>(
    own: &Device<'a>,
    events: &EventSet<'_>,
) -> Result<XidEvent<'a>, NvmlError> {
    let nvml = own.nvml();
    const TIMEOUT_MS: u32 = 60_000;
    let wait = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    // SAFETY: zeros are a valid event, which the call fills in, and the set lives as long as `events`.
    let event = unsafe {
        let mut event: nvmlEventData_t = std::mem::zeroed();
        nvml_try(wait(events.handle(), &mut event, TIMEOUT_MS)).map(|()| event)?
    };
    // SAFETY: the handle is only compared.
    let is_other = !event.device.is_null() && event.device != unsafe { own.handle() };
    // SAFETY: NVML has just given this handle, and keeps it valid until it is shut down.
    let other_device = is_other.then(|| unsafe { Device::new(event.device, nvml) });
    let gpu_instance = Some(event.gpuInstanceId).filter(|&id| id != u32::MAX);
    Ok(XidEvent { other_device, number: event.eventData, gpu_instance })
}

pub enum ProcessList {
    Compute,
    Graphics,
}

/// Each pid, with the bytes that it uses. An entry takes 24 bytes, or 32 if `has_long_entries`.
pub fn running_processes(
    device: &Device<'_>,
    which: ProcessList,
    has_long_entries: bool,
) -> Result<Vec<(u32, Option<u64>)>, NvmlError> {
    const LONG_ENTRY_WORDS: usize = 4;
    const SPARE_ENTRIES: u32 = 32;
    /// The list can grow between the call that sizes it and the next.
    const TRIES: usize = 5;
    let library = device.nvml().lib();
    let list = nvml_sym(match which {
        ProcessList::Compute => library.nvmlDeviceGetComputeRunningProcesses_v3.as_ref(),
        ProcessList::Graphics => library.nvmlDeviceGetGraphicsRunningProcesses_v3.as_ref(),
    })?;
    let mut count: u32 = 0;
    for _ in 0..TRIES {
        count = count.saturating_add(SPARE_ENTRIES);
        let mut words = vec![0u64; count as usize * LONG_ENTRY_WORDS];
        // SAFETY: the handle lives as long as `device`, and there is room for `count` entries of
        // either size.
        match nvml_try(unsafe { list(device.handle(), &mut count, words.as_mut_ptr().cast()) }) {
            Err(NvmlError::InsufficientSize(_)) => continue,
            listed => listed?,
        }
        let entries = words.chunks_exact(LONG_ENTRY_WORDS - usize::from(!has_long_entries));
        // The pid is the low half of the first word. All ones stands for an unknown size.
        let read = |entry: &[u64]| (entry[0] as u32, Some(entry[1]).filter(|&n| n != u64::MAX));
        return Ok(entries.take(count as usize).map(read).collect());
    }
    Err(NvmlError::InsufficientSize(None))
}

pub fn has_remapping_failed(device: &Device<'_>) -> Result<bool, NvmlError> {
    let get = nvml_sym(device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let [correctable, uncorrectable, is_pending, has_failed] = &mut [0; 4];
    // SAFETY: the handle lives as long as `device`, and the call writes four integers.
    nvml_try(unsafe { get(device.handle(), correctable, uncorrectable, is_pending, has_failed) })?;
    Ok(*has_failed != 0)
}

/// Of a GPU's registration with the fabric manager.
pub enum FabricState {
    /// It needs none, or is too old to say.
    Unknown,
    Waiting,
    Registered,
    Refused(NvmlError),
}

pub fn fabric_state(device: &Device<'_>) -> FabricState {
    let Ok(get) = &device.nvml().lib().nvmlDeviceGetGpuFabricInfo else {
        return FabricState::Unknown;
    };
    let mut info = nvmlGpuFabricInfo_t { clusterUuid: [0; 16], status: 0, cliqueId: 0, state: 0 };
    // SAFETY: the handle lives as long as `device`, and the call fills in `info`.
    if nvml_try(unsafe { get(device.handle(), &mut info) }).is_err() {
        return FabricState::Unknown;
    }
    match u32::from(info.state) {
        NVML_GPU_FABRIC_STATE_NOT_STARTED | NVML_GPU_FABRIC_STATE_IN_PROGRESS => {
            FabricState::Waiting
        }
        NVML_GPU_FABRIC_STATE_COMPLETED => {
            nvml_try(info.status).map_or_else(FabricState::Refused, |()| FabricState::Registered)
        }
        _ => FabricState::Unknown,
    }
}
