//! Keeps one GPU open, reports its XID errors, and samples it on request.

use std::{
    fs::File,
    sync::mpsc::Receiver,
    thread,
    time::{Duration, Instant},
};

use nvml_wrapper::{Device, EventSet, Nvml, bitmasks::event::EventTypes, error::NvmlError};

use super::{
    describe::{describe, find_device},
    library::{gpu_failure, open_only},
    reading::Reader,
};
use crate::{
    gpu::{
        nodes,
        nvml::{
            Failure, Xid,
            protocol::{Opened, Report, Request},
        },
    },
    sys,
};

/// A GPU that takes longer than this to open was asleep. One that is awake takes under a second.
const SLOW_OPEN_THRESHOLD: Duration = Duration::from_secs(6);

pub fn watch(request: &Request, minor: u32, sample_requests: &Receiver<()>) -> Result<(), Failure> {
    let started = Instant::now();
    let nvml = open_only(request, &[minor])?;
    let device = find_device(nvml, minor).map_err(|error| open_failure(request, minor, &error))?;
    let was_slow = started.elapsed() > SLOW_OPEN_THRESHOLD;
    let sleeps = device.is_in_persistent_mode().is_ok_and(|is_on| !is_on || was_slow);
    let (found, instances) = describe(&device).map_err(|error| gpu_failure(0, &error))?;
    nodes::make_capability_nodes(&request.roots, &found);
    let xids = register_for_xids(nvml, minor);
    let mut reader = Reader::new(&request.roots, &found, device, instances);
    let opened = Opened { readings: reader.read(), found: found.clone(), sleeps };
    Report::Opened(Box::new(opened)).print();
    // XIDs are reported only after `Opened`, so that the agent knows the UUID in them.
    if let Some((device, events)) = xids {
        let uuid = found.gpu.uuid.clone();
        thread::spawn(move || report_xids(&device, &events, &uuid));
    }
    for () in sample_requests {
        Report::Sampled(reader.read()).print();
    }
    Ok(())
}

/// NVML silently skips a GPU whose node does not open, so open the node to get the kernel's error.
fn open_failure(request: &Request, minor: u32, error: &NvmlError) -> Failure {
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

/// `None` for a GPU that does not support events. It can still be sampled.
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
                Report::Xid(Xid { gpu, number, gpu_instance }).print();
            }
            Err(NvmlError::Timeout) => {}
            Err(_) => thread::sleep(Duration::from_secs(1)),
        }
    }
}
