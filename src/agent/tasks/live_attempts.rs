//! Keeps the table of live attempts, and carries out what the state machine decides for them.
//!
//! This runs on the event loop's thread and touches no file. Orders go straight to an executor's
//! link, so a kill needs no other thread. All else is a job on one of three blocking pools.

use std::{
    collections::BTreeMap,
    future::ready,
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    task::JoinSet,
};
use tracing::field::display;

use super::{
    executor_exit,
    hooked_launch::HookedLaunch,
    launch::{Launcher, NewExecutor},
    local_user, self_test, teardown,
    usage_meter::UsageMeter,
};
use crate::{
    agent::hooks::Hooks,
    agent::{
        blocking_pool::BlockingPool,
        event::Event,
        gpus::claim_cache::ClaimScan,
        links,
        state_machine::{Completion, StartError},
        storage::{AttemptDir, AttemptRecord},
    },
    containerizer::{Cgroups, Channel},
    gpu::Inventory,
    model::{AttemptId, AttemptReport, Kill, Launch, TaskState, Update},
    os::crash_point,
    rpc::{
        self, Backoff,
        pb::{self, executor_order::Kind},
    },
    spool::OpenDir,
};

/// Launches take turns at the claims and at the spawner, so more threads would not be faster.
const LAUNCH_THREADS: usize = 4;
/// A teardown keeps its thread while a process is stuck in the driver, and that can happen to every
/// task of a host at once.
const TEARDOWN_THREADS: usize = 128;
const RECORD_THREADS: usize = 8;

pub struct TaskRunner {
    /// The attempts that have, or had, an executor, until they are archived.
    pub live: BTreeMap<AttemptId, LiveAttempt>,
    launching: BTreeMap<AttemptId, PendingLaunch>,
    /// A link to each executor, until that has exited.
    links: JoinSet<()>,
    launcher: Arc<Launcher>,
    pub hooks: Arc<Hooks>,
    /// The cgroup that holds this agent's tasks.
    parent_cgroups: Cgroups,
    launch_pool: BlockingPool,
    teardown_pool: BlockingPool,
    /// For reading and writing journals, and for archiving.
    record_pool: BlockingPool,
    self_test_pool: BlockingPool,
    events: UnboundedSender<Event>,
}

pub struct LiveAttempt {
    report: AttemptReport,
    pub cgroups: Cgroups,
    pub gpus: Vec<String>,
    /// Whether it has only a share of its GPU.
    pub is_share: bool,
    pub meter: UsageMeter,
    /// True until its command runs. It may be pulling an image meanwhile.
    pub is_starting: bool,
    /// Its executor has yet to say anything, and so has started nothing.
    has_had_no_update: bool,
    pub has_ended: bool,
    /// Its cgroups and claims are gone, so another agent may claim its GPUs.
    is_torn_down: bool,
    orders: UnboundedSender<pb::ExecutorOrder>,
    /// These two are given again to an executor that replaces this one.
    last_kill: Option<Kill>,
    new_time_limit: Option<Duration>,
    /// Whether its executor may be replaced if it dies before doing anything. That is done only
    /// once, and only by the agent that wrote its config, since that file has no version.
    may_restart: bool,
    /// Whether one of its files could not be read. Its directory is then kept as it is.
    is_damaged: bool,
}

struct PendingLaunch {
    gpus: Vec<String>,
    is_cancelled: Arc<AtomicBool>,
}

impl TaskRunner {
    pub fn new(
        launcher: Launcher,
        hooks: Hooks,
        parent_cgroups: Cgroups,
        events: UnboundedSender<Event>,
    ) -> Self {
        Self {
            live: BTreeMap::new(),
            launching: BTreeMap::new(),
            links: JoinSet::new(),
            launcher: Arc::new(launcher),
            hooks: Arc::new(hooks),
            parent_cgroups,
            launch_pool: BlockingPool::new(LAUNCH_THREADS),
            teardown_pool: BlockingPool::new(TEARDOWN_THREADS),
            record_pool: BlockingPool::new(RECORD_THREADS),
            self_test_pool: BlockingPool::new(1),
            events,
        }
    }

    /// Its methods block, so only startup may call them directly.
    pub fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    /// The live attempts that have not ended.
    pub fn running(&self) -> impl Iterator<Item = (AttemptId, &LiveAttempt)> {
        self.live.iter().filter(|(_, live)| !live.has_ended).map(|(id, live)| (*id, live))
    }

    pub fn gpus_of(&self, attempt: AttemptId) -> &[String] {
        self.live.get(&attempt).map_or(&[], |live| &live.gpus)
    }

