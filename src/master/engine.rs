//! The thread that runs the state machine: it takes a batch of calls and agents' messages, commits
//! what they changed in one transaction, and only then answers them and tells the agents.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use tokio::sync::{broadcast, mpsc::UnboundedSender, oneshot, watch};
use tonic::{Code, Status};
use uuid::Uuid;

use super::{
    access::Identity,
    cluster::{Change, Cluster, Effects, Holder, SessionId, Settings, Snapshot},
    notifier::Notifier,
    store::{Store, StoreError},
};
use crate::{
    model::{AgentMessage, Event, ExpiryClock, MasterMessage, Now, Subject, Time},
    os::crash_point,
};

const INPUTS_IN_BATCH: usize = 512;
/// How long an update may wait to share the next commit, since each costs a sync of the disk.
const MAX_DEFERRAL: Duration = Duration::from_millis(10);
/// For clients that follow events. One that is further behind catches up from the store.
const BATCHES_KEPT: usize = 64;

type Answer = Box<dyn FnOnce(Result<(), String>) + Send>;
type Call = Box<dyn FnOnce(&mut Core) -> Option<Answer> + Send>;

enum Input {
    Call(Call),
    AgentMessage(SessionId, AgentMessage),
    Stop,
}

pub struct Core {
    pub cluster: Cluster,
    pub store: Store,
    pub expiry_clock: ExpiryClock,
    sessions: BTreeMap<SessionId, UnboundedSender<MasterMessage>>,
    last_session: SessionId,
    /// For each certified key that has connected. Dropping an entry closes that key's connections.
    revocation_signals: BTreeMap<String, watch::Sender<()>>,
}

/// How the services call the engine.
#[derive(Clone)]
pub struct Handle {
    inputs: mpsc::Sender<Input>,
    events: broadcast::Sender<Arc<[Event]>>,
}

pub struct Engine {
    core: Core,
    inputs: mpsc::Receiver<Input>,
    events: broadcast::Sender<Arc<[Event]>>,
    keep_jobs: Duration,
}

impl Handle {
    /// Answers once what `work` changed is on disk.
    pub async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Core) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.send_and_wait(work, Code::ResourceExhausted).await
    }

    /// For `work` that stores nothing, and so can simply be tried again if its batch is lost.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Core) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.send_and_wait(work, Code::Unavailable).await
    }

    async fn send_and_wait<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Core) -> Result<T, Status> + Send + 'static,
        if_unstored: Code,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.post(Box::new(move |core| {
            let result = work(core);
            Some(Box::new(move |stored| {
                reply.send(stored.map_err(|why| Status::new(if_unstored, why)).and(result)).ok();
            }))
        }));
        answer
            .await
            .map_err(|_| Status::unavailable("the master is stopping, or no longer leads"))?
    }

    /// A call to an engine that has stopped is dropped, which its caller sees.
    fn post(&self, call: Call) {
        self.inputs.send(Input::Call(call)).ok();
    }

    pub async fn open_session(
        &self,
        outbox: UnboundedSender<MasterMessage>,
    ) -> Result<SessionId, Status> {
        self.call(|core| {
            core.last_session += 1;
            core.sessions.insert(core.last_session, outbox);
            Ok(core.last_session)
        })
        .await
    }

    /// For work whose end nobody waits for. Calls that are made later see what it did.
    pub fn post_work(&self, work: impl FnOnce(&mut Core) + Send + 'static) {
        self.post(Box::new(move |core| {
            work(core);
            None
        }));
    }

    /// Drops `work` if the session has been closed meanwhile.
    pub fn in_session(&self, session: SessionId, work: impl FnOnce(&mut Cluster) + Send + 'static) {
        self.post_work(move |core| {
            if core.sessions.contains_key(&session) {
                work(&mut core.cluster);
            }
        });
    }

    /// Who holds that key, and a channel that closes when the key is revoked.
    pub async fn identify(
        &self,
        key: String,
    ) -> Result<(Identity, Option<watch::Receiver<()>>), Status> {
        self.call(move |core| {
            let Some(credential) = core.cluster.credentials().certificates.get(&key) else {
                return Ok((Identity::Revoked, None));
            };
            let holder = credential.holder.clone();
            if core.cluster.is_removed(&holder) {
                return Ok((Identity::RemovedAgent, None));
            }
            let revoked = core.revocation_signals.entry(key.clone()).or_default().subscribe();
            Ok((Identity::Certified { key, holder }, Some(revoked)))
        })
        .await
    }

    pub fn on_agent_message(&self, session: SessionId, message: AgentMessage) {
        self.inputs.send(Input::AgentMessage(session, message)).ok();
    }

    /// Events from now on, each batch once it is stored.
    pub fn subscribe(&self) -> broadcast::Receiver<Arc<[Event]>> {
        self.events.subscribe()
    }

    pub fn stop(&self) {
        self.inputs.send(Input::Stop).ok();
    }
}

impl Engine {
    pub fn new(
        mut store: Store,
        snapshot: Snapshot,
        settings: Settings,
        keep_jobs: Duration,
    ) -> (Self, Handle) {
        let cluster = Cluster::restore(snapshot, settings, Now::read(), Uuid::new_v4().as_u128());
        // A store whose history cannot be read still serves its live jobs.
        let last_end_before = |time| store.last_end_before(time).unwrap_or_default();
        let core = Core {
            expiry_clock: ExpiryClock::new(Now::read(), last_end_before),
            cluster,
            store,
            sessions: BTreeMap::new(),
            last_session: 0,
            revocation_signals: BTreeMap::new(),
        };
        let (sender, inputs) = mpsc::channel();
        let events = broadcast::Sender::new(BATCHES_KEPT);
        let handle = Handle { inputs: sender, events: events.clone() };
        (Self { core, inputs, events, keep_jobs }, handle)
    }

