//! The hidden `berth nvml` subcommand: a child of the agent, and the only process that loads NVML.

mod describe;
mod isolation;
mod library;
mod links;
mod probe;
mod reading;
mod watch;

use std::{
    io,
    sync::mpsc::{self, Receiver},
    thread,
};

use super::{
    Failure,
    protocol::{Mode, Report, Request},
};

/// Does the `request` on another thread, and passes each line of standard input to it as a request
/// for a sample. Returns when that input closes, even if the thread is stuck in the driver.
pub fn serve(request: &str) -> io::Result<()> {
    let request: Request = serde_json::from_str(request)?;
    let (request_sample, sample_requests) = mpsc::channel();
    thread::spawn(move || {
        if let Err(failure) = handle_request(&request, &sample_requests) {
            Report::Failed(failure).print();
        }
    });
    for line in io::stdin().lines() {
        line?;
        request_sample.send(()).ok();
    }
    Ok(())
}

fn handle_request(request: &Request, sample_requests: &Receiver<()>) -> Result<(), Failure> {
    match &request.mode {
        Mode::Probe { may_open_gpus } => {
            Report::Probed(probe::probe(request, *may_open_gpus)?).print()
        }
        Mode::Watch { minor } => watch::watch(request, *minor, sample_requests)?,
        Mode::Links { minors } => {
            let nvml = library::open_only(request, minors)?;
            Report::Links(links::among(nvml, minors)).print();
        }
    }
    Ok(())
}
