//! Brings an agent up, or says why it cannot run on this host.
//!
//! This blocks freely: the event loop has yet to start, so there are no heartbeats to hold up.

use std::{collections::BTreeSet, io, sync::Arc, time::Duration};

use tokio::sync::mpsc::unbounded_channel;

use super::{
    blocking_pool::BlockingPool,
    config::Config,
    event_loop::Agent,
    gpus::{claims::Claims, health::GpuHealth, quarantine::Quarantine, tracker::GpuTracker},
    hooks::Hooks,
    image_cache::ImageCache,
    image_fetches::ImageFetches,
    links::user_socket::UserSocket,
    real_host::RealHost,
    resources,
    sampling::Sampler,
    state_machine::StateMachine,
    storage::{AttemptDir, Identity, IdentityError, Storage},
    tasks::{launch::Launcher, live_attempts::TaskRunner, recovery},
};
use crate::{
    containerizer::{self, Containerizer},
    gpu::{GpuError, Inventory, nvml::Failure},
    model::{AgentInfo, AttemptId, Capabilities, units::MAX_DURATION},
    os::{
        self,
        state_dir::{self, StateDir, StateDirError},
    },
};

/// How long a daemon waits for the driver before it takes tasks that need no GPU. A shorter
/// `--nvml-timeout` shortens it.
const DRIVER_STARTUP_TIMEOUT: Duration = Duration::from_secs(10);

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
        if rustix::process::geteuid().is_root() { Ok(()) } else { Err(StartupError::NotRoot) }
    }

    /// Must be called on the runtime that will run the agent.
    pub async fn start(mut config: Config) -> Result<Self, StartupError> {
        Self::check_privileges()?;
        let storage = Arc::new(Storage(StateDir::open(&config.state_dir, state_dir::AGENT)?));
        let boot_id = os::boot_id()?;
        let earlier = read_or_create_identity(&storage, &boot_id)?;
        storage.make_attempt_dirs()?;
        let quarantine = Quarantine::load(storage.quarantine())?;
        config.images.cache.prepare()?;
        let hidden_from_tasks = vec![
            storage.root().into(),
            storage.root().with_file_name(state_dir::MASTER),
            config.images.cache.dir.clone(),
        ];
        let containerizer =
            Containerizer::start(&config.containers, &earlier.cgroup_name(), hidden_from_tasks)?;

        // This starts the NVML children, so it comes after the containerizer, which may need this
        // process to be alone in its cgroup.
        let timeout = driver_timeout(&config);
        let discovered =
            Inventory::discover(&config.gpus, earlier.id, quarantine.gpus(), timeout).await;
        let (inventory, watch) =
            discovered.inspect_err(|_| containerizer.parent().remove_if_unused())?;
        inventory.problems.iter().for_each(log_gpu_problem);
        let (monitor, nvml_events) = watch.unzip();
        let health = GpuHealth::new(inventory, monitor, quarantine, config.xid_rules.clone());
        let inventory = health.inventory().clone();

        config.resources = resources::with_host_defaults(config.resources);
        let info = AgentInfo {
            passes_late_input: true,
            capabilities: Capabilities::current(config.features.clone()),
            name: config.name.clone(),
            id: earlier.id.to_string(),
            boot_id: boot_id.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            device_control: containerizer.parent().device_control().to_string(),
            resources: resources::with_gpus(config.resources.clone(), &inventory),
            gpus: inventory.units().cloned().collect(),
            gpu_problem: health.problem(),
            address: config.advertise.clone(),
        };
        let simulated = if config.gpus.simulate.is_some() { " (simulated GPUs)" } else { "" };
        let offer = format!("{}{simulated}", info.resources.total());
        tracing::info!("agent {} offers {offer}, with {containerizer}", info.name);

        let fences = attach_fences(&config, &containerizer, &inventory, &earlier)
            .inspect_err(|_| containerizer.parent().remove_if_unused())?;
        let mut identity = earlier.clone();
        identity.boot_id = boot_id;
        identity.fences = fences.directories();
        identity.parent_cgroups = containerizer.parent().clone();

        let (sender, events) = unbounded_channel();
        let claims = match inventory.dev_root() {
            Some(dev_root) => Claims::host_wide(dev_root),
            None => Claims::private(storage.simulated_claims()),
        };
        let launcher = Launcher::new(&config, storage.clone(), claims.clone(), containerizer);
        let hooks = Hooks::new(config.hooks.clone(), config.name.clone(), sender.clone());
        let mut tasks =
            TaskRunner::new(launcher, hooks, identity.parent_cgroups.clone(), sender.clone());
        let recovered = recovery::recover(&mut tasks, &earlier, &identity)?;
        // Not before recovery has ended: the next agent would lose track of what is left to do.
        if identity != earlier {
            storage.write_identity(&identity)?;
        }

        let archived = archived_attempts(&storage)?;
        let cluster_id = identity.cluster_id.clone();
        let mut host = RealHost {
            tasks,
            gpus: GpuTracker::start(health, nvml_events, claims, fences, sender.clone()),
            master: None,
            delayed: Vec::new(),
            events: sender,
            storage,
            identity,
            identity_writer: BlockingPool::new(1),
        };
        host.gpus.scan_claims_blocking(host.unused_gpus());
        let topology = inventory.topology.clone();
        let mut machine = StateMachine::new(host, info, topology, cluster_id, archived);
        for attempt in recovered {
            let id = attempt.report.id;
            machine.recover(attempt.report, attempt.journal);
            if !attempt.has_executor && machine.host.tasks.has_had_no_update(id) {
                machine.on_executor_failed_to_start(id, attempt.exit_detail.as_deref());
            } else if !attempt.has_executor {
                machine.on_executor_gone(id, attempt.exit_detail.as_deref());
            }
        }
        Ok(Self {
            image_cache: ImageCache::new(config.images.cache.clone()),
            fetches: ImageFetches::new(config.images.clone(), machine.host.events.clone()),
            user_socket: config.socket.as_deref().and_then(UserSocket::bind),
            config,
            machine,
            events,
            sampler: Sampler::default(),
            register_anew: Arc::default(),
            is_draining: false,
        })
    }
}

