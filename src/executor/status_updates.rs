//! The task's status updates. Each is written to the journal, and then sent to any attached agent.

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

pub struct StatusUpdates {
    attempt: AttemptId,
    gpus: Vec<String>,
    /// Known just before the last update.
    usage: OnceLock<Usage>,
    journal: Mutex<Journal>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    updates: Vec<Update>,
    /// An update could not be written to the journal.
    is_journal_incomplete: bool,
    acknowledged: Option<Uuid>,
    attached_agents: usize,
}

impl StatusUpdates {
    /// Publishes TASK_STARTING, and fails if that cannot be written.
    pub fn begin(dir: &Path, config: &ExecutorConfig) -> io::Result<Self> {
        let updates = Self {
            attempt: config.attempt,
            gpus: config.gpus.clone(),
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

    /// If the journal cannot be written, the executor lives on until the update is acknowledged.
    pub fn publish(&self, state: TaskState, outcome: Outcome) {
        if let Err(error) = self.record(state, outcome) {
            tracing::warn!("cannot write {state} to the journal: {error}");
            self.state.send_modify(|state| state.is_journal_incomplete = true);
        }
    }

    fn record(&self, state: TaskState, outcome: Outcome) -> io::Result<()> {
        let update = Update {
            uuid: Uuid::new_v4(),
            attempt: self.attempt,
            state,
            time: Time::now(),
            outcome,
            gpus: self.gpus.clone(),
            usage: self.usage.get().copied(),
        };
        let written = self.journal.lock().expect("only this thread uses it").append(&update);
        self.state.send_modify(|state| state.updates.push(update));
        written
    }

    /// `index` counts the task's updates from 0.
    pub async fn wait_for_update(&self, index: usize) -> Option<Update> {
        let mut changes = self.state.subscribe();
        let state = changes.wait_for(|state| state.updates.len() > index).await.ok()?;
        state.updates.get(index).cloned()
    }

    pub fn on_acknowledgement(&self, uuid: Uuid) {
        self.state.send_modify(|state| state.acknowledged = Some(uuid));
    }

    pub fn on_agent_attached(&self) {
        self.state.send_modify(|state| state.attached_agents += 1);
    }

    pub fn on_agent_detached(&self) {
        self.state.send_modify(|state| state.attached_agents -= 1);
    }

    /// Waits until the last update is acknowledged, or until no agent is attached and the next one
    /// can read it from the journal. `is_abandoned` says whether no agent will ever come for it.
    pub async fn until_safe_to_exit(&self, is_abandoned: impl Fn() -> bool) {
        let is_safe = |state: &State| {
            let is_acknowledged = state.acknowledged == state.updates.last().map(|last| last.uuid);
            is_acknowledged
                || (state.attached_agents == 0 && (!state.is_journal_incomplete || is_abandoned()))
        };
        self.state.subscribe().wait_for(is_safe).await.ok();
    }
}
