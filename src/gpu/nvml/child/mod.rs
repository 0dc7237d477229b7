//! The child process, which alone loads NVML.

mod describe;
mod isolation;
mod links;
mod probe;
mod reading;
mod watch;

use std::{
    error::Error,
    io::{self, Write},
    sync::mpsc::{self, Receiver},
    thread,
};

use nvml_wrapper::{Nvml, bitmasks::InitFlags, error::NvmlError};

use super::{
    Failure,
    process::{Job, Report, Request},
};

/// Ends when its input does, whatever its other threads are stuck in.
pub fn serve(request: &str) -> io::Result<()> {
    let request: Request = serde_json::from_str(request)?;
    let (ask, surveys) = mpsc::channel();
    thread::spawn(move || {
        if let Err(failure) = work(&request, &surveys) {
            say(&Report::Failed(failure));
        }
    });
    for line in io::stdin().lines() {
        line?;
        ask.send(()).ok();
    }
    Ok(())
}

fn work(request: &Request, surveys: &Receiver<()>) -> Result<(), Failure> {
    match &request.job {
        Job::Probe { may_open_gpus } => {
            say(&Report::Probed(probe::probe(request, *may_open_gpus)?))
        }
        Job::Watch { minor } => watch::watch(request, *minor, surveys)?,
        Job::Links { minors } => {
            say(&Report::Links(links::among(open_only(request, minors)?, minors)))
        }
    }
    Ok(())
}

/// If the agent has gone, our input ends too.
fn say(report: &Report) {
    if let Ok(line) = serde_json::to_string(report) {
        writeln!(io::stdout(), "{line}").ok();
    }
}

fn open_only(request: &Request, minors: &[u32]) -> Result<&'static Nvml, Failure> {
    isolation::deny_other_gpus(&request.roots.dev, minors)
        .map_err(|error| Failure::Driver(format!("cannot keep it from the other GPUs: {error}")))?;
    init(request, InitFlags::empty()).map_err(init_failure)
}

/// It is never shut down, since that could hang too. The process ends instead.
fn init(request: &Request, flags: InitFlags) -> Result<&'static Nvml, NvmlError> {
    let nvml = Nvml::builder().lib_path(request.library.as_os_str()).flags(flags).init()?;
    Ok(Box::leak(Box::new(nvml)))
}

fn init_failure(error: NvmlError) -> Failure {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_) => {
            Failure::Library(error.source().unwrap_or(&error).to_string())
        }
        _ => Failure::Driver(error.to_string()),
    }
}

fn gpu_failure(index: u32, error: &NvmlError) -> Failure {
    let is_lost = matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired);
    Failure::Gpu { index, cause: error.to_string(), is_lost }
}

/// The card or the driver has no such feature.
fn is_unsupported(error: &NvmlError) -> bool {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NotSupported};
    matches!(error, NotSupported | FunctionNotFound | FailedToLoadSymbol(_))
}
