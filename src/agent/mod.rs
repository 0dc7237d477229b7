//! The agent: owns one host's GPUs, and starts an executor for each task that the master sends.

mod event;
mod gpus;
mod images;
mod links;
mod orphan_cleanup;
mod real_host;
mod sampling;
mod startup;
pub mod state_machine;
mod storage;
mod tasks;

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc::UnboundedReceiver, oneshot},
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};

pub use self::orphan_cleanup::clean_up_orphans;
use self::{
    event::Event,
    links::master::MasterLink,
    real_host::RealHost,
    state_machine::StateMachine,
    storage::{AttemptDir, Identity},
    tasks::{recovery, retention},
};
use crate::{
    containerizer, gpu, image,
    model::{AttemptId, Kill, MasterMessage, Reason, Resources, TaskState, Update},
    os::crash_point,
    rpc::{Address, Route, Token},
    spool::{OpenDir, journal},
};

const TICK: Duration = Duration::from_secs(1);

pub struct Config {
    pub name: String,
    pub state_dir: PathBuf,
    pub master: Address,
    pub token: Option<Token>,
    pub master_uid: u32,
    pub advertise: Option<String>,
    pub resources: Resources,
    pub gpus: gpu::Config,
    pub xid_rules: Vec<gpu::XidRule>,
    pub sample_interval: Duration,
    pub containers: containerizer::Config,
    pub images: image::Config,
    /// Cgroups that are denied the managed GPUs.
    pub fences: Vec<PathBuf>,
    /// Bytes stored of each stream of each attempt.
    pub output_cap: u64,
    pub keep_output: Duration,
    /// As under `run --local`. A daemon's tasks outlive it.
    pub tasks_end_with_agent: bool,
}

pub struct Agent {
    config: Config,
    machine: StateMachine<RealHost>,
    fences: containerizer::Fences,
    events: UnboundedReceiver<Event>,
    news: Option<UnboundedReceiver<gpu::nvml::NvmlEvent>>,
    /// Has the link to the master begin a new session.
    register_anew: Arc<Notify>,
    /// By UUID.
    idle: BTreeMap<String, tasks::usage_meter::Idleness>,
    is_sample_due: bool,
    is_draining: bool,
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
    /// Serves until `stop`. `registered` is told when the master has first accepted the agent.
    pub async fn run(
        mut self,
        stop: impl Future<Output = ()>,
        registered: oneshot::Sender<()>,
    ) -> Result<(), RunError> {
        let RealHost { storage, events, .. } = &self.machine.host;
        let (address, master_uid) = (self.config.master.clone(), Some(self.config.master_uid));
        let route = Route { address, credentials: storage.credentials(), master_uid };
        let link = MasterLink {
            route,
            storage: storage.clone(),
            cache: self.config.images.cache.clone(),
            events: events.clone(),
            register_anew: self.register_anew.clone(),
        };
        let mut background = JoinSet::new();
        background.spawn(link.run(self.config.token.clone(), self.machine.info().clone()));
        background.spawn(retention::run(storage.clone(), self.config.keep_output));
        background.spawn(images::keep(self.config.images.cache.clone()));

        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut rounds, mut news) = (interval(self.config.sample_interval), self.news.take());
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut stop, mut is_stopping) = (Box::pin(stop), false);
        let (mut registered, mut is_removed) = (Some(registered), false);
        while !self.machine.has_left() {
            tokio::select! {
                Some(event) = self.events.recv() => {
                    match &event {
                        Event::CannotJoin(why) => return Err(RunError::CannotJoin(why.clone())),
                        Event::Master(MasterMessage::Registered { .. }) => {
                            tracing::info!("registered with the master");
                            registered.take().map(|waiter| waiter.send(()));
                        }
                        Event::Master(MasterMessage::Refused { removed: true, .. }) => {
                            tracing::warn!("an operator has removed this agent; ending its tasks");
                            background.abort_all();
                            is_removed = true;
                        }
                        _ => {}
                    }
                    self.handle(event);
                    let is_drained = self.is_draining && self.machine.is_idle();
                    self.machine.host.care.set_paused(is_drained);
                }
                Some(news) = async { news.as_mut()?.recv().await } => self.hear_of_gpus(news),
                _ = rounds.tick() => self.take_samples(),
                _ = ticks.tick() => {
                    self.machine.tick();
                    self.tell_of_pulls();
                    if let Err(error) = self.fences.renew() {
                        tracing::error!("{error}");
                    }
                }
                () = &mut stop, if !is_stopping => {
                    if !self.config.tasks_end_with_agent {
                        return Ok(());
                    }
                    is_stopping = true;
                    background.abort_all();
                    self.machine.leave(Kill { reason: Reason::KilledByUser, grace: Some(Duration::ZERO) });
                }
            }
        }
        while self.machine.host.links.join_next().await.is_some() {}
        if is_removed {
            self.machine.host.storage.forget_identity()?;
            return Err(RunError::Removed);
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) {
        let machine = &mut self.machine;
        match event {
            Event::Connected(outbox) => {
                machine.host.master = Some(outbox);
                machine.connected();
            }
            Event::Disconnected => {
                machine.host.master = None;
                machine.disconnected();
            }
            Event::CannotJoin(_) => {}
            Event::Master(MasterMessage::Drain(is_draining)) => self.is_draining = is_draining,
            Event::Master(MasterMessage::ResumeGpu(uuid)) => {
                machine.host.care.resume(&uuid);
                machine.tick();
            }
            Event::Master(message) => machine.on_order(message),
            Event::Update(update) => self.on_update(update),
            Event::ExecutorGone(attempt) => self.executor_gone(attempt),
            Event::TornDown(attempt) => {
                // The last survey may still list its processes, which would look like leftovers.
                if let Some(live) = machine.host.live.get(&attempt) {
                    machine.host.care.forget_processes(&live.gpus);
                }
                machine.torn_down(attempt);
            }
        }
    }

    fn on_update(&mut self, update: Update) {
        crash_point::reach(format_args!("heard:{}", update.state));
        if let Some(live) = self.machine.host.live.get_mut(&update.attempt) {
            live.is_starting = update.state == TaskState::Starting;
        }
        self.machine.update(update);
    }

    fn executor_gone(&mut self, attempt: AttemptId) {
        match self.machine.host.start_again(attempt) {
            Ok(true) => return tracing::warn!("started the executor of {attempt} again"),
            Ok(false) => {}
            Err(error) => tracing::warn!("cannot start the executor of {attempt} again: {error}"),
        }
        let dir = self.machine.host.storage.dir(AttemptDir::Live, attempt);
        let Some(live) = self.machine.host.live.get_mut(&attempt) else { return };
        let detail = match journal::read(&dir) {
            Ok(updates) => {
                updates.into_iter().for_each(|update| self.on_update(update));
                recovery::last_words(&dir)
            }
            // We are out of descriptors, and the file is not to blame.
            Err(_) if OpenDir::open(&dir).is_err() && dir.exists() => {
                let events = self.machine.host.events.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(TICK).await;
                    events.send(Event::ExecutorGone(attempt)).ok();
                });
                return;
            }
            Err(damage) => {
                live.is_damaged = true;
                Some(damage.to_string())
            }
        };
        self.machine.executor_gone(attempt, detail.as_deref());
    }
}

/// Lets several agents share a parent cgroup.
fn cgroup_name(identity: &Identity) -> String {
    format!("berth-{}", short_id(identity))
}

fn short_id(identity: &Identity) -> String {
    format!("{:08x}", identity.id.as_fields().0)
}
