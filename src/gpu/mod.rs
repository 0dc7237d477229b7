//! The host's GPUs: which there are, which the agent manages, and their device nodes.

mod nodes;
pub mod nvml;
mod probe;
mod selection;
mod simulated;

use std::{collections::BTreeMap, io, path::PathBuf};

pub use nodes::{DeviceNode, Nodes};
pub use probe::{Probe, probe};
pub use selection::GpuList;
pub use simulated::MAX_SIMULATED;

use crate::model::Gpu;

/// What the agent's flags say about GPUs.
#[derive(Clone, Debug)]
pub struct Config {
    pub simulate: Option<u32>,
    pub nvml_lib: Option<PathBuf>,
    pub dev_root: PathBuf,
    pub devices: Option<GpuList>,
    /// From `--resources gpus:N`.
    pub count: Option<usize>,
}

/// The GPUs that an agent manages, and where their nodes are.
#[derive(Debug)]
pub struct Inventory {
    pub gpus: Vec<Gpu>,
    source: Source,
}

#[derive(Debug)]
enum Source {
    Driver { dev_root: PathBuf, bus_ids: BTreeMap<String, String> },
    Simulated { all: Vec<Gpu> },
}

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    #[error(transparent)]
    Nvml(#[from] nvml::Failure),
    #[error(transparent)]
    Selection(#[from] selection::SelectionError),
    #[error(
        "{} is not a device node\n  help: load the driver with `nvidia-modprobe -u -c 0`, \
         or point --dev-root at its nodes", .0.display()
    )]
    MissingNode(PathBuf),
    #[error("cannot simulate GPUs: a driver on this host uses device major {}", simulated::MAJOR)]
    MajorInUse,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Inventory {
    /// `agent_id` keeps one agent's simulated GPUs apart from another's.
    pub fn discover(config: &Config, agent_id: uuid::Uuid) -> Result<Self, GpuError> {
        let (all, source) = match config.simulate {
            Some(count) => {
                let all = simulated::gpus(count, agent_id)?;
                (all.clone(), Source::Simulated { all })
            }
            None => {
                let found = ask_driver(config)?;
                let bus_id = |f: &nvml::Found| Some((f.gpu.uuid.clone(), f.bus_id.clone()?));
                let bus_ids = found.iter().filter_map(bus_id).collect();
                let source = Source::Driver { dev_root: config.dev_root.clone(), bus_ids };
                (found.into_iter().map(|found| found.gpu).collect(), source)
            }
        };
        let gpus = selection::select(all, config.devices.as_ref(), config.count)?;
        if let (Source::Driver { dev_root, .. }, false) = (&source, gpus.is_empty()) {
            nodes::make_missing_uvm(dev_root);
        }
        Ok(Self { gpus, source })
    }

    /// The nodes for a task that holds `granted`. Looked up each time, because a reloaded
    /// driver may have other numbers.
    pub fn nodes(&self, granted: &[String]) -> Result<Nodes, GpuError> {
        let granted: Vec<&Gpu> = self.gpus.iter().filter(|g| granted.contains(&g.uuid)).collect();
        match &self.source {
            Source::Driver { dev_root, bus_ids } => nodes::of_driver(dev_root, &granted, bus_ids),
            Source::Simulated { all } => Ok(simulated::nodes(all, &granted)),
        }
    }

    /// Where the nodes are, unless the GPUs are simulated.
    pub fn dev_root(&self) -> Option<&PathBuf> {
        match &self.source {
            Source::Driver { dev_root, .. } => Some(dev_root),
            Source::Simulated { .. } => None,
        }
    }
}

/// A driver that is absent or broken is an error only if the flags count on it.
fn ask_driver(config: &Config) -> Result<Vec<nvml::Found>, GpuError> {
    if config.count == Some(0) {
        return Ok(Vec::new());
    }
    match nvml::list_in_child(config.nvml_lib.as_deref()) {
        Ok(listing) => {
            for problem in &listing.problems {
                tracing::warn!("{problem}");
            }
            Ok(listing.found)
        }
        Err(failure) if config.devices.is_some() || config.count.is_some() => Err(failure.into()),
        Err(failure @ nvml::Failure::Library(_)) if config.nvml_lib.is_some() => {
            Err(failure.into())
        }
        Err(nvml::Failure::Library(cause)) => {
            tracing::info!("no NVIDIA driver is installed, so there are no GPUs ({cause})");
            Ok(Vec::new())
        }
        Err(failure) => {
            tracing::warn!("running with no GPUs: {failure}");
            Ok(Vec::new())
        }
    }
}
