//! Asks NVML how one GPU is doing.

use nvml_wrapper::{
    Device,
    enums::device::{SampleValue, UsedGpuMemory},
    error::NvmlError,
    structs::device::FieldId,
};

use super::{Reading, Readings, Trouble, listing::Handles};

/// NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: the driver's own verdict, on newer drivers.
const RECOVERY_ACTION: FieldId = FieldId(230);
/// The list can grow between the call that sizes it and the one that fetches it.
const LIST_TRIES: usize = 5;

impl Handles<'_> {
    pub fn units(&self) -> Vec<(&String, &Device<'_>)> {
        match &self.instances {
            Some(instances) => instances.iter().map(|(uuid, device)| (uuid, device)).collect(),
            None => vec![(&self.uuid, &self.device)],
        }
    }

    pub fn read(&self) -> Readings {
        let verdict = verdict(&self.device);
        let read = |(uuid, device): (&String, &Device<'_>)| {
            let reading = read(device);
            (uuid.clone(), Reading { trouble: verdict.clone().or(reading.trouble), ..reading })
        };
        self.units().into_iter().map(read).collect()
    }
}

fn verdict(device: &Device<'_>) -> Option<Trouble> {
    let action = match device.field_values_for(&[RECOVERY_ACTION]).ok()?.pop()?.ok()?.value.ok()? {
        SampleValue::U32(action) => action.into(),
        SampleValue::U64(action) => action,
        _ => return None,
    };
    // 3 and 4 ask for a drain, which does not end what runs. Until then the GPU is only withheld.
    match action {
        1 => Some(Trouble::Fault("the driver says that it needs a reset".into())),
        2 => Some(Trouble::Fault("the driver says that the host needs a reboot".into())),
        3 | 4 => Some(Trouble::Unreadable("the driver asks for it to be drained".into())),
        _ => None,
    }
}

fn read(device: &Device<'_>) -> Reading {
    use NvmlError::*;
    let mut tries = (0..LIST_TRIES).map(|_| device.running_compute_processes());
    let listed = tries.find(|listed| !matches!(listed, Err(InsufficientSize(_))));
    let listed = listed.unwrap_or(Err(InsufficientSize(None)));
    let (rates, memory) = (device.utilization_rates(), device.memory_info());
    let errors = [listed.as_ref().err(), rates.as_ref().err(), memory.as_ref().err()];
    let grave = errors.into_iter().flatten().find_map(|error| match error {
        GpuLost | ResetRequired => Some(Trouble::Fault(error.to_string())),
        Uninitialized | DriverNotLoaded | LibRmVersionMismatch => {
            Some(Trouble::Driver(error.to_string()))
        }
        _ => None,
    });
    let unlisted = listed
        .as_ref()
        .err()
        .filter(|e| !matches!(e, NotSupported | FunctionNotFound | FailedToLoadSymbol(_)));
    let trouble = grave
        .or(unlisted.map(|e| Trouble::Unreadable(format!("its processes cannot be listed: {e}"))));
    let processes =
        listed.unwrap_or_default().into_iter().map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes >> 20)),
            UsedGpuMemory::Unavailable => (process.pid, None),
        });
    Reading {
        utilization: rates.ok().map(|rates| rates.gpu.min(100)),
        memory_used_mib: memory.ok().map(|memory| memory.used >> 20),
        processes: processes.collect(),
        trouble,
    }
}
