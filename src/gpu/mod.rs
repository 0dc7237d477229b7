//! The host's GPUs: which there are, which the agent manages, and their device nodes.

mod cards;
mod detected;
mod driver;
mod fabric;
mod icd;
mod nodes;
pub mod nvml;
mod probe;
mod processes;
mod selection;
mod simulated;
mod topology;
mod xid;

use std::{io, path::PathBuf, time::Duration};

pub use detected::{DetectedGpu, Instance};
pub use driver::{Driver, Library, system_library_folders};
pub use icd::IcdFile;
pub use nodes::{DeviceNode, Nodes, Roots};
pub use probe::{Probe, is_fenced, probe};
pub use processes::{Owner, is_harmless, owner_of};
pub use selection::GpuList;
pub use simulated::MAX_SIMULATED;
use tokio::{sync::mpsc::UnboundedReceiver, time::timeout};
pub use topology::Topology;
pub use xid::{XidAction, XidRule};

use self::nvml::{Failure, Listing, Monitor, NvmlEvent, Quarantined, Readings, Xid};
use crate::model::Gpu;

/// What the agent's flags say about GPUs.
#[derive(Clone, Debug)]
pub struct Config {
    pub simulate: Option<u32>,
    pub nvml_lib: Option<PathBuf>,
    pub nvml_timeout: Duration,
    pub roots: Roots,
    pub devices: Option<GpuList>,
    /// From `--resources gpus:N`.
    pub count: Option<usize>,
    /// Nodes, or folders of them, that every task may open.
    pub extra_devices: Vec<PathBuf>,
    /// The names of programs outside Berth that do not make a GPU busy.
    pub ignored_programs: Vec<String>,
}

