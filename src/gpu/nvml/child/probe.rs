//! Tests that a new process can use the driver, and lists the GPUs.

use std::{sync::mpsc, thread, time::Instant};

use nvml_wrapper::{Nvml, bitmasks::InitFlags, error::NvmlError};

use super::{
    describe,
    library::{gpu_failure, init, init_failure},
};
use crate::gpu::{
    detected::GpuIdentity,
    enumeration, nodes,
    nvml::{
        Failure,
        failure::HANG_MESSAGE,
        library_dir::LibraryDir,
        protocol::{Probe, Request},
    },
};

pub fn probe(request: &Request, may_open_gpus: bool) -> Result<Probe, Failure> {
    // Initializing checks the library's version against the kernel module's, and loads the module
    // if necessary. These flags keep it from opening any GPU.
    let nvml = match init(request, InitFlags::NO_GPUS | InitFlags::NO_ATTACH) {
        Err(NvmlError::FailedToLoadSymbol(_)) => init(request, InitFlags::empty()),
        other => other,
    };
    let driver_version = nvml.map_err(init_failure)?.sys_driver_version().ok();
    let library_dir = LibraryDir::of_loaded();
    let mut probe =
        Probe { library_dir, driver_version, identities: None, unidentified: Vec::new() };
    match enumeration::from_procfs(&request.roots)
        .map_err(|error| Failure::Driver(error.to_string()))?
    {
        Some(identities) => {
            for (index, _) in (0..).zip(&identities).filter(|(_, identity)| identity.is_none()) {
                let cause = "the driver gives no information about it".to_owned();
                probe.unidentified.push(Failure::Gpu { index, cause, is_lost: false });
            }
            probe.identities = Some(identities.into_iter().flatten().collect());
        }
        None if may_open_gpus => list_through_nvml(request, &mut probe)?,
        None => {}
    }
    if probe.identities.as_ref().is_none_or(|identities| !identities.is_empty()) {
        nodes::make_uvm_nodes(&request.roots);
    }
    Ok(probe)
}

/// The fallback for a driver without procfs. Each GPU is asked on its own thread, so one that hangs
/// does not hide the others.
fn list_through_nvml(request: &Request, probe: &mut Probe) -> Result<(), Failure> {
    let nvml = init(request, InitFlags::empty()).map_err(init_failure)?;
    let count = nvml.device_count().map_err(init_failure)?;
    let ask = |index: u32| {
        let (sender, answer) = mpsc::channel();
        thread::spawn(move || sender.send(identify(nvml, index)).ok());
        answer
    };
    let answers: Vec<_> = (0..count).map(ask).collect();
    let deadline = Instant::now() + request.identify_timeout;
    let identities = probe.identities.insert(Vec::new());
    for (index, answer) in (0..).zip(answers) {
        match answer.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Ok(identity)) => identities.push(identity),
            Ok(Err(error)) => probe.unidentified.push(gpu_failure(index, &error)),
            Err(_) => {
                probe.unidentified.push(Failure::Gpu {
                    index,
                    cause: HANG_MESSAGE.into(),
                    is_lost: false,
                });
            }
        }
    }
    Ok(())
}

fn identify(nvml: &Nvml, index: u32) -> Result<GpuIdentity, NvmlError> {
    let device = nvml.device_by_index(index)?;
    Ok(GpuIdentity {
        index,
        minor: device.minor_number()?,
        bus_id: describe::bus_id(&device),
        uuid: Some(device.uuid()?),
        model: device.name().ok(),
    })
}
