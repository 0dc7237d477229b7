//! Loads NVML, and classifies its errors.

use std::error::Error;

use nvml_wrapper::{Nvml, bitmasks::InitFlags, error::NvmlError};

use super::isolation;
use crate::gpu::nvml::{Failure, protocol::Request};

/// Initializes NVML so that it can open only the GPUs with those minor numbers.
pub fn open_only(request: &Request, minors: &[u32]) -> Result<&'static Nvml, Failure> {
    isolation::deny_other_gpus(&request.roots.dev, minors)
        .map_err(|error| Failure::Driver(format!("cannot keep it from the other GPUs: {error}")))?;
    init(request, InitFlags::empty()).map_err(init_failure)
}

/// The handle is leaked on purpose: `nvmlShutdown` can hang, and exiting frees everything.
pub fn init(request: &Request, flags: InitFlags) -> Result<&'static Nvml, NvmlError> {
    let nvml = Nvml::builder().lib_path(request.library.as_os_str()).flags(flags).init()?;
    Ok(Box::leak(Box::new(nvml)))
}

pub fn init_failure(error: NvmlError) -> Failure {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_) => {
            Failure::Library(error.source().unwrap_or(&error).to_string())
        }
        _ => Failure::Driver(error.to_string()),
    }
}

pub fn gpu_failure(index: u32, error: &NvmlError) -> Failure {
    let is_lost = matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired);
    Failure::Gpu { index, cause: error.to_string(), is_lost }
}

/// Whether the error only means that this GPU or driver lacks the feature.
pub fn is_unsupported(error: &NvmlError) -> bool {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NotSupported};
    matches!(error, NotSupported | FunctionNotFound | FailedToLoadSymbol(_))
}
