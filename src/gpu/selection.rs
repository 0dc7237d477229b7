//! Which of the host's GPUs an agent manages, by `--gpu-devices` and `--resources gpus:N`.

use std::str::FromStr;

use super::{DetectedGpu, detected::GpuIdentity};
use crate::model::printable;

/// NVML indexes or UUIDs.
#[derive(Clone, Debug)]
pub struct GpuList(Vec<String>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectionError {
    #[error("`{}` is neither an index such as 0 nor a UUID such as GPU-8f6d...", printable(.0))]
    Malformed(String),
    #[error(
        "--gpu-devices names {}, and this host has no such GPU among its {found}\n  \
         help: `nvidia-smi -L` lists them",
        printable(wanted)
    )]
    Unknown { wanted: String, found: usize },
    #[error("--gpu-devices names GPU {0} twice")]
    Twice(u32),
    #[error(
        "--resources says gpus:{count}, but --gpu-devices names {listed}\n  \
         help: leave `gpus` out of --resources"
    )]
    Mismatch { count: usize, listed: usize },
    #[error("--resources says gpus:{count}, but this host has {found}")]
    TooMany { count: usize, found: usize },
}

impl FromStr for GpuList {
    type Err = SelectionError;

    fn from_str(text: &str) -> Result<Self, SelectionError> {
        let check = |name: &str| {
            let is_uuid = name.to_ascii_uppercase().starts_with("GPU-");
            if is_uuid || name.parse::<u32>().is_ok() {
                Ok(name.to_owned())
            } else {
                Err(SelectionError::Malformed(name.to_owned()))
            }
        };
        text.split(',').map(str::trim).map(check).collect::<Result<_, _>>().map(Self)
    }
}

/// Whether [`select`] might pick this GPU, whose UUID may not be known yet. No other is opened.
pub(super) fn may_include(
    identity: &GpuIdentity,
    list: Option<&GpuList>,
    count: Option<usize>,
) -> bool {
    let may_match = |name: &String| match name.parse::<u32>() {
        Ok(index) => index == identity.index,
        Err(_) => identity.uuid.as_ref().is_none_or(|uuid| name.eq_ignore_ascii_case(uuid)),
    };
    match list {
        Some(GpuList(names)) => names.iter().any(may_match),
        None => count.is_none_or(|count| (identity.index as usize) < count),
    }
}

/// Keeps the GPUs in `list` or, with only a `count`, the first so many. A missing GPU is an error
/// only if `is_complete` says that NVML has listed them all.
pub(super) fn select(
    mut all: Vec<DetectedGpu>,
    list: Option<&GpuList>,
    count: Option<usize>,
    is_complete: bool,
) -> Result<Vec<DetectedGpu>, SelectionError> {
    let found = all.len();
    match (list, count) {
        (Some(GpuList(names)), Some(count)) if count != names.len() => {
            return Err(SelectionError::Mismatch { count, listed: names.len() });
        }
        (Some(GpuList(names)), _) => {
            let mut indexes = Vec::new();
            for name in names {
                let is_named = |DetectedGpu { gpu, .. }: &&DetectedGpu| {
                    name.parse() == Ok(gpu.index) || name.eq_ignore_ascii_case(&gpu.uuid)
                };
                let index = match all.iter().find(is_named) {
                    Some(named) => named.gpu.index,
                    None if is_complete => {
                        return Err(SelectionError::Unknown { wanted: name.clone(), found });
                    }
                    None => continue,
                };
                if indexes.contains(&index) {
                    return Err(SelectionError::Twice(index));
                }
                indexes.push(index);
            }
            all.retain(|found| indexes.contains(&found.gpu.index));
        }
        (None, Some(count)) if count > found && is_complete => {
            return Err(SelectionError::TooMany { count, found });
        }
        (None, count) => {
            all.retain(|found| count.is_none_or(|count| (found.gpu.index as usize) < count))
        }
    }
    Ok(all)
}
