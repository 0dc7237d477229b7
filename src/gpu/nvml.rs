//! Asks NVML for the GPUs, in a child process.
//!
//! A call into a sick driver can hang, and only a process can be killed. An open handle would also
//! block a GPU reset or a driver upgrade, so the agent itself never holds one.

use std::{
    error::Error,
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use nvml_wrapper::{Nvml, error::NvmlError};
use serde::{Deserialize, Serialize};

use crate::model::Gpu;

/// Without persistence mode, the driver takes seconds for each GPU that it wakes.
const PATIENCE: Duration = Duration::from_secs(120);
const DEFAULT_LIBRARY: &str = "libnvidia-ml.so.1";

#[derive(Debug, Serialize, Deserialize)]
pub struct Found {
    pub gpu: Gpu,
    pub bus_id: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub found: Vec<Found>,
    /// One for each GPU that was left out.
    pub problems: Vec<Failure>,
    pub driver_version: Option<String>,
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Failure {
    #[error(
        "cannot load NVML: {0}\n  help: install the NVIDIA driver, or give --nvml-lib the path \
         of its {DEFAULT_LIBRARY}"
    )]
    Library(String),
    #[error(
        "NVML does not work: {0}\n  help: see what `nvidia-smi` says; after a driver upgrade, reboot"
    )]
    Driver(String),
    #[error(
        "leaving out GPU {index}: {cause}\n  help: look for Xid in `dmesg`; a reset or a reboot may bring it back"
    )]
    Gpu { index: u32, cause: String },
}

impl Failure {
    pub fn is_absent_driver(&self) -> bool {
        matches!(self, Self::Library(_))
    }
}

pub fn list_in_child(library: Option<&Path>) -> Result<Listing, Failure> {
    run_child(library).unwrap_or_else(|error| Err(Failure::Driver(error.to_string())))
}

fn run_child(library: Option<&Path>) -> io::Result<Result<Listing, Failure>> {
    let (answer, to_parent) = io::pipe()?;
    let mut child = Command::new("/proc/self/exe")
        .arg0("berth")
        .args(["nvml", "--"])
        .arg(library.unwrap_or(Path::new(DEFAULT_LIBRARY)))
        .stdin(Stdio::null())
        .stdout(to_parent)
        .spawn()?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(io::read_to_string(answer)));
    let Ok(answer) = receiver.recv_timeout(PATIENCE) else {
        child.kill()?;
        return Err(io::Error::other(format!("no answer in {} s", PATIENCE.as_secs())));
    };
    match child.wait()? {
        status if status.success() => Ok(serde_json::from_str(&answer?)?),
        status => Err(io::Error::other(format!("the process that asked it ended with {status}"))),
    }
}

/// The child's side of [`list_in_child`].
pub fn answer(library: &Path) -> io::Result<()> {
    Ok(serde_json::to_writer(io::stdout().lock(), &list(library))?)
}

fn list(library: &Path) -> Result<Listing, Failure> {
    let nvml =
        Nvml::builder().lib_path(library.as_os_str()).init().map_err(|error| match error {
            NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_) => {
                Failure::Library(error.source().unwrap_or(&error).to_string())
            }
            _ => Failure::Driver(error.to_string()),
        })?;
    let count = nvml.device_count().map_err(|error| Failure::Driver(error.to_string()))?;
    let mut listing =
        Listing { driver_version: nvml.sys_driver_version().ok(), ..Listing::default() };
    // By index, because a look-up by UUID can fail for another GPU's fault.
    for index in 0..count {
        match describe(&nvml, index) {
            Ok(found) => listing.found.push(found),
            Err(error) => listing.problems.push(Failure::Gpu { index, cause: error.to_string() }),
        }
    }
    Ok(listing)
}

fn describe(nvml: &Nvml, index: u32) -> Result<Found, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let gpu = Gpu {
        uuid: device.uuid()?,
        index,
        minor: device.minor_number()?,
        model: device.name().unwrap_or_else(|_| "unknown".to_owned()),
        memory_mib: device.memory_info().ok().map(|memory| memory.total >> 20),
        simulated: false,
    };
    // NVML writes the PCI domain with eight digits, and sysfs with four.
    let bus_id = device.pci_info().ok().map(|pci| {
        let function = pci.bus_id.rsplit('.').next().unwrap_or("0");
        format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device)
    });
    Ok(Found { gpu, bus_id })
}