    /// Whether an attempt of this agent may have a claim on the GPU.
    pub fn uses_gpu(&self, gpu: &String) -> bool {
        self.live.values().any(|live| !live.is_torn_down && live.gpus.contains(gpu))
            || self.launching.values().any(|launch| launch.gpus.contains(gpu))
    }

    /// The whole launch is one job, so it costs one hand-off to another thread and one back.
    /// `claim_scan` runs at the end of that job, and does not delay a launch that succeeds.
    pub fn launch(
        &mut self,
        launch: &Launch,
        gpus: &[String],
        inventory: Arc<Inventory>,
        mut claim_scan: Option<ClaimScan>,
    ) {
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let pending = PendingLaunch { gpus: gpus.to_vec(), is_cancelled: is_cancelled.clone() };
        self.launching.insert(launch.id, pending);
        let mut launch = launch.clone();
        let (attempt, gpus) = (launch.id, gpus.to_vec());
        let (launcher, events, claimed) =
            (self.launcher.clone(), self.events.clone(), gpus.clone());
        let finish = move |result: Result<NewExecutor, StartError>| {
            let send_scan = |scan: ClaimScan| {
                events.send(Event::ClaimsScanned(scan.run(&launcher.claims))).ok();
            };
            // The state machine must know which GPUs are taken before it chooses again.
            if matches!(result, Err(StartError::GpuTaken))
                && let Some(mut scan) = claim_scan.take()
            {
                scan.include(claimed);
                send_scan(scan);
            }
            events.send(Event::LaunchFinished(attempt, result)).ok();
            if let Some(scan) = claim_scan {
                send_scan(scan);
            }
        };
        let (launcher, pool, hooks) =
            (self.launcher.clone(), self.launch_pool.clone(), self.hooks.clone());
        let events = self.events.clone();
        let checks_user = launch.checks_user;
        let start = move |launch: Launch| {
            if !hooks.is_any_set() {
                return pool.spawn(move || {
                    finish(launcher.launch(&launch, &gpus, &inventory, &is_cancelled))
                });
            }
            let hooked =
                HookedLaunch { launcher, pool: pool.clone(), hooks, gpus, inventory, is_cancelled };
            tokio::spawn(async move {
                let result = hooked.run(launch).await;
                pool.spawn(move || finish(result));
            });
        };
        if !checks_user {
            return start(launch);
        }
        tokio::spawn(async move {
            match local_user::find(&launch.user).await {
                Ok(user) => {
                    launch.user = user;
                    start(launch);
                }
                Err(error) => {
                    let problem = format!("this host {error}");
                    let error = if error.is_outage() {
                        StartError::HostFault(problem)
                    } else {
                        StartError::Refused(problem)
                    };
                    events.send(Event::LaunchFinished(attempt, Err(error))).ok();
                }
            }
        });
    }

    pub fn cancel_launch(&self, attempt: AttemptId) {
        if let Some(launch) = self.launching.get(&attempt) {
            launch.is_cancelled.store(true, Ordering::Relaxed);
        }
    }

    pub fn on_launch_finished(
        &mut self,
        attempt: AttemptId,
        result: Result<NewExecutor, StartError>,
    ) -> Result<(), StartError> {
        self.launching.remove(&attempt);
        let NewExecutor { record, dir, exit_channel } = result?;
        let report = &record.report;
        tracing::info!(task = %report.task, user = report.user.name, %attempt, gpus = ?report.gpus, "starting");
        self.attach(record, ready(Some(dir)), Some(exit_channel)).may_restart = true;
        Ok(())
    }

    /// Takes over the executor of an earlier agent. Blocks, and is for startup.
    pub fn adopt(
        &mut self,
        record: AttemptRecord,
        path: PathBuf,
        is_damaged: bool,
        has_updates: bool,
    ) {
        // It is opened now if it can be, since it is renamed once the attempt has ended.
        let opened = OpenDir::open(&path);
        let pool = self.record_pool.clone();
        let dir = retry_open(opened, path, pool);
        let live = self.attach(record, dir, None);
        live.is_damaged = is_damaged;
        live.has_had_no_update = !has_updates && !is_damaged;
    }

