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
    /// Nodes, or folders of them, that every task may open.
    pub extra_devices: Vec<PathBuf>,
}

/// The GPUs that an agent manages, and where their nodes are.
#[derive(Debug)]
pub struct Inventory {
    pub gpus: Vec<Gpu>,
    pub driver_version: Option<String>,
    /// What is wrong, but does not keep the agent from running without those GPUs.
    pub problems: Vec<nvml::Failure>,
    source: Source,
    config: Config,
}

#[derive(Debug)]
enum Source {
    Driver { bus_ids: BTreeMap<String, String> },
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
    #[error("--allow-device {}: {why}", path.display())]
    ExtraDevice { path: PathBuf, why: &'static str },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Inventory {
    /// `agent_id` keeps one agent's simulated GPUs apart from another's.
    pub fn discover(config: &Config, agent_id: uuid::Uuid) -> Result<Self, GpuError> {
        let mut listing = nvml::Listing::default();
        let (all, source) = match config.simulate {
            Some(count) => {
                let all = simulated::gpus(count, agent_id)?;
                (all.clone(), Source::Simulated { all })
            }
            None => {
                listing = ask_driver(config)?;
                let bus_id = |f: &nvml::Found| Some((f.gpu.uuid.clone(), f.bus_id.clone()?));
                let source =
                    Source::Driver { bus_ids: listing.found.iter().filter_map(bus_id).collect() };
                (listing.found.drain(..).map(|found| found.gpu).collect(), source)
            }
        };
        let gpus = selection::select(all, config.devices.as_ref(), config.count)?;
        if config.simulate.is_none() && !gpus.is_empty() {
            nodes::make_missing_uvm(&config.dev_root);
        }
        let nvml::Listing { driver_version, problems, .. } = listing;
        let inventory = Self { gpus, driver_version, problems, source, config: config.clone() };
        inventory.nodes(&[])?;
        Ok(inventory)
    }

    /// The nodes for a task that holds `granted`. Looked up each time, because a reloaded
    /// driver may have other numbers.
    pub fn nodes(&self, granted: &[String]) -> Result<Nodes, GpuError> {
        let granted: Vec<&Gpu> = self.gpus.iter().filter(|g| granted.contains(&g.uuid)).collect();
        let mut nodes = match &self.source {
            Source::Driver { bus_ids } => {
                nodes::of_driver(&self.config.dev_root, &granted, bus_ids)?
            }
            Source::Simulated { all } => simulated::nodes(all, &granted),
        };
        if !self.config.extra_devices.is_empty() {
            let mut of_gpus = self.own_nodes()?;
            of_gpus.extend(nodes.denied.iter().filter(|node| node.is_gpu()).cloned());
            for path in &self.config.extra_devices {
                nodes.allowed.extend(nodes::extra(path, &self.config.dev_root, &of_gpus)?);
            }
            nodes
                .denied
                .retain(|node| !nodes.allowed.iter().any(|allowed| allowed.name == node.name));
        }
        Ok(nodes)
    }

    /// What `--fence` denies. If NVML could not tell us all the GPUs that are ours, that is all.
    pub fn nodes_to_fence(&self) -> Result<Vec<DeviceNode>, GpuError> {
        let mut nodes = self.own_nodes()?;
        if !self.problems.is_empty() && self.config.devices.is_none() {
            tracing::warn!("fencing every GPU, since NVML has not listed them all");
            nodes.extend(nodes::of_any_gpu(&self.config.dev_root)?);
        }
        Ok(nodes)
    }

    /// The nodes that each lead to one of the managed GPUs, without those that all share.
    fn own_nodes(&self) -> Result<Vec<DeviceNode>, GpuError> {
        let managed: Vec<&Gpu> = self.gpus.iter().collect();
        match &self.source {
            Source::Driver { bus_ids } => nodes::of_gpus(&self.config.dev_root, &managed, bus_ids),
            Source::Simulated { all } => Ok(simulated::nodes(all, &managed).allowed),
        }
    }

    /// Where the nodes are, unless the GPUs are simulated.
    pub fn dev_root(&self) -> Option<&PathBuf> {
        self.config.simulate.is_none().then_some(&self.config.dev_root)
    }
}

/// A driver that is absent or broken is an error only if the flags count on it.
fn ask_driver(config: &Config) -> Result<nvml::Listing, GpuError> {
    if config.count == Some(0) {
        return Ok(nvml::Listing::default());
    }
    nvml::list_in_child(config.nvml_lib.as_deref()).or_else(|failure| {
        let is_named = config.nvml_lib.is_some() && failure.is_absent_driver();
        match is_named || config.devices.is_some() || config.count.is_some() {
            true => Err(failure.into()),
            false => Ok(nvml::Listing { problems: vec![failure], ..Default::default() }),
        }
    })
}