/// The GPUs that an agent manages, and where their nodes are.
#[derive(Debug)]
pub struct Inventory {
    pub found: Vec<DetectedGpu>,
    pub topology: Topology,
    pub driver_version: Option<String>,
    /// What is wrong, but does not keep the agent from running without those GPUs.
    pub problems: Vec<Failure>,
    /// The latest of each GPU that is open.
    pub readings: Readings,
    /// The indexes of the GPUs that go to sleep when nobody has them open.
    pub sleeping: Vec<u32>,
    config: Config,
}

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    #[error(transparent)]
    Nvml(#[from] Failure),
    #[error(transparent)]
    Selection(#[from] selection::SelectionError),
    #[error(
        "{} is not a device node\n  help: load the driver with `nvidia-modprobe -u -c 0`, \
         or point --dev-root at its nodes", .0.display()
    )]
    MissingNode(PathBuf),
    #[error(
        "{} leads to no driver, since its module is not loaded or has another number\n  \
         help: run `nvidia-modprobe -u -c 0`", .0.display()
    )]
    StaleNode(PathBuf),
    #[error(
        "the driver lists no capability {0}\n  help: drain and resume this agent after changing MIG instances"
    )]
    MissingCapability(String),
    #[error("cannot simulate GPUs: a driver on this host uses device major {}", simulated::MAJOR)]
    MajorInUse,
    #[error("--allow-device {}: {why}", path.display())]
    ExtraDevice { path: PathBuf, why: &'static str },
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Watch = (Monitor, UnboundedReceiver<NvmlEvent>);

impl Inventory {
    /// Waits up to `patience` for the driver, which the watch then goes on asking. One that is
    /// absent or broken is a problem, and an error only if `--nvml-lib` names it and it does not load.
    /// `agent_id` keeps one agent's simulated GPUs apart from another's.
    pub async fn discover(
        config: &Config,
        agent_id: uuid::Uuid,
        quarantined: Quarantined,
        patience: Duration,
    ) -> Result<(Self, Option<Watch>), GpuError> {
        let mut listing = Listing::default();
        let mut watch = None;
        if let Some(count) = config.simulate {
            listing.found = simulated::gpus(count, agent_id)?;
        } else if config.count != Some(0) {
            let (monitor, news) = watch.insert(Monitor::start(config, quarantined));
            let mut xids = Vec::new();
            listing.problems.push(Failure::Driver("it has not answered yet".into()));
            timeout(patience, complete_listing(news, &mut listing, &mut xids)).await.ok();
            xids.into_iter().for_each(|xid| monitor.put_back(xid));
            if let [failure] = &listing.problems[..]
                && failure.is_absent_driver()
                && config.nvml_lib.is_some()
            {
                return Err(failure.clone().into());
            }
        }
        let inventory = Self::new(config, listing)?;
        inventory.nodes(&[])?;
        Ok((inventory, watch))
    }

    pub fn new(config: &Config, listing: Listing) -> Result<Self, GpuError> {
        let Listing { found, topology, mut problems, driver_version, readings, .. } = listing;
        let found =
            selection::select(found, config.devices.as_ref(), config.count, problems.is_empty())?;
        let is_empty = |found: &&DetectedGpu| found.units().next().is_none();
        problems
            .extend(found.iter().filter(is_empty).map(|f| Failure::NoMigInstances(f.gpu.index)));
        Ok(Self {
            found,
            topology,
            driver_version,
            problems,
            readings,
            sleeping: listing.sleeping,
            config: config.clone(),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// What can be granted.
    pub fn units(&self) -> impl Iterator<Item = &Gpu> {
        self.found.iter().flat_map(DetectedGpu::units)
    }

    /// The whole GPU that a unit is, or is part of.
    pub fn whole_of(&self, uuid: &str) -> Option<&DetectedGpu> {
        self.found
            .iter()
            .find(|found| found.gpu.uuid == uuid || found.units().any(|unit| unit.uuid == uuid))
    }

    /// The nodes for a task that holds `granted`. Looked up each time, because a reloaded
    /// driver may have other numbers.
    pub fn nodes(&self, granted: &[String]) -> Result<Nodes, GpuError> {
        let Config { simulate, roots, extra_devices, .. } = &self.config;
        let holds = |found: &&DetectedGpu| found.units().any(|unit| granted.contains(&unit.uuid));
        let wholes: Vec<&DetectedGpu> = self.found.iter().filter(holds).collect();
        let mut nodes = match simulate {
            Some(count) => simulated::nodes(*count, &wholes),
            None => nodes::of_driver(roots, &wholes, granted)?,
        };
        if !extra_devices.is_empty() {
            let mut of_gpus = self.own_nodes()?;
            of_gpus.extend(nodes.denied.iter().filter(|node| node.is_gpu()).cloned());
            for path in extra_devices {
                nodes.allowed.extend(nodes::extra(path, &roots.dev, &of_gpus)?);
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
        let is_known = |index| self.found.iter().any(|found| Some(found.gpu.index) == index);
        let are_all_known = self.problems.iter().all(|problem| is_known(problem.index()));
        if !are_all_known && self.config.devices.is_none() {
            tracing::warn!("fencing every GPU, since NVML has not listed them all");
            nodes.extend(nodes::of_any_gpu(&self.config.roots.dev)?);
        }
        Ok(nodes)
    }

    /// The nodes that each lead to one of the managed GPUs, without those that all share.
    fn own_nodes(&self) -> Result<Vec<DeviceNode>, GpuError> {
        let managed: Vec<&DetectedGpu> = self.found.iter().collect();
        match self.config.simulate {
            Some(count) => Ok(simulated::nodes(count, &managed).allowed),
            None => nodes::of_gpus(&self.config.roots.dev, &managed),
        }
    }

    /// Simulated GPUs have none.
    pub fn driver(&self) -> Option<Driver> {
        let Config { simulate, roots, nvml_lib, .. } = &self.config;
        let absolute = |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone());
        // A bare name is the loader's to find.
        let library = nvml_lib.as_ref().filter(|path| path.components().count() > 1).map(absolute);
        simulate.is_none().then(|| Driver {
            root: absolute(&roots.driver),
            own_folder: library.and_then(|path| Some(path.parent()?.to_owned())),
            version: self.driver_version.clone(),
            has_consumer_gpus: self.units().any(|gpu| driver::is_consumer_model(&gpu.model)),
        })
    }

    /// Where the nodes are, unless the GPUs are simulated.
    pub fn dev_root(&self) -> Option<&PathBuf> {
        self.config.simulate.is_none().then_some(&self.config.roots.dev)
    }
}

/// Keeps `listing` up to date until it is complete, or the driver has failed. XIDs are set aside.
async fn complete_listing(
    news: &mut UnboundedReceiver<NvmlEvent>,
    listing: &mut Listing,
    xids: &mut Vec<Xid>,
) {
    while !listing.is_complete {
        match news.recv().await {
            Some(NvmlEvent::Listed(mut next)) => {
                next.readings.append(&mut listing.readings);
                *listing = next;
            }
            Some(NvmlEvent::Down(failure)) => {
                listing.problems = vec![failure];
                return;
            }
            Some(NvmlEvent::Xid(xid)) => xids.push(xid),
            Some(NvmlEvent::Surveyed(_)) | None => return,
        }
    }
}