    /// Adds the attempt to the table, and opens a link to its executor.
    fn attach(
        &mut self,
        AttemptRecord { report, cgroups }: AttemptRecord,
        dir: impl Future<Output = Option<OpenDir>> + Send + 'static,
        exit_channel: Option<Channel>,
    ) -> &mut LiveAttempt {
        // Reap the links that have ended.
        while self.links.try_join_next().is_some() {}
        let (orders, receiver) = unbounded_channel();
        let events = self.events.clone();
        self.links.spawn(async move {
            match dir.await {
                Some(dir) => {
                    links::executor::run(report.id, dir, exit_channel, receiver, events).await
                }
                None => _ = events.send(Event::ExecutorGone(report.id)),
            }
        });
        let live = LiveAttempt {
            report: report.clone(),
            cgroups,
            gpus: report.gpus,
            is_share: report.share_group.is_some(),
            meter: UsageMeter::default(),
            is_starting: true,
            has_had_no_update: true,
            has_ended: false,
            is_torn_down: false,
            orders,
            last_kill: None,
            new_time_limit: None,
            may_restart: false,
            is_damaged: false,
        };
        self.live.entry(report.id).insert_entry(live).into_mut()
    }

    pub fn on_update(&mut self, update: &Update) {
        if let Some(live) = self.live.get_mut(&update.attempt) {
            live.is_starting = update.state == TaskState::Starting;
            live.may_restart = false;
            live.has_had_no_update = false;
        }
    }

    pub fn has_had_no_update(&self, attempt: AttemptId) -> bool {
        self.live.get(&attempt).is_some_and(|live| live.has_had_no_update)
    }

    pub fn self_test(&self, inventory: Arc<Inventory>) {
        let test = self_test::run(self.launcher.clone(), inventory, self.self_test_pool.clone());
        let events = self.events.clone();
        let hooks = self.hooks.clone();
        tokio::spawn(async move {
            let result = test.await.and(hooks.health().await);
            events.send(Event::Completed(Completion::SelfTested(result))).ok();
        });
    }

    pub fn kill(&mut self, attempt: AttemptId, kill: Kill) {
        if let Some(live) = self.live.get_mut(&attempt) {
            live.last_kill = Some(kill);
            live.send_order(Kind::Kill((attempt, kill).into()));
        }
    }

    pub fn set_time_limit(&mut self, attempt: AttemptId, limit: Duration) {
        // The master repeats it in each session, and the link keeps every order that it has sent.
        if let Some(live) = self.live.get_mut(&attempt)
            && live.new_time_limit.replace(limit) != Some(limit)
        {
            live.send_order(Kind::SetTimeLimit((attempt, limit).into()));
        }
    }

    pub fn inspect_executor_exit(&self, attempt: AttemptId) {
        // An executor normally exits after its attempt has been archived.
        let Some(live) = self.live.get(&attempt) else { return };
        let may_restart = live.may_restart;
        let pool = if may_restart { &self.launch_pool } else { &self.record_pool };
        self.spawn(pool, move |launcher| {
            let exit = executor_exit::inspect(launcher, attempt, may_restart);
            Event::ExecutorExitInspected(attempt, exit)
        });
    }

    pub fn on_restarted(&mut self, NewExecutor { record, dir, exit_channel }: NewExecutor) {
        let attempt = record.report.id;
        tracing::warn!("started the executor of {attempt} again");
        let last_kill = self.live.get(&attempt).and_then(|live| live.last_kill);
        let new_time_limit = self.live.get(&attempt).and_then(|live| live.new_time_limit);
        self.attach(record, ready(Some(dir)), Some(exit_channel));
        if let Some(limit) = new_time_limit {
            self.set_time_limit(attempt, limit);
        }
        if let Some(kill) = last_kill {
            self.kill(attempt, kill);
        }
    }

    pub fn mark_damaged(&mut self, attempt: AttemptId) {
        if let Some(live) = self.live.get_mut(&attempt) {
            live.is_damaged = true;
        }
    }

    pub fn record_end(&self, update: &Update) {
        let attempt = update.attempt;
        let recorded = Event::Completed(Completion::EndRecorded(attempt));
        let dir = match self.live.get(&attempt) {
            Some(live) if live.is_damaged => {
                self.events.send(recorded).ok();
                return;
            }
            Some(_) => AttemptDir::Live,
            None => AttemptDir::Ended,
        };
        let update = update.clone();
        self.spawn(&self.record_pool, move |launcher| {
            // The end is reported even so, or a full disk would keep the task from ever ending.
            if let Err(error) = launcher.storage.append_update(dir, &update) {
                tracing::warn!("cannot record the end of the attempt {attempt}: {error}");
            }
            recorded
        });
    }

