//! The NVML calls that nvml-wrapper lacks, or makes in a way that does not suit every driver.

use nvml_wrapper::{
    Device, EventSet,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_IN_PROGRESS,
    NVML_GPU_FABRIC_STATE_NOT_STARTED, nvmlEventData_t, nvmlGpuFabricInfo_t,
};

/// Returns the ids of a MIG device's GPU instance and of its compute instance.
pub fn instance_ids(device: &Device<'_>) -> Result<(u32, u32), NvmlError> {
    let library = device.nvml().lib();
    let get_gpu_id = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let get_compute_id = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut gpu = 0;
    let mut compute = 0;
    // SAFETY: the handle is valid as long as `device` is, and each call writes one integer.
    unsafe {
        nvml_try(get_gpu_id(device.handle(), &mut gpu))?;
        nvml_try(get_compute_id(device.handle(), &mut compute))?;
    }
    Ok((gpu, compute))
}

pub struct XidEvent<'a> {
    /// The device that the event names, unless that is the one which was registered.
    pub other_device: Option<Device<'a>>,
    pub number: u64,
    pub gpu_instance: Option<u32>,
}

/// Waits for the next XID event in `events`, for which `own` was registered. Fails with `Timeout`
/// after a minute.
pub fn wait_for_xid<'a>(
    own: &Device<'a>,
    events: &EventSet<'_>,
) -> Result<XidEvent<'a>, NvmlError> {
    let nvml = own.nvml();
    const TIMEOUT_MS: u32 = 60_000;
    let wait = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    // SAFETY: the struct has only integers and a raw pointer, for which all zeros are valid.
    let mut event: nvmlEventData_t = unsafe { std::mem::zeroed() };
    // SAFETY: the set's handle is valid as long as `events` is, and the call writes one event.
    nvml_try(unsafe { wait(events.handle(), &mut event, TIMEOUT_MS) })?;
    // SAFETY: the raw handle is only compared, and never used or kept.
    let is_other = !event.device.is_null() && event.device != unsafe { own.handle() };
    // SAFETY: the handle is not null. It comes from `nvml`, which keeps it valid until it is shut
    // down, and the `Device` borrows `nvml`.
    let other_device = is_other.then(|| unsafe { Device::new(event.device, nvml) });
    let gpu_instance = Some(event.gpuInstanceId).filter(|&id| id != u32::MAX);
    Ok(XidEvent { other_device, number: event.eventData, gpu_instance })
}

pub enum ProcessList {
    Compute,
    Graphics,
}

/// Returns each process's pid, and the bytes of GPU memory that it uses. NVML's entries take 24
/// bytes, or 32 if `has_long_entries`.
pub fn running_processes(
    device: &Device<'_>,
    which: ProcessList,
    has_long_entries: bool,
) -> Result<Vec<(u32, Option<u64>)>, NvmlError> {
    const LONG_ENTRY_WORDS: usize = 4;
    const ENTRY_WORDS: usize = 3;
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
        let entries =
            words.chunks_exact(if has_long_entries { LONG_ENTRY_WORDS } else { ENTRY_WORDS });
        // The pid is the low half of the first word. All ones stands for an unknown size.
        let read = |entry: &[u64]| (entry[0] as u32, Some(entry[1]).filter(|&n| n != u64::MAX));
        return Ok(entries.take(count as usize).map(read).collect());
    }
    Err(NvmlError::InsufficientSize(None))
}

/// Whether the GPU has failed to remap a faulty row of its memory.
pub fn has_remapping_failed(device: &Device<'_>) -> Result<bool, NvmlError> {
    let get = nvml_sym(device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let mut correctable = 0;
    let mut uncorrectable = 0;
    let mut is_pending = 0;
    let mut has_failed = 0;
    // SAFETY: the handle is valid as long as `device` is, and the call writes one integer through
    // each of the four pointers.
    nvml_try(unsafe {
        get(device.handle(), &mut correctable, &mut uncorrectable, &mut is_pending, &mut has_failed)
    })?;
    Ok(has_failed != 0)
}

/// The state of a GPU's registration with the fabric manager.
pub enum FabricState {
    /// The GPU needs no fabric manager, or is too old to report its state.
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
        NVML_GPU_FABRIC_STATE_COMPLETED => match nvml_try(info.status) {
            Ok(()) => FabricState::Registered,
            Err(error) => FabricState::Refused(error),
        },
        _ => FabricState::Unknown,
    }
}
