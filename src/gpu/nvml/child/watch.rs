//! Holds one GPU open, reports its XIDs, and reads it when asked.

use std::{
    fs::File,
    sync::mpsc::Receiver,
    thread,
    time::{Duration, Instant},
};

use nvml_wrapper::{Nvml, bitmasks::event::EventTypes, error::NvmlError};

use super::{
    describe::{describe, find_device},
    gpu_failure, open_only,
    reading::Reader,
    say,
};
use crate::{
    gpu::{
        nodes,
        nvml::{
            Failure, Xid,
            process::{Opened, Report, Request},
        },
    },
    sys,
};

/// A GPU that is awake opens in well under a second.
const SLOW_OPEN: Duration = Duration::from_secs(6);

pub fn watch(request: &Request, minor: u32, surveys: &Receiver<()>) -> Result<(), Failure> {
    let began = Instant::now();
    let nvml = open_only(request, &[minor])?;
    let device = find_device(nvml, minor).map_err(|error| explain(request, minor, &error))?;
    let was_slow = began.elapsed() > SLOW_OPEN;
    let sleeps = device.is_in_persistent_mode().is_ok_and(|is_on| !is_on || was_slow);
    let (found, instances) = describe(&device).map_err(|error| gpu_failure(0, &error))?;
    nodes::make_capability_nodes(&request.roots, &found);
    listen_for_xids(nvml, minor, found.gpu.uuid.clone());
    let mut reader = Reader::new(&request.roots, &found, device, instances);
    let opened = Opened { readings: reader.read(), found: found.clone(), sleeps };
    say(&Report::Opened(Box::new(opened)));
    for () in surveys {
        say(&Report::Surveyed(reader.read()));
    }
    Ok(())
}

/// NVML passes over a GPU whose node does not open, and only the kernel's error says why.
fn explain(request: &Request, minor: u32, error: &NvmlError) -> Failure {
    if !matches!(error, NvmlError::NotFound) {
        return gpu_failure(0, error);
    }
    let node = request.roots.dev.join(format!("nvidia{minor}"));
    let cause = match File::options().read(true).write(true).open(&node) {
        Ok(_) => "NVML does not list it".to_owned(),
        Err(error) => format!("cannot open {}: {error}", node.display()),
    };
    Failure::Gpu { index: 0, cause, is_lost: false }
}

/// A card that has no events is still surveyed.
fn listen_for_xids(nvml: &'static Nvml, minor: u32, own_uuid: String) {
    let register = || {
        let set = nvml.create_event_set().ok()?;
        find_device(nvml, minor).ok()?.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok()
    };
    let Some(events) = register() else { return };
    thread::spawn(move || {
        loop {
            match sys::wait_for_xid(nvml, &events) {
                Ok(sys::XidEvent { device, number, gpu_instance }) => {
                    // A GPU that has fallen off the bus may no longer tell its UUID.
                    let named = device.and_then(|device| device.uuid().ok());
                    let gpu = named.unwrap_or_else(|| own_uuid.clone());
                    say(&Report::Xid(Xid { gpu, number, gpu_instance }));
                }
                Err(NvmlError::Timeout) => {}
                Err(_) => thread::sleep(Duration::from_secs(1)),
            }
        }
    });
}
