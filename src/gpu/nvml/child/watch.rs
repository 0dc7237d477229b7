//! Holds one GPU open, reports its XIDs, and reads it when asked.

use std::{
    fs::File,
    sync::mpsc::Receiver,
    thread,
    time::{Duration, Instant},
};

use nvml_wrapper::{Device, EventSet, Nvml, bitmasks::event::EventTypes, error::NvmlError};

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
    let xids = register_for_xids(nvml, minor);
    let mut reader = Reader::new(&request.roots, &found, device, instances);
    let opened = Opened { readings: reader.read(), found: found.clone(), sleeps };
    say(&Report::Opened(Box::new(opened)));
    // Only now, so that the agent knows the UUID that they name.
    if let Some((device, events)) = xids {
        let uuid = found.gpu.uuid.clone();
        thread::spawn(move || report_xids(&device, &events, &uuid));
    }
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

/// `None` for a card that has no events. It is still surveyed.
fn register_for_xids(
    nvml: &'static Nvml,
    minor: u32,
) -> Option<(Device<'static>, EventSet<'static>)> {
    let device = find_device(nvml, minor).ok()?;
    let events =
        device.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set().ok()?);
    Some((device, events.ok()?))
}

fn report_xids(device: &Device<'_>, events: &EventSet<'_>, own_uuid: &str) {
    loop {
        match sys::wait_for_xid(device, events) {
            Ok(sys::XidEvent { other_device, number, gpu_instance }) => {
                // Our own GPU is not asked for its UUID: it may have just stopped answering.
                let other = other_device.and_then(|other| other.uuid().ok());
                let gpu = other.unwrap_or_else(|| own_uuid.to_owned());
                say(&Report::Xid(Xid { gpu, number, gpu_instance }));
            }
            Err(NvmlError::Timeout) => {}
            Err(_) => thread::sleep(Duration::from_secs(1)),
        }
    }
}