fn read_or_create_identity(storage: &Storage, boot_id: &str) -> Result<Identity, StartupError> {
    if let Some(identity) = storage.read_identity()? {
        return Ok(identity);
    }
    // Stored at once, so that the next agent finds the cgroup that is named after it.
    let identity = Identity::new(boot_id.to_owned());
    storage.write_identity(&identity)?;
    Ok(identity)
}

/// `run --local` has only one job, so it has nothing better to do than to wait.
fn driver_timeout(config: &Config) -> Duration {
    if config.tasks_end_with_agent {
        MAX_DURATION
    } else {
        DRIVER_STARTUP_TIMEOUT.min(config.gpus.nvml_timeout)
    }
}

fn log_gpu_problem(problem: &Failure) {
    match problem {
        Failure::Library(cause) => {
            tracing::info!("no NVIDIA driver is installed, so there are no GPUs ({cause})")
        }
        Failure::Driver(_) => tracing::warn!("running with no GPUs for now: {problem}"),
        _ => tracing::warn!("{problem}"),
    }
}

/// Applies `--fence`, and lifts the earlier agent's fences that are no longer wanted.
fn attach_fences(
    config: &Config,
    containerizer: &Containerizer,
    inventory: &Inventory,
    earlier: &Identity,
) -> Result<containerizer::Fences, StartupError> {
    let nodes = if config.fences.is_empty() { Vec::new() } else { inventory.nodes_to_fence()? };
    let fences = containerizer.fence(&config.fences, &earlier.short_id(), &nodes)?;
    fences.lift_others(&earlier.fences)?;
    Ok(fences)
}

fn archived_attempts(storage: &Storage) -> io::Result<BTreeSet<AttemptId>> {
    let ended = storage.attempts_in(AttemptDir::Ended)?;
    let damaged = os::if_present(storage.attempts_in(AttemptDir::Damaged))?.unwrap_or_default();
    Ok(ended.into_iter().chain(damaged).collect())
}
