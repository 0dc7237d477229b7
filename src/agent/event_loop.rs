//! The agent's main loop: passes each event to the state machine, or to the part that it concerns.

use std::{io, pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc::UnboundedReceiver, oneshot},
    task::JoinSet,
    time::{Interval, MissedTickBehavior, interval, timeout},
};

use super::{
    config::Config,
    event::Event,
    gpus::readings::GpuEvent,
    image_cache::ImageCache,
    image_fetches::ImageFetches,
    links::{master::MasterLink, user_socket::UserSocket},
    real_host::RealHost,
    resources,
    sampling::Sampler,
    state_machine::{Completion, Host, StateMachine},
    tasks::{executor_exit::ExecutorExit, retention},
};
use crate::{
    gpu::nvml::SampleScope,
    model::{AgentInfo, AgentMessage, AttemptId, FetchState, Kill, MasterMessage, Reason, Update},
    os::crash_point,
    rpc::Route,
};

/// How often the agent looks for what sends no event: a claim's end, and the progress of a pull.
const TICK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stopping agent waits for its blocking pools. To cut their work short is as safe as a
/// crash, so this can be far below the 90 seconds after which systemd kills a service.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Agent {
    pub(super) config: Config,
    pub(super) machine: StateMachine<RealHost>,
    pub(super) events: UnboundedReceiver<Event>,
    pub(super) sampler: Sampler,
    pub(super) image_cache: ImageCache,
    pub(super) fetches: ImageFetches,
    /// Makes the link to the master begin a new session.
    pub(super) register_anew: Arc<Notify>,
    pub(super) is_draining: bool,
    /// Bound at the start, and served once the agent runs.
    pub(super) user_socket: Option<UserSocket>,
}

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(
        "an operator removed this agent from the cluster, so it has ended its tasks\n  \
         help: start it again, with a new token if it had one, and it joins as a new agent"
    )]
    Removed,
    #[error("this agent cannot join: {0}")]
    CannotJoin(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Agent {
    /// Serves until `stop`. `registered` is told when the master first accepts the agent.
    pub async fn run(
        mut self,
        stop: impl Future<Output = ()>,
        registered: oneshot::Sender<()>,
    ) -> Result<(), RunError> {
        let result = self.serve(stop, registered).await;
        let host = &self.machine.host;
        if timeout(SHUTDOWN_TIMEOUT, host.until_pools_idle()).await.is_err() {
            tracing::warn!("stopping with work on files or cgroups unfinished");
        }
        if matches!(result, Err(RunError::Removed)) {
            host.storage.remove_identity()?;
        }
        result
    }

    async fn serve(
        &mut self,
        stop: impl Future<Output = ()>,
        registered: oneshot::Sender<()>,
    ) -> Result<(), RunError> {
        let mut background = self.spawn_background_tasks();
        let mut ticks = interval_without_bursts(TICK_INTERVAL);
        let mut samples = interval_without_bursts(self.config.sample_interval);
        let mut stop = pin!(stop);
        let mut registered = Some(registered);
        let mut is_stopping = false;
        let mut result = Ok(());
        while !self.machine.has_left() {
            tokio::select! {
                Some(event) = self.events.recv() => {
                    match &event {
                        Event::CannotJoin(why) => return Err(RunError::CannotJoin(why.clone())),
                        Event::Master(MasterMessage::Registered { .. }) => {
                            tracing::info!("registered with the master");
                            if let Some(waiter) = registered.take() {
                                waiter.send(()).ok();
                            }
                        }
                        Event::Master(MasterMessage::Refused { removed: true, .. }) => {
                            tracing::warn!("an operator has removed this agent; ending its tasks");
                            background.abort_all();
                            result = Err(RunError::Removed);
                        }
                        _ => {}
                    }
                    self.on_event(event);
                    let is_drained = self.is_draining && self.machine.is_idle();
                    self.machine.host.gpus.health.set_paused(is_drained);
                }
                () = self.machine.host.gpus.health.until_quarantine_stored(),
                    if !self.machine.host.delayed.is_empty() => self.machine.host.send_delayed(),
                _ = samples.tick() => self.sampler.on_sample_due(&mut self.machine),
                _ = ticks.tick() => self.on_tick(),
                () = &mut stop, if !is_stopping => {
                    if !self.config.tasks_end_with_agent {
                        return Ok(());
                    }
                    is_stopping = true;
                    background.abort_all();
                    let kill = Kill { reason: Reason::KilledByUser, grace: Some(Duration::ZERO) };
                    self.machine.leave(kill);
                }
            }
        }
        self.machine.host.tasks.until_executors_exit().await;
        result
    }

    /// They end when the set is dropped.
    fn spawn_background_tasks(&mut self) -> JoinSet<()> {
        let RealHost { storage, events, tasks, .. } = &self.machine.host;
        let route = Route {
            address: self.config.master.clone(),
            credentials: storage.credentials(),
            master_uid: Some(self.config.master_uid),
        };
        let link = MasterLink {
            route: route.clone(),
            user_socket: self.user_socket.as_ref().map(|socket| socket.path.clone()),
            storage: storage.clone(),
            cache: self.image_cache.clone(),
            events: events.clone(),
            register_anew: self.register_anew.clone(),
        };
        let mut background = JoinSet::new();
        background.spawn(link.run(self.config.token.clone(), self.machine.info().clone()));
        if let Some(socket) = self.user_socket.take() {
            background.spawn(socket.serve(route));
        }
        background.spawn(retention::expire_output(
            storage.clone(),
            self.config.keep_output,
            events.clone(),
        ));
        background.spawn(self.image_cache.clone().maintain(events.clone()));
        background.spawn(tasks.hooks.clone().check_periodically());
        background.spawn(retention::expire_scratch(self.config.containers.scratch_dir.clone()));
        background
    }

    fn on_tick(&mut self) {
        self.machine.on_tick();
        self.machine.host.scan_claims();
        self.sampler.read_launches(&self.machine.host);
        report(&mut self.machine, self.fetches.on_tick());
    }

    fn on_event(&mut self, event: Event) {
        let machine = &mut self.machine;
        match event {
            Event::Connected(outbox) => {
                machine.host.master = Some(outbox);
                machine.on_connected();
            }
            Event::Disconnected => {
                machine.host.master = None;
                machine.on_disconnected();
            }
            // `serve` has returned.
            Event::CannotJoin(_) => {}
            Event::Master(MasterMessage::Drain(is_draining)) => self.is_draining = is_draining,
            Event::Master(MasterMessage::ResumeGpu(uuid)) => {
                machine.host.gpus.health.lift_quarantine(&uuid);
                machine.on_tick();
            }
            Event::Master(MasterMessage::QuarantineGpu { uuid, reason }) => {
                machine.host.gpus.health.quarantine_gpu(&uuid, &reason);
                machine.on_tick();
            }
            Event::Master(MasterMessage::FetchImage(order)) => {
                report(machine, self.fetches.begin(*order))
            }
            Event::Master(MasterMessage::BadFetch { id, problem }) => {
                report(machine, [AgentMessage::FetchReport(id, FetchState::Failed(problem))])
            }
            Event::Master(MasterMessage::CancelFetch(id)) => self.fetches.cancel(id),
            Event::Master(mut message) => {
                let mut cache_report = None;
                if let MasterMessage::Registered {
                    requeues_host_faults,
                    fetches_images,
                    term,
                    ..
                } = &mut message
                {
                    // `run --local` has no other host, and must fail rather than wait for this one.
                    *requeues_host_faults &= !self.config.tasks_end_with_agent;
                    cache_report = self.fetches.on_registered(fetches_images.then(|| term.clone()));
                }
                machine.on_order(message);
                report(machine, cache_report);
            }

            Event::LaunchFinished(attempt, result) => {
                let result = machine.host.tasks.on_launch_finished(attempt, result);
                machine.on_completion(Completion::Started(attempt, result));
            }
            Event::Update(update) => self.on_update(update),
            Event::ExecutorGone(attempt) => machine.host.tasks.inspect_executor_exit(attempt),
            Event::ExecutorExitInspected(attempt, exit) => self.on_executor_exit(attempt, exit),
            Event::TornDown(attempt) => {
                let RealHost { gpus, tasks, .. } = &mut machine.host;
                gpus.health.forget_processes_of(attempt, tasks.gpus_of(attempt));
                tasks.on_torn_down(attempt);
                machine.on_completion(Completion::TornDown(attempt));
            }
            Event::HookFailed(problem) => machine.on_host_fault(&problem),
            Event::Completed(completion) => machine.on_completion(completion),
            Event::Expired(attempts) => machine.on_expired(&attempts),

            Event::FetchEnded(id) => {
                self.image_cache.on_changed();
                report(machine, self.fetches.report(id));
            }
            Event::ImageCacheListed(images) => {
                report(machine, self.fetches.on_cache_listed(images))
            }

            Event::Gpu(event) => self.on_gpu_event(event),
            Event::ClaimsScanned(scan) => {
                if machine.host.gpus.claims.on_scan_finished(scan) {
                    machine.on_tick();
                }
            }
            Event::UsageRead(usage) => self.sampler.on_usage_read(machine, usage),
            Event::LaunchesRead(progress) => self.sampler.on_launches_read(machine, progress),
        }
    }

    fn on_update(&mut self, update: Update) {
        crash_point::reach(format_args!("heard:{}", update.state));
        self.machine.host.tasks.on_update(&update);
        self.machine.on_update(update);
    }

    fn on_executor_exit(&mut self, attempt: AttemptId, exit: ExecutorExit) {
        match exit {
            ExecutorExit::Restarted(executor) => self.machine.host.tasks.on_restarted(*executor),
            ExecutorExit::Final { journal, last_log_line } => {
                if journal.is_empty() && self.machine.host.tasks.has_had_no_update(attempt) {
                    return self
                        .machine
                        .on_executor_failed_to_start(attempt, last_log_line.as_deref());
                }
                for update in journal {
                    self.on_update(update);
                }
                self.machine.on_executor_gone(attempt, last_log_line.as_deref());
            }
            ExecutorExit::JournalDamaged(damage) => {
                self.machine.host.tasks.mark_damaged(attempt);
                self.machine.on_executor_gone(attempt, Some(&damage));
            }
        }
    }

    fn on_gpu_event(&mut self, event: GpuEvent) {
        let health = &mut self.machine.host.gpus.health;
        match event {
            // It was on its way when the driver was closed.
            _ if health.is_paused() => return,
            GpuEvent::Sampled(scope, readings) => {
                health.on_readings(readings);
                let is_complete = scope == SampleScope::All;
                self.machine.on_completion(Completion::GpusSampled(scope));
                if is_complete {
                    self.sampler.on_gpus_sampled(&mut self.machine);
                }
                return;
            }
            GpuEvent::Listed(listing, readings) => {
                health.on_listed(*listing, readings);
                self.on_inventory_changed();
            }
            GpuEvent::Down(failure) => {
                health.on_driver_down(failure);
                self.on_inventory_changed();
            }
            GpuEvent::Xid(xid) => {
                if let Some(error) = health.on_xid(xid) {
                    self.machine.on_task_gpu_error(&error.gpus, &error.note);
                }
            }
        }
        self.machine.on_tick();
    }

    /// Only a registration lists the agent's GPUs, so a change in them takes a new session.
    fn on_inventory_changed(&mut self) {
        let gpus = &self.machine.host.gpus;
        gpus.update_fence();
        let inventory = gpus.health.inventory();
        let info = AgentInfo {
            resources: resources::with_gpus(self.config.resources.clone(), inventory),
            gpus: inventory.units().cloned().collect(),
            gpu_problem: gpus.health.problem(),
            ..self.machine.info().clone()
        };
        if self.machine.set_info(info, inventory.topology.clone()) {
            self.machine.host.master = None;
            self.register_anew.notify_one();
        }
    }
}

/// Drops the messages unless the agent is registered. The next session begins with what they say.
fn report(machine: &mut StateMachine<RealHost>, messages: impl IntoIterator<Item = AgentMessage>) {
    if machine.is_registered() {
        messages.into_iter().for_each(|message| machine.host.send(message));
    }
}

/// After a pause, such as a SIGSTOP, it ticks once and not once for each period that it missed.
fn interval_without_bursts(period: Duration) -> Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
