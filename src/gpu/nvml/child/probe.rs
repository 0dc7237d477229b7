//! Tries the driver, and finds which GPUs there are.

use std::{sync::mpsc, thread, time::Instant};

use nvml_wrapper::{Nvml, bitmasks::InitFlags, error::NvmlError};

use super::{describe, gpu_failure, init, init_failure};
use crate::gpu::{
    cards::{self, Card},
    nodes,
    nvml::{
        Failure,
        library_folder::LibraryFolder,
        process::{Probe, Request},
        slot::HANGS,
    },
};

pub fn probe(request: &Request, may_open_gpus: bool) -> Result<Probe, Failure> {
    // This compares the library with the kernel module, and loads the module if it must.
    let nvml = match init(request, InitFlags::NO_GPUS | InitFlags::NO_ATTACH) {
        Err(NvmlError::FailedToLoadSymbol(_)) => init(request, InitFlags::empty()),
        other => other,
    };
    let driver_version = nvml.map_err(init_failure)?.sys_driver_version().ok();
    let library_folder = LibraryFolder::of_loaded();
    let mut probe = Probe { library_folder, driver_version, cards: None, unidentified: Vec::new() };
    match cards::from_procfs(&request.roots).map_err(|error| Failure::Driver(error.to_string()))? {
        Some(cards) => {
            for (index, _) in (0..).zip(&cards).filter(|(_, card)| card.is_none()) {
                let cause = "the driver gives no information about it".to_owned();
                probe.unidentified.push(Failure::Gpu { index, cause, is_lost: false });
            }
            probe.cards = Some(cards.into_iter().flatten().collect());
        }
        None if may_open_gpus => ask_nvml(request, &mut probe)?,
        None => {}
    }
    if probe.cards.as_ref().is_none_or(|cards| !cards.is_empty()) {
        nodes::make_uvm_nodes(&request.roots);
    }
    Ok(probe)
}

/// Each GPU has a thread, so that one that hangs hides no other.
fn ask_nvml(request: &Request, probe: &mut Probe) -> Result<(), Failure> {
    let nvml = init(request, InitFlags::empty()).map_err(init_failure)?;
    let count = nvml.device_count().map_err(init_failure)?;
    let ask = |index: u32| {
        let (sender, answer) = mpsc::channel();
        thread::spawn(move || sender.send(identify(nvml, index)).ok());
        answer
    };
    let answers: Vec<_> = (0..count).map(ask).collect();
    let deadline = Instant::now() + request.patience;
    let cards = probe.cards.insert(Vec::new());
    for (index, answer) in (0..).zip(answers) {
        match answer.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Ok(card)) => cards.push(card),
            Ok(Err(error)) => probe.unidentified.push(gpu_failure(index, &error)),
            Err(_) => {
                probe.unidentified.push(Failure::Gpu {
                    index,
                    cause: HANGS.into(),
                    is_lost: false,
                });
            }
        }
    }
    Ok(())
}

fn identify(nvml: &Nvml, index: u32) -> Result<Card, NvmlError> {
    let device = nvml.device_by_index(index)?;
    Ok(Card {
        index,
        minor: device.minor_number()?,
        bus_id: describe::bus_id(&device),
        uuid: Some(device.uuid()?),
        model: device.name().ok(),
    })
}
