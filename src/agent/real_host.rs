//! The real host behind the agent's decisions: files, claims, executors and cgroups.

use std::{collections::BTreeMap, io, sync::Arc};

use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    task::JoinSet,
};
use tracing::field::display;
use uuid::Uuid;

use super::{
    event::Event,
    gpus::claims::{Claim, Claims},
    gpus::health::GpuHealth,
    links,
    state_machine::{Host, StartError},
    storage::{AttemptDir, Identity, Record, Storage},
    tasks::spawner::Spawner,
    tasks::usage_meter::Meter,
};
use crate::{
    containerizer::{Cgroups, Channel, Containerizer},
    image::{self},
    model::{AgentMessage, AttemptId, BusyGpus, Kill, Launch, TaskId, Time, Update},
    os::{crash_point, if_present},
    rpc::{
        self, Backoff,
        pb::{self, executor_order::Kind},
    },
    spool::{self, journal},
};

pub struct RealHost {
    pub storage: Arc<Storage>,
    pub identity: Identity,
    /// Both are dropped before the containerizer, whose scope they are in.
    pub spawner: Spawner,
    pub image_spawner: Spawner,
    pub containerizer: Containerizer,
    pub care: GpuHealth,
    pub claims: Claims,
    pub output_cap: u64,
    pub images: image::Config,
    pub tasks_end_with_agent: bool,
    pub events: UnboundedSender<Event>,
    pub master: Option<UnboundedSender<pb::AgentMessage>>,
    pub live: BTreeMap<AttemptId, Live>,
    /// One for each executor, until it has exited.
    pub links: JoinSet<()>,
}

pub struct Live {
    task: TaskId,
    pub cgroups: Cgroups,
    pub gpus: Vec<String>,
    pub is_share: bool,
    pub meter: Meter,
    orders: UnboundedSender<pb::ExecutorOrder>,
    /// The last that was ordered.
    pub kill: Option<Kill>,
    pub may_start_again: bool,
    pub has_ended: bool,
    pub is_starting: bool,
    pub is_damaged: bool,
}

impl RealHost {
    /// Follows an executor, which has no `tether` if an earlier agent started it.
    pub fn attach(
        &mut self,
        Record { report, cgroups }: Record,
        tether: Option<Channel>,
    ) -> &mut Live {
        // The brief of an earlier agent may be of another version.
        let may_start_again = tether.is_some();
        let (orders, to_executor) = unbounded_channel();
        let dir = self.storage.dir(AttemptDir::Live, report.id);
        while self.links.try_join_next().is_some() {}
        self.links.spawn(links::executor::run(
            report.id,
            dir,
            tether,
            to_executor,
            self.events.clone(),
        ));
        let live = Live {
            task: report.task,
            cgroups,
            gpus: report.gpus,
            is_share: report.share_group.is_some(),
            meter: Meter::default(),
            orders,
            kill: None,
            may_start_again,
            has_ended: false,
            is_starting: true,
            is_damaged: false,
        };
        self.live.entry(report.id).insert_entry(live).into_mut()
    }

    pub fn claim_for(&self, record: &Record) -> io::Result<bool> {
        let Record { report, cgroups } = record;
        let (user, dir) = (report.user.name.clone(), self.storage.dir(AttemptDir::Live, report.id));
        self.claims.take(
            &report.gpus,
            &Claim {
                attempt: report.id,
                user,
                dir,
                cgroups: cgroups.clone(),
                is_share: report.share_group.is_some(),
            },
        )
    }

    /// Removes every trace of an attempt that never had an executor at work.
    pub fn discard(&self, attempt: AttemptId, gpus: &[String]) {
        let removed =
            if_present(fs_err::remove_dir_all(self.storage.dir(AttemptDir::Live, attempt)));
        // Either way the claims are stale now, and hold nothing back.
        if let Err(error) = self.claims.release(gpus, attempt).and(removed) {
            tracing::warn!("cannot tidy up after the attempt {attempt}: {error}");
        }
    }

    /// How far each pull of an image has come.
    pub fn pulls(&self) -> BTreeMap<AttemptId, String> {
        let progress = |id: AttemptId| {
            let text = std::fs::read_to_string(
                self.storage.dir(AttemptDir::Live, id).join(spool::PROGRESS),
            )
            .ok()?;
            (!text.is_empty()).then_some((id, text))
        };
        self.live
            .iter()
            .filter(|(_, live)| live.is_starting)
            .filter_map(|(id, _)| progress(*id))
            .collect()
    }

    /// An executor that is gone needs no orders.
    fn order(&self, attempt: AttemptId, kind: Kind) {
        if let Some(live) = self.live.get(&attempt) {
            live.orders.send(pb::ExecutorOrder { kind: Some(kind) }).ok();
        }
    }
}

impl Host for RealHost {
    /// What a broken session loses is sent again in the next.
    fn send(&mut self, mut message: AgentMessage) {
        if let AgentMessage::Update(update) = &mut message
            && let Some(live) = self.live.get(&update.attempt).filter(|_| update.state.has_ended())
        {
            update.usage = Some(update.usage.unwrap_or_default().or(live.meter.usage));
        }
        if let Some(master) = &self.master {
            master.send(message.into()).ok();
        }
    }

