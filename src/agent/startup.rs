//! Brings an agent up, or says why it cannot run on this host.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use tokio::{sync::mpsc::unbounded_channel, task::JoinSet};

use super::{
    Agent, Config, cgroup_name,
    gpus::claims::Claims,
    gpus::health::GpuHealth,
    gpus::quarantine::Quarantine,
    real_host::RealHost,
    short_id,
    state_machine::StateMachine,
    storage::{Identity, IdentityError, Storage},
    tasks::recovery,
    tasks::spawner::Spawner,
};
use crate::{
    containerizer::{self, Containerizer},
    gpu::{GpuError, Inventory, nvml::Failure},
    model::{
        AgentInfo, CPUS, GPUS, MEM, MIG_PREFIX, Ports, Quantities, Resources, Scalar,
        units::MAX_DURATION,
    },
    os::{
        self,
        state_dir::{self, StateDir, StateDirError},
    },
};

/// After this, a daemon takes other tasks while it waits for the driver.
const DRIVER_PATIENCE: Duration = Duration::from_secs(10);
/// Below those that Linux gives to outgoing connections.
const DEFAULT_PORTS: (u16, u16) = (31000, 32000);

#[derive(Debug, thiserror::Error)]
pub enum StartupError {
    #[error(
        "the agent needs root, to make cgroups and namespaces and to run tasks as their users\n  \
         help: run it as root"
    )]
    NotRoot,
    #[error(transparent)]
    StateDir(#[from] StateDirError),
    #[error(transparent)]
    Identity(#[from] IdentityError),
    #[error(transparent)]
    Gpu(#[from] GpuError),
    #[error(transparent)]
    Containerizer(#[from] containerizer::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Agent {
    pub fn check_privileges() -> Result<(), StartupError> {
        rustix::process::geteuid().is_root().then_some(()).ok_or(StartupError::NotRoot)
    }

    /// Must be called on the runtime that will run it.
    pub async fn start(config: Config) -> Result<Self, StartupError> {
        Self::check_privileges()?;
        let storage = Arc::new(Storage(StateDir::open(&config.state_dir, state_dir::AGENT)?));
        let boot_id = os::boot_id()?;
        let identity = match storage.read_identity()? {
            Some(identity) => identity,
            None => {
                // Stored at once, so that the next agent finds the cgroup that is named after it.
                let identity = Identity::new(boot_id.clone());
                storage.write_identity(&identity)?;
                identity
            }
        };
        storage.make_shelves()?;
        let quarantine = Quarantine::load(storage.root().join("quarantine.json"))?;
        let cache = &config.images.cache;
        cache.prepare()?;
        let private = vec![
            storage.root().into(),
            storage.root().with_file_name(state_dir::MASTER),
            cache.dir.clone(),
        ];
        let containerizer =
            Containerizer::start(&config.containers, &cgroup_name(&identity), private)?;

        // After the containerizer, which may need this process to be alone in its cgroup.
        let patience = if config.tasks_end_with_agent {
            MAX_DURATION
        } else {
            DRIVER_PATIENCE.min(config.gpus.nvml_timeout)
        };
        let discovered =
            Inventory::discover(&config.gpus, identity.id, quarantine.gpus(), patience).await;
        let (inventory, watch) =
            discovered.inspect_err(|_| containerizer.parent().remove_if_unused())?;
        inventory.problems.iter().for_each(tell_of);
        let (monitor, news) = watch.unzip();
        let care = GpuHealth::new(inventory, monitor, quarantine, config.xid_rules.clone());
        let inventory = &care.inventory;

        let info = AgentInfo {
            name: config.name.clone(),
            id: identity.id.to_string(),
            boot_id: boot_id.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            device_control: containerizer.parent().device_control().to_string(),
            resources: with_detected(config.resources.clone(), inventory),
            gpus: inventory.units().cloned().collect(),
            gpu_problem: care.problem(),
            address: config.advertise.clone(),
        };
        let simulated = if config.gpus.simulate.is_some() { " (simulated GPUs)" } else { "" };
        let offer = format!("{}{simulated}", info.resources.total());
        tracing::info!("agent {} offers {offer}, with {containerizer}", info.name);

        let (sender, events) = unbounded_channel();
        let (cluster_id, topology) = (identity.cluster_id.clone(), inventory.topology.clone());
        let host = RealHost {
            claims: match inventory.dev_root() {
                Some(dev_root) => Claims::host_wide(dev_root),
                None => Claims::private(storage.root().join("claims")),
            },
            storage,
            identity,
            containerizer,
            care,
            output_cap: config.output_cap,
            images: config.images.clone(),
            spawner: Spawner::plain(),
            image_spawner: Spawner::for_images(),
            tasks_end_with_agent: config.tasks_end_with_agent,
            events: sender,
            master: None,
            live: BTreeMap::new(),
            links: JoinSet::new(),
        };
        let gpus = if config.fences.is_empty() {
            Vec::new()
        } else {
            host.care.inventory.nodes_to_fence()?
        };
        let fences = host.containerizer.fence(&config.fences, &short_id(&host.identity), &gpus)?;
        fences.lift_others(&host.identity.fences)?;
        let mut machine = StateMachine::new(host, info, topology, cluster_id);
        recovery::recover(&mut machine, &boot_id)?;

        let host = &mut machine.host;
        let mut now = host.identity.clone();
        (now.boot_id, now.fences) = (boot_id, fences.directories());
        now.parent_cgroups = host.containerizer.parent().clone();
        if std::mem::replace(&mut host.identity, now) != host.identity {
            host.storage.write_identity(&host.identity)?;
        }
        let (register_anew, idle) = Default::default();
        Ok(Self {
            config,
            machine,
            fences,
            events,
            news,
            register_anew,
            idle,
            is_sample_due: false,
            is_draining: false,
        })
    }
}

fn tell_of(problem: &Failure) {
    match problem {
        Failure::Library(cause) => {
            tracing::info!("no NVIDIA driver is installed, so there are no GPUs ({cause})")
        }
        Failure::Driver(_) => tracing::warn!("running with no GPUs for now: {problem}"),
        _ => tracing::warn!("{problem}"),
    }
}

pub(super) fn with_detected(mut resources: Resources, inventory: &Inventory) -> Resources {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    resources.or_default(CPUS, Scalar::whole(cpus as u64));
    resources.or_default(MEM, Scalar::whole(containerizer::host_memory_mib()));
    let names: Vec<String> = inventory.units().map(|unit| unit.resource()).collect();
    let found: Quantities = names.iter().map(|name| (name.as_str(), Scalar::ONE)).collect();
    let named = resources.total();
    let profiles = named.iter().map(|(name, _)| name).filter(|name| name.starts_with(MIG_PREFIX));
    for name in names.iter().map(String::as_str).chain([GPUS]).chain(profiles) {
        resources.or_default(name, found.get(name));
        resources.cap(name, found.get(name));
    }
    resources.or_default_ports(Ports::from_ranges(vec![DEFAULT_PORTS]).unwrap_or_default());
    resources
}
