//! The GPUs that an agent manages, and the device nodes that a grant of them needs.

use std::{path::PathBuf, time::Duration};

use tokio::{sync::mpsc::UnboundedReceiver, time::timeout};

use super::{
    Config, DetectedGpu, DeviceNode, Driver, GpuError, Nodes, Topology, driver, nodes,
    nvml::{Failure, Listing, Monitor, NvmlEvent, Quarantined, Readings, Xid},
    selection, simulated,
};
use crate::model::Gpu;

#[derive(Debug)]
pub struct Inventory {
    pub gpus: Vec<DetectedGpu>,
    pub topology: Topology,
    pub driver_version: Option<String>,
    /// Failures that cost the agent some GPUs, but do not stop it from running.
    pub problems: Vec<Failure>,
    /// The latest reading of each GPU that is open.
    pub readings: Readings,
    /// The indexes of the GPUs that sleep while unused, and take seconds to wake.
    pub sleeping: Vec<u32>,
    config: Config,
}

/// A running NVML monitor, and the events that it sends.
pub type MonitorHandle = (Monitor, UnboundedReceiver<NvmlEvent>);

impl Inventory {
    /// Starts the NVML monitor, and waits up to `listing_timeout` for its first complete listing.
    /// The monitor keeps trying after that.
    ///
    /// A missing or broken driver goes into `problems`. It is an error only if `--nvml-lib` names a
    /// library that does not load. `agent_id` makes the UUIDs of simulated GPUs unique.
    pub async fn discover(
        config: &Config,
        agent_id: uuid::Uuid,
        quarantined: Quarantined,
        listing_timeout: Duration,
    ) -> Result<(Self, Option<MonitorHandle>), GpuError> {
        let mut listing = Listing::default();
        let mut handle = None;
        if let Some(count) = config.simulate {
            listing.gpus = simulated::gpus(count, agent_id)?;
        } else if config.count != Some(0) {
            let (monitor, mut events) = Monitor::start(config, quarantined);
            let mut xids = Vec::new();
            listing.problems.push(Failure::Driver("it has not answered yet".into()));
            let listed = wait_for_listing(&mut events, &mut listing, &mut xids);
            timeout(listing_timeout, listed).await.ok();
            for xid in xids {
                monitor.requeue(xid);
            }
            if let [failure] = &listing.problems[..]
                && failure.is_absent_driver()
                && config.nvml_lib.is_some()
            {
                return Err(failure.clone().into());
            }
            handle = Some((monitor, events));
        }
        let inventory = Self::new(config, listing)?;
        // Report a bad `--allow-device` now, and not at the first launch.
        inventory.nodes(&[])?;
        Ok((inventory, handle))
    }

    pub fn new(config: &Config, listing: Listing) -> Result<Self, GpuError> {
        let Listing { gpus, topology, mut problems, driver_version, readings, .. } = listing;
        let gpus =
            selection::select(gpus, config.devices.as_ref(), config.count, problems.is_empty())?;
        let is_empty = |found: &&DetectedGpu| found.units().next().is_none();
        problems.extend(gpus.iter().filter(is_empty).map(|f| Failure::NoMigInstances(f.gpu.index)));
        Ok(Self {
            gpus,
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

    /// What can be granted to tasks: whole GPUs and MIG instances.
    pub fn units(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus.iter().flat_map(DetectedGpu::units)
    }

    /// The physical GPU that has this UUID, or has a MIG instance with it.
    pub fn physical_gpu_of(&self, uuid: &str) -> Option<&DetectedGpu> {
        self.gpus
            .iter()
            .find(|found| found.gpu.uuid == uuid || found.units().any(|unit| unit.uuid == uuid))
    }

    /// The device nodes for a task that holds the UUIDs in `granted`. They are looked up each time,
    /// because a reloaded driver may have other device numbers.
    pub fn nodes(&self, granted: &[String]) -> Result<Nodes, GpuError> {
        let Config { simulate, roots, extra_devices, .. } = &self.config;
        let is_granted =
            |found: &&DetectedGpu| found.units().any(|unit| granted.contains(&unit.uuid));
        let gpus: Vec<&DetectedGpu> = self.gpus.iter().filter(is_granted).collect();
        let mut nodes = match simulate {
            Some(count) => simulated::nodes(*count, &gpus),
            None => nodes::for_task(roots, &gpus, granted)?,
        };
        if !extra_devices.is_empty() {
            let mut gpu_nodes = self.managed_nodes()?;
            gpu_nodes.extend(nodes.denied.iter().filter(|node| node.is_gpu()).cloned());
            for path in extra_devices {
                nodes.allowed.extend(nodes::extra(path, &roots.dev, &gpu_nodes)?);
            }
            nodes
                .denied
                .retain(|node| !nodes.allowed.iter().any(|allowed| allowed.name == node.name));
        }
        Ok(nodes)
    }

    /// The nodes that `--fence` denies: those of the managed GPUs or, if NVML has not identified
    /// them all, those of every GPU.
    pub fn nodes_to_fence(&self) -> Result<Vec<DeviceNode>, GpuError> {
        let mut nodes = self.managed_nodes()?;
        let is_known = |index| self.gpus.iter().any(|found| Some(found.gpu.index) == index);
        let are_all_known = self.problems.iter().all(|problem| is_known(problem.index()));
        if !are_all_known && self.config.devices.is_none() {
            tracing::warn!("fencing every GPU, since NVML has not listed them all");
            nodes.extend(nodes::of_any_gpu(&self.config.roots.dev)?);
        }
        Ok(nodes)
    }

    /// The nodes that each open one managed GPU. Shared nodes such as `nvidiactl` are left out.
    fn managed_nodes(&self) -> Result<Vec<DeviceNode>, GpuError> {
        let managed: Vec<&DetectedGpu> = self.gpus.iter().collect();
        match self.config.simulate {
            Some(count) => Ok(simulated::nodes(count, &managed).allowed),
            None => nodes::of_gpus(&self.config.roots.dev, &managed),
        }
    }

    /// The driver to inject into images. `None` if the GPUs are simulated.
    pub fn driver(&self) -> Option<Driver> {
        let Config { simulate, roots, nvml_lib, .. } = &self.config;
        let absolute = |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone());
        // A bare file name says nothing about the directory: the loader searches for it.
        let library = nvml_lib.as_ref().filter(|path| path.components().count() > 1).map(absolute);
        simulate.is_none().then(|| Driver {
            root: absolute(&roots.driver),
            nvml_dir: library.and_then(|path| Some(path.parent()?.to_owned())),
            version: self.driver_version.clone(),
            has_consumer_gpus: self.units().any(|gpu| driver::is_consumer_model(&gpu.model)),
        })
    }

    /// The directory of the device nodes. `None` if the GPUs are simulated.
    pub fn dev_root(&self) -> Option<&PathBuf> {
        self.config.simulate.is_none().then_some(&self.config.roots.dev)
    }
}

/// Updates `listing` until it is complete or the driver has failed. Collects XIDs in `xids`.
async fn wait_for_listing(
    events: &mut UnboundedReceiver<NvmlEvent>,
    listing: &mut Listing,
    xids: &mut Vec<Xid>,
) {
    while !listing.is_complete {
        match events.recv().await {
            Some(NvmlEvent::Listed(mut next)) => {
                next.readings.append(&mut listing.readings);
                *listing = next;
            }
            Some(NvmlEvent::Down(failure)) => {
                listing.problems = vec![failure];
                return;
            }
            Some(NvmlEvent::Xid(xid)) => xids.push(xid),
            Some(NvmlEvent::Sampled(..)) | None => return,
        }
    }
}
