//! The state machine's [`Host`] outside the simulation. It passes each request on to the part that
//! may act on it: [`TaskRunner`], [`GpuTracker`], or the session with the master.

use std::{sync::Arc, time::Duration};

use tokio::sync::mpsc::UnboundedSender;
use uuid::Uuid;

use super::{
    blocking_pool::BlockingPool,
    event::Event,
    gpus::tracker::GpuTracker,
    state_machine::{Completion, Host},
    storage::{Identity, Storage},
    tasks::live_attempts::TaskRunner,
};
use crate::{
    gpu::nvml::SampleScope,
    model::{AgentMessage, AttemptId, BusyGpus, Kill, Launch, Time, Update},
    rpc::pb,
};

pub struct RealHost {
    pub tasks: TaskRunner,
    pub gpus: GpuTracker,
    /// The current session with the master, if there is one.
    pub master: Option<UnboundedSender<pb::AgentMessage>>,
    /// Messages that wait, each with its session, until a change to the quarantine is on disk. So
    /// what the master has been told of a quarantine still holds after a crash.
    pub delayed: Vec<(UnboundedSender<pb::AgentMessage>, AgentMessage)>,
    pub events: UnboundedSender<Event>,
    pub storage: Arc<Storage>,
    pub identity: Identity,
    pub identity_writer: BlockingPool,
}

impl RealHost {
    /// Begins to look for other agents' claims on the GPUs that this one is not using.
    pub fn scan_claims(&mut self) {
        self.gpus.scan_claims(self.unused_gpus());
    }

    pub fn unused_gpus(&self) -> Vec<String> {
        let uuids = self.gpus.health.inventory().units().map(|unit| &unit.uuid);
        uuids.filter(|uuid| !self.tasks.uses_gpu(uuid)).cloned().collect()
    }

    pub fn send_delayed(&mut self) {
        for (session, message) in self.delayed.drain(..) {
            session.send(message.into()).ok();
        }
    }

    pub async fn until_pools_idle(&self) {
        self.tasks.until_pools_idle().await;
        self.gpus.health.until_quarantine_stored().await;
        self.identity_writer.until_idle().await;
    }
}

impl Host for RealHost {
    /// What a broken session loses, the state machine sends again in the next.
    fn send(&mut self, mut message: AgentMessage) {
        if let AgentMessage::Update(update) = &mut message
            && update.state.has_ended()
            && let Some(live) = self.tasks.live.get(&update.attempt)
        {
            // The executor knows the CPU time and memory, and only the agent knows the GPUs' use.
            update.usage = Some(update.usage.unwrap_or_default().or(live.meter.total()));
        }
        if let Some(master) = &self.master {
            self.delayed.push((master.clone(), message));
        }
        if self.gpus.health.is_quarantine_stored() {
            self.send_delayed();
        }
    }

    fn new_update_stamp(&mut self) -> (Uuid, Time) {
        (Uuid::new_v4(), Time::now())
    }

    fn withheld_gpus(&mut self, unheld: &[String]) -> BusyGpus {
        self.gpus.withheld(unheld)
    }

    fn request_gpu_sample(&mut self, scope: SampleScope) -> bool {
        !self.gpus.health.is_driver_down() && self.gpus.health.request_sample(scope)
    }

    fn store_cluster_id(&mut self, cluster_id: &str) {
        self.identity.cluster_id = Some(cluster_id.to_owned());
        let identity = self.identity.clone();
        let storage = self.storage.clone();
        let events = self.events.clone();
        let stored = Completion::ClusterIdStored(cluster_id.to_owned());
        self.identity_writer.spawn(move || {
            if let Err(error) = storage.write_identity(&identity) {
                tracing::warn!("cannot store the cluster's id: {error}");
            }
            events.send(Event::Completed(stored)).ok();
        });
    }

    fn start(&mut self, launch: &Launch, gpus: &[String]) {
        self.gpus.claims.on_granted(gpus);
        let mut claim_scan = None;
        if !gpus.is_empty() {
            let mut others = self.unused_gpus();
            others.retain(|gpu| !gpus.contains(gpu));
            claim_scan = Some(self.gpus.claims.begin_scan(others));
        }
        self.tasks.launch(launch, gpus, self.gpus.health.inventory().clone(), claim_scan);
    }

    fn cancel_start(&mut self, attempt: AttemptId) {
        self.tasks.cancel_launch(attempt);
    }

    fn kill(&mut self, attempt: AttemptId, kill: Kill) {
        self.tasks.kill(attempt, kill);
    }

    fn set_time_limit(&mut self, attempt: AttemptId, limit: Duration) {
        self.tasks.set_time_limit(attempt, limit);
    }

    fn record_end(&mut self, update: &Update) {
        self.tasks.record_end(update);
    }

    fn tear_down(&mut self, attempt: AttemptId) {
        self.tasks.tear_down(attempt);
    }

    fn archive(&mut self, last: &Update) {
        self.tasks.archive(last);
    }

    fn self_test(&mut self) {
        self.tasks.self_test(self.gpus.health.inventory().clone());
    }

    fn recall(&mut self, attempt: AttemptId) {
        self.tasks.recall(attempt);
    }
}