    /// Runs until `Handle::stop`, until this master no longer leads, or the store is unreadable.
    pub fn run(mut self, notifier: Option<&Notifier>) -> Result<(), StoreError> {
        let tick = (self.core.cluster.settings.agent_timeout / 10).min(Duration::from_secs(1));
        let mut next_tick = Instant::now() + tick;
        loop {
            let batch = self.next_batch(next_tick);
            self.core.cluster.set_time(Now::read());
            let mut answers = Vec::new();
            for input in batch {
                match input {
                    Input::Call(call) => answers.extend(call(&mut self.core)),
                    Input::AgentMessage(session, message) => {
                        if self.core.sessions.contains_key(&session) {
                            self.core.cluster.on_agent_message(session, message);
                        }
                    }
                    Input::Stop => return Ok(()),
                }
            }
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + tick;
                self.core.cluster.tick(tick);
                let now = self.core.expiry_clock.read(Now::read());
                self.expire_jobs(now)?;
                self.core.cluster.expire_environments(now);
            }
            let stored = self.commit_batch(notifier)?;
            answers.into_iter().for_each(|answer| answer(stored.clone()));
        }
    }

    /// A job stays until its environment is erased, since the state machine counts on its record.
    fn expire_jobs(&mut self, now: Time) -> Result<(), StoreError> {
        let oldest_kept = self.core.cluster.oldest_kept_environment();
        let cutoff = oldest_kept.into_iter().fold(now.minus(self.keep_jobs), Time::min);
        match self.core.store.expire(cutoff) {
            Ok(0) => {}
            Ok(count) => tracing::info!("removed {count} ended job(s)"),
            Err(error @ StoreError::Etcd(_)) => return Err(error),
            Err(error) => tracing::warn!("cannot remove old jobs: {error}"),
        }
        Ok(())
    }

    /// Waits for an input that cannot be deferred, but not past `deadline`.
    fn next_batch(&self, mut deadline: Instant) -> Vec<Input> {
        let mut batch = Vec::new();
        while batch.len() < INPUTS_IN_BATCH {
            let patience = deadline.saturating_duration_since(Instant::now());
            let input = match self.inputs.recv_timeout(patience) {
                Ok(input) => input,
                Err(mpsc::RecvTimeoutError::Timeout) => break,
                Err(mpsc::RecvTimeoutError::Disconnected) => return vec![Input::Stop],
            };
            let can_defer = matches!(&input, Input::AgentMessage(session, AgentMessage::Update(update))
                if self.core.cluster.can_defer(*session, update));
            let deferral = if can_defer { MAX_DEFERRAL } else { Duration::ZERO };
            deadline = deadline.min(Instant::now() + deferral);
            batch.push(input);
        }
        batch
    }

    /// Commits the batch and acts on it. The inner error is for its callers: nothing was stored.
    fn commit_batch(
        &mut self,
        notifier: Option<&Notifier>,
    ) -> Result<Result<(), String>, StoreError> {
        let effects = self.core.cluster.finish_batch();
        reach_crash_points("before-commit", &effects);
        if let Err(error) = self.core.store.commit(&effects.changes) {
            if matches!(error, StoreError::Etcd(_)) {
                return Err(error);
            }
            // Memory is ahead of the disk, so start again from the disk. The agents register
            // again, and repeat what was not acknowledged.
            tracing::error!("{error}");
            self.core.sessions.clear();
            let snapshot = self.core.store.load()?;
            self.core.cluster = Cluster::restore(
                snapshot,
                self.core.cluster.settings.clone(),
                Now::read(),
                Uuid::new_v4().as_u128(),
            );
            return Ok(Err(format!("nothing was stored: {error}")));
        }
        reach_crash_points("after-commit", &effects);
        self.close_revoked_connections(&effects);
        let events: Arc<[Event]> = effects.events().cloned().collect();
        // Errors in sending are ignored: the agent may have left, or nobody may be subscribed.
        for (session, message) in effects.messages {
            if let Some(outbox) = self.core.sessions.get(&session) {
                outbox.send(message).ok();
            }
        }
        for session in effects.closed {
            self.core.sessions.remove(&session);
        }
        if !events.is_empty() {
            self.events.send(events).ok();
        }
        if let Some(notifier) = notifier {
            effects.notices.into_iter().for_each(|notice| notifier.send(notice));
        }
        Ok(Ok(()))
    }

    fn close_revoked_connections(&mut self, effects: &Effects) {
        let Core { cluster, revocation_signals, .. } = &mut self.core;
        let revokes = |change: &Change| {
            matches!(change, Change::Credential(_, None) | Change::AgentRemoved { .. })
        };
        if effects.changes.iter().any(revokes) {
            let holder = |key: &String| {
                cluster.credentials().certificates.get(key).map(|found| &found.holder)
            };
            revocation_signals.retain(|key, _| {
                holder(key).is_some_and(|holder: &Holder| !cluster.is_removed(holder))
            });
        }
    }
}

fn reach_crash_points(side: &str, effects: &Effects) {
    for change in effects.changes.iter().filter(|_| cfg!(debug_assertions)) {
        if let Change::Event(Event { subject: Subject::Task { state, .. }, .. }) = change {
            crash_point::reach(format_args!("{side}:{state}"));
        }
    }
}
