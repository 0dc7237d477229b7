//! The executor's updates: written to the journal, then offered to whichever agent attaches.

use std::{
    io,
    path::Path,
    sync::{Mutex, OnceLock},
};

use tokio::sync::watch;
use uuid::Uuid;

use crate::{
    model::{AttemptId, Outcome, TaskState, Time, Update, Usage},
    spool::{ExecutorConfig, journal::Journal},
};

pub struct Updates {
    attempt: AttemptId,
    gpus: Vec<String>,
    /// Known just before the last update.
    usage: OnceLock<Usage>,
    journal: Mutex<Journal>,
    state: watch::Sender<State>,
}

#[derive(Default)]
pub struct State {
    pub updates: Vec<Update>,
    is_off_disk: bool,
    acknowledged: Option<Uuid>,
    agents: usize,
}

impl Updates {
    /// Publishes TASK_STARTING, and fails if that cannot be written.
    pub fn begin(dir: &Path, brief: &ExecutorConfig) -> io::Result<Self> {
        let updates = Self {
            attempt: brief.attempt,
            gpus: brief.gpus.clone(),
            usage: OnceLock::new(),
            journal: Mutex::new(Journal::open(dir)?),
            state: watch::Sender::default(),
        };
        updates.record(TaskState::Starting, Outcome::default())?;
        Ok(updates)
    }

    pub fn set_usage(&self, usage: Usage) {
        self.usage.get_or_init(|| usage);
    }

    /// If the disk fails us, the update stays in memory until it is acknowledged.
    pub fn publish(&self, state: TaskState, outcome: Outcome) {
        if let Err(error) = self.record(state, outcome) {
            tracing::warn!("cannot write {state} to the journal: {error}");
            self.state.send_modify(|state| state.is_off_disk = true);
        }
    }

    fn record(&self, state: TaskState, outcome: Outcome) -> io::Result<()> {
        let (uuid, time, gpus) = (Uuid::new_v4(), Time::now(), self.gpus.clone());
        let update = Update {
            uuid,
            attempt: self.attempt,
            state,
            time,
            outcome,
            gpus,
            usage: self.usage.get().copied(),
        };
        let written = self.journal.lock().expect("only this thread uses it").append(&update);
        self.state.send_modify(|state| state.updates.push(update));
        written
    }

    pub fn subscribe(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    pub fn acknowledge(&self, uuid: Uuid) {
        self.state.send_modify(|state| state.acknowledged = Some(uuid));
    }

    pub fn agent_attached(&self) {
        self.state.send_modify(|state| state.agents += 1);
    }

    pub fn agent_left(&self) {
        self.state.send_modify(|state| state.agents -= 1);
    }

    /// To be called after the last update.
    pub async fn until_safe_to_exit(&self, is_abandoned: impl Fn() -> bool) {
        let is_safe = |state: &State| {
            let is_acknowledged = state.acknowledged == state.updates.last().map(|last| last.uuid);
            is_acknowledged || (state.agents == 0 && (!state.is_off_disk || is_abandoned()))
        };
        self.subscribe().wait_for(is_safe).await.ok();
    }
}
