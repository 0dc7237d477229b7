//! The steps of a launch, in an order that is safe if the agent dies between any two of them.
//!
//! This blocks. It touches the attempt's directory, the claims, the GPUs' device nodes, the systemd
//! scope and the spawners.

use std::{
    io,
    os::unix::net::UnixListener,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::spawner_client::{IdleExecutor, Spawner};
use crate::{
    agent::{
        config::Config,
        gpus::claims::{Claim, Claims},
        state_machine::StartError,
        storage::{AttemptDir, AttemptRecord, Storage},
    },
    containerizer::{Channel, Containerizer, Cpusets, Plan, Request, scratch},
    gpu::Inventory,
    image::{self, ImagePull},
    model::{AttemptId, Launch},
    os::{crash_point, descriptors, if_present},
    spool::{self, ExecutorConfig, OpenDir},
};

/// Several threads can launch through it at once.
pub struct Launcher {
    pub storage: Arc<Storage>,
    pub claims: Claims,
    pub cpusets: Cpusets,
    agent_name: String,
    allows_nested: bool,
    scratch_dir: PathBuf,
    launch_timeout: Duration,
    max_writable_bytes: u64,
    output_cap: u64,
    images: image::Config,
    tasks_end_with_agent: bool,
    /// Never locked across work on the state directory, where one stuck launch would stop them all.
    processes: Mutex<Processes>,
}

/// The fields are dropped in this order, so the spawners exit before the scope that they are in.
struct Processes {
    spawner: Spawner,
    image_spawner: Spawner,
    containerizer: Containerizer,
}

/// An executor that has just been asked for. Its socket already takes connections.
pub struct NewExecutor {
    pub record: AttemptRecord,
    pub dir: OpenDir,
    /// Becomes readable when the executor exits.
    pub exit_channel: Channel,
}

/// An attempt that has its directory and its claims, and has started nothing.
pub struct PreparedLaunch {
    path: PathBuf,
    record: AttemptRecord,
    dir: OpenDir,
    listener: UnixListener,
    config: ExecutorConfig,
    executor: IdleExecutor,
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self::HostFault(error.to_string())
    }
}

impl Launcher {
    pub fn new(
        config: &Config,
        storage: Arc<Storage>,
        claims: Claims,
        containerizer: Containerizer,
    ) -> Self {
        Self {
            cpusets: containerizer.cpusets(storage.pinned_cpus()),
            storage,
            claims,
            agent_name: config.name.clone(),
            allows_nested: config.containers.allows_nested,
            scratch_dir: config.containers.scratch_dir.clone(),
            launch_timeout: config.launch_timeout,
            max_writable_bytes: config.max_writable_bytes,
            output_cap: config.output_cap,
            images: config.images.clone(),
            tasks_end_with_agent: config.tasks_end_with_agent,
            processes: Mutex::new(Processes {
                spawner: Spawner::plain(),
                image_spawner: Spawner::for_images(),
                containerizer,
            }),
        }
    }

    /// After an error, nothing of the attempt is left.
    pub fn launch(
        &self,
        launch: &Launch,
        gpus: &[String],
        inventory: &Inventory,
        is_cancelled: &AtomicBool,
    ) -> Result<NewExecutor, StartError> {
        let result =
            self.prepare(launch, gpus, inventory).and_then(|prepared| prepared.start(is_cancelled));
        if result.is_err() {
            self.discard(launch.id, gpus);
        }
        result
    }

    /// The first half of a launch, which ends with the GPUs claimed. If either half fails, `discard` must follow.
    pub fn prepare(
        &self,
        launch: &Launch,
        gpus: &[String],
        inventory: &Inventory,
    ) -> Result<PreparedLaunch, StartError> {
        if let Some(problem) = self.why_refused(launch) {
            return Err(StartError::Refused(problem.to_owned()));
        }
        descriptors::ensure_spare(1)?;
        let plan = self.plan(launch, gpus, inventory)?;
        let image = ImagePull::new(&self.images, launch);
        // The spawner forks while this thread writes the files.
        let executor = self.fork_executor(launch.id, image.is_some())?;
        let record =
            AttemptRecord { report: launch.report(gpus.to_vec()), cgroups: plan.cgroups.clone() };
        let path = self.storage.dir(AttemptDir::Live, launch.id);
        fs_err::create_dir(&path)?;
        crash_point::reach("launch:directory-made");
        self.storage.write_record(&record)?;
        crash_point::reach("launch:record-written");
        // The socket comes first, because a claim is stale while nothing listens there.
        let dir = OpenDir::open(&path)?;
        let listener = UnixListener::bind(dir.socket())?;
        if !self.claim_gpus(&record)? {
            return Err(StartError::GpuTaken);
        }
        crash_point::reach("launch:gpus-claimed");
        let config = ExecutorConfig {
            attempt: launch.id,
            gpus: gpus.to_vec(),
            plan,
            image,
            launch_timeout: self.launch_timeout,
            max_writable_bytes: self.max_writable_bytes,
            output_cap: self.output_cap,
            ends_with_agent: self.tasks_end_with_agent,
        };
        Ok(PreparedLaunch { path, record, dir, listener, config, executor })
    }