    fn stamp(&mut self) -> (Uuid, Time) {
        (Uuid::new_v4(), Time::now())
    }

    fn remember_cluster(&mut self, cluster_id: &str) {
        self.identity.cluster_id = Some(cluster_id.to_owned());
        if let Err(error) = self.storage.write_identity(&self.identity) {
            tracing::warn!("cannot store the cluster's id: {error}");
        }
    }

    fn withheld(&mut self, unheld: &[String]) -> BusyGpus {
        self.care.withheld(unheld, self.claims.busy_among(unheld))
    }

    fn has_just_looked(&mut self) -> bool {
        self.care.is_fresh || self.care.is_down() || !self.care.ask_for_survey()
    }

    fn start(&mut self, launch: &Launch, gpus: &[String]) -> Result<(), StartError> {
        let error = match self.start_executor(launch, gpus) {
            Ok(Some((record, tether))) => {
                let (task, user) = (launch.task, &launch.user.name);
                tracing::info!(%task, user, attempt = %launch.id, ?gpus, "starting");
                self.attach(record, Some(tether));
                return Ok(());
            }
            Ok(None) => StartError::GpuTaken,
            Err(error) => StartError::Failed(error.to_string()),
        };
        self.discard(launch.id, gpus);
        Err(error)
    }

    fn kill(&mut self, attempt: AttemptId, kill: Kill) {
        self.live.entry(attempt).and_modify(|live| live.kill = Some(kill));
        self.order(attempt, Kind::Kill((attempt, kill).into()));
    }

    fn record(&mut self, update: &Update) {
        let shelf = match self.live.get(&update.attempt) {
            Some(live) if live.is_damaged => return,
            Some(_) => AttemptDir::Live,
            None => AttemptDir::Ended,
        };
        let dir = self.storage.dir(shelf, update.attempt);
        let written = fs_err::create_dir_all(&dir)
            .and_then(|()| journal::Journal::open(&dir)?.append(update));
        if let Err(error) = written {
            tracing::warn!("cannot record the end of the attempt {}: {error}", update.attempt);
        }
    }

    fn tear_down(&mut self, attempt: AttemptId) {
        let Some(Live { cgroups, gpus, has_ended, .. }) = self.live.get_mut(&attempt) else {
            return;
        };
        *has_ended = true;
        let (cgroups, gpus, claims) = (cgroups.clone(), gpus.clone(), self.claims.clone());
        let events = self.events.clone();
        crash_point::reach("teardown:end-heard");
        tokio::spawn(async move {
            destroy_patiently(cgroups).await;
            crash_point::reach("teardown:cgroups-removed");
            if let Err(error) = claims.release(&gpus, attempt) {
                tracing::warn!("cannot drop the claims of the attempt {attempt}: {error}");
            }
            crash_point::reach("teardown:claims-dropped");
            events.send(Event::TornDown(attempt)).ok();
        });
    }

    fn archive(&mut self, last: &Update) {
        crash_point::reach("teardown:acknowledged");
        self.order(last.attempt, Kind::Acknowledge(rpc::acknowledgement(last.attempt, last.uuid)));
        let (task, why) = (
            self.live.get(&last.attempt).map(|live| display(live.task)),
            last.outcome.reason.map(display),
        );
        tracing::info!(task, attempt = %last.attempt, state = %last.state, reason = why, "ended");
        let Some(live) = self.live.remove(&last.attempt) else { return };
        let shelf = if live.is_damaged { AttemptDir::Damaged } else { AttemptDir::Ended };
        if let Err(error) = self.storage.archive(last.attempt, shelf) {
            tracing::warn!("cannot archive the attempt {}: {error}", last.attempt);
        }
        crash_point::reach("teardown:archived");
        // An earlier agent may have had its cgroup elsewhere.
        if live.cgroups.parent() != *self.containerizer.parent() {
            live.cgroups.parent().remove_if_unused();
        }
    }

    fn recall(&mut self, attempt: AttemptId) -> Option<Vec<Update>> {
        // In doubt it has run, since to start it again would be worse.
        let read =
            self.storage.find(attempt).transpose()?.and_then(|dir| journal::read(dir.path()));
        Some(read.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default())
    }
}

impl Drop for RealHost {
    fn drop(&mut self) {
        // Otherwise an executor may be about to make its cgroup there.
        if self.live.values().all(|live| live.has_ended) {
            self.containerizer.parent().remove_if_unused();
        }
    }
}

/// A process stuck in the driver can take any time to die, and holds up only its own task.
pub async fn destroy_patiently(cgroups: Cgroups) {
    let mut backoff = Backoff::default();
    while cgroups.exists() {
        let cgroups = cgroups.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || cgroups.destroy()).await {
            tracing::warn!("{error}");
            backoff.pause().await;
        }
    }
}