    pub fn tear_down(&mut self, attempt: AttemptId) {
        let Some(live) = self.live.get_mut(&attempt) else { return };
        live.has_ended = true;
        let cgroups = live.cgroups.clone();
        let gpus = live.gpus.clone();
        let claims = self.launcher.claims.clone();
        let cpusets = self.launcher.cpusets.clone();
        let events = self.events.clone();
        crash_point::reach("teardown:end-heard");
        let before_epilog = self.hooks.has_epilog().then(|| (cgroups.clone(), live.report.clone()));
        // The job does not hold the launcher, so that one that is stuck lets the spawners exit.
        let job = move || {
            teardown::tear_down(attempt, &cgroups, &gpus, &claims, &cpusets);
            events.send(Event::TornDown(attempt)).ok();
        };
        let Some((cgroups, report)) = before_epilog else { return self.teardown_pool.spawn(job) };
        let (pool, hooks) = (self.teardown_pool.clone(), self.hooks.clone());
        // The epilog runs when the task's processes are gone, and its GPUs are still claimed.
        tokio::spawn(async move {
            let destroy = move || {
                teardown::destroy_cgroups(&cgroups);
                Ok(())
            };
            pool.run(destroy).await.ok();
            hooks.epilog(&report).await;
            pool.spawn(job);
        });
    }

    pub fn on_torn_down(&mut self, attempt: AttemptId) {
        if let Some(live) = self.live.get_mut(&attempt) {
            live.is_torn_down = true;
        }
    }

    /// Removes cgroups that belong to no attempt, and then `retired_parent` if that is empty.
    pub fn destroy_ownerless(&self, ownerless: Vec<Cgroups>, retired_parent: Option<Cgroups>) {
        if ownerless.is_empty() && retired_parent.is_none() {
            return;
        }
        self.teardown_pool.spawn(move || {
            ownerless.iter().for_each(teardown::destroy_cgroups);
            if let Some(parent) = retired_parent {
                parent.remove_if_unused();
            }
        });
    }

    pub fn archive(&mut self, last: &Update) {
        crash_point::reach("teardown:acknowledged");
        let attempt = last.attempt;
        let live = self.live.remove(&attempt);
        let task = live.as_ref().map(|live| display(live.report.task));
        let reason = last.outcome.reason.map(display);
        tracing::info!(task, %attempt, state = %last.state, reason, "ended");
        // An attempt that never started was recorded among the ended ones.
        let Some(live) = live else { return };
        live.send_order(Kind::Acknowledge(rpc::acknowledgement(attempt, last.uuid)));
        let dir = if live.is_damaged { AttemptDir::Damaged } else { AttemptDir::Ended };
        // An earlier agent may have kept its tasks under another cgroup.
        let retired_parent = Some(live.cgroups.parent()).filter(|its| *its != self.parent_cgroups);
        let storage = self.launcher.storage.clone();
        self.record_pool.spawn(move || {
            if let Err(error) = storage.archive(attempt, dir) {
                tracing::warn!("cannot archive the attempt {attempt}: {error}");
            }
            crash_point::reach("teardown:archived");
            if let Some(parent) = retired_parent {
                parent.remove_if_unused();
            }
        });
    }

    pub fn recall(&self, attempt: AttemptId) {
        self.spawn(&self.record_pool, move |launcher| {
            let journal = launcher.storage.read_archived_journal(attempt);
            let updates =
                journal.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default();
            Event::Completed(Completion::Recalled(attempt, updates))
        });
    }

    /// Runs `job` on `pool`, and sends its result to the event loop.
    fn spawn(&self, pool: &BlockingPool, job: impl FnOnce(&Launcher) -> Event + Send + 'static) {
        let launcher = self.launcher.clone();
        let events = self.events.clone();
        pool.spawn(move || {
            events.send(job(&launcher)).ok();
        });
    }

    pub async fn until_executors_exit(&mut self) {
        while self.links.join_next().await.is_some() {}
    }

    pub async fn until_pools_idle(&self) {
        for pool in
            [&self.launch_pool, &self.record_pool, &self.teardown_pool, &self.self_test_pool]
        {
            pool.until_idle().await;
        }
    }
}

/// An executor whose directory cannot be opened may be alive, so only a missing one gives `None`.
async fn retry_open(
    mut opened: io::Result<OpenDir>,
    path: PathBuf,
    pool: BlockingPool,
) -> Option<OpenDir> {
    if let Err(error) = &opened {
        tracing::warn!("cannot open {} yet: {error}", path.display());
    }
    let mut backoff = Backoff::default();
    while opened.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
        backoff.pause().await;
        let path = path.clone();
        opened = pool.run(move || OpenDir::open(&path)).await;
    }
    opened.ok()
}

impl LiveAttempt {
    /// The order is dropped if the executor is gone.
    fn send_order(&self, kind: Kind) {
        self.orders.send(pb::ExecutorOrder { kind: Some(kind) }).ok();
    }
}

impl Drop for TaskRunner {
    fn drop(&mut self) {
        // The executor of an attempt that has not ended may be about to make its cgroup there.
        if self.launching.is_empty() && self.running().next().is_none() {
            self.parent_cgroups.remove_if_unused();
        }
    }
}