    /// Replaces an executor that died before it read its config, as when its spawner was killed.
    /// Returns `None` if it had got further than that, or if its GPUs are now taken.
    pub fn restart_executor(&self, attempt: AttemptId) -> io::Result<Option<NewExecutor>> {
        let path = self.storage.dir(AttemptDir::Live, attempt);
        let Some(config) = if_present(ExecutorConfig::read(&path))? else { return Ok(None) };
        let record = self.storage.read_record(attempt)?;
        fs_err::remove_file(path.join(spool::SOCKET))?;
        let dir = OpenDir::open(&path)?;
        let listener = UnixListener::bind(dir.socket())?;
        // The claims were stale while nothing listened, so another agent may have taken them.
        if !self.claim_gpus(&record)? {
            return Ok(None);
        }
        self.processes().containerizer.restore_scope()?;
        let exit_channel = self.fork_executor(attempt, config.image.is_some())?.start(listener)?;
        Ok(Some(NewExecutor { record, dir, exit_channel }))
    }

    /// Returns false if another agent has claimed one of them.
    pub fn claim_gpus(
        &self,
        AttemptRecord { report, cgroups }: &AttemptRecord,
    ) -> io::Result<bool> {
        let claim = Claim {
            attempt: report.id,
            user: report.user.name.clone(),
            dir: self.storage.dir(AttemptDir::Live, report.id),
            cgroups: cgroups.clone(),
            is_share: report.share_group.is_some(),
        };
        self.claims.take(&report.gpus, &claim)
    }

    /// Removes the directory and the claims of an attempt whose executor never started anything.
    pub fn discard(&self, attempt: AttemptId, gpus: &[String]) {
        let dir = self.storage.dir(AttemptDir::Live, attempt);
        let removed = if_present(fs_err::remove_dir_all(dir));
        // Claims that cannot be removed are stale by now, and keep no GPU from being granted.
        if let Err(error) = self.claims.release(gpus, attempt).and(removed) {
            tracing::warn!("cannot tidy up after the attempt {attempt}: {error}");
        }
    }

    pub fn test_containerizer(&self) -> io::Result<()> {
        self.processes().containerizer.self_test()?;
        Ok(scratch::self_test(&self.scratch_dir)?)
    }

    fn why_refused(&self, launch: &Launch) -> Option<&'static str> {
        if !launch.spec.nested {
            None
        } else if !self.allows_nested {
            Some(
                "this agent does not allow --nested\n  help: an operator can give it --allow-nested",
            )
        } else {
            // Root owns the cgroup files, so it could mount them again and lift its own limits.
            (launch.user.uid == 0)
                .then_some("--nested is not for root\n  help: run it as another user")
        }
    }

    fn plan(&self, launch: &Launch, gpus: &[String], inventory: &Inventory) -> io::Result<Plan> {
        let nodes = inventory.nodes(gpus).map_err(io::Error::other)?;
        let address_of = |uuid: &String| inventory.physical_gpu_of(uuid)?.bus_id.clone();
        let gpu_addresses: Vec<String> = gpus.iter().filter_map(address_of).collect();
        let request = Request {
            gpu_addresses: &gpu_addresses,
            cpusets: &self.cpusets,
            agent_name: &self.agent_name,
            launch,
            gpus,
            nodes: &nodes,
            driver: inventory.driver(),
        };
        let mut processes = self.processes();
        processes.containerizer.restore_scope()?;
        Ok(processes.containerizer.plan(&request))
    }

    fn fork_executor(&self, attempt: AttemptId, has_image: bool) -> io::Result<IdleExecutor> {
        let dir = self.storage.dir(AttemptDir::Live, attempt);
        let mut processes = self.processes();
        let Processes { spawner, image_spawner, containerizer } = &mut *processes;
        let spawner = if has_image { image_spawner } else { spawner };
        let executor = spawner.fork_executor(&dir, &containerizer.executor_cgroups());
        executor.map_err(|error| io::Error::other(format!("cannot start an executor: {error}")))
    }

    fn processes(&self) -> MutexGuard<'_, Processes> {
        self.processes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PreparedLaunch {
    pub fn start(self, is_cancelled: &AtomicBool) -> Result<NewExecutor, StartError> {
        let Self { path, record, dir, listener, config, executor } = self;
        config.write(&path)?;
        crash_point::reach("launch:config-written");
        // A task that was killed while the steps above were slow must not run after all.
        if is_cancelled.load(Ordering::Relaxed) {
            return Err(StartError::Cancelled);
        }
        // The agent makes the log, because an executor that failed to would have nowhere to say so.
        fs_err::File::create(path.join(spool::LOG))?;
        let exit_channel = executor.start(listener)?;
        crash_point::reach("launch:executor-started");
        Ok(NewExecutor { record, dir, exit_channel })
    }
}
