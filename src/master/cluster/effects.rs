//! What the state machine asks to have stored and sent, and what it is restored from.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{AgentRecord, Credential, Credentials, JoinToken, SessionId};
use crate::model::{
    AuditEntry, Environment, Event, Job, JobId, MasterMessage, Notice, Reservation, Secrets, Task,
    Term, Time,
    ledger::{Charge, Ledger, LedgerKey},
};

/// The cluster's identity and counters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub cluster_id: String,
    /// Grows each time that a master begins to lead.
    pub epoch: u64,
    pub last_job: JobId,
    pub last_seq: u64,
}

impl Head {
    /// The head of a new cluster.
    pub fn new() -> Self {
        Self { cluster_id: uuid::Uuid::new_v4().to_string(), epoch: 0, last_job: 0, last_seq: 0 }
    }

    pub fn term(&self) -> Term {
        Term { cluster_id: self.cluster_id.clone(), epoch: self.epoch }
    }
}

/// Each replaces what was stored under the same key. A value of `None` deletes it.
#[derive(Clone, Debug)]
pub enum Change {
    Head(Head),
    Job(Box<Job>),
    /// The record names its environment by digest. The variables are stored by `Environment`.
    Secrets(JobId, Option<Secrets>),
    Environment(Environment),
    /// No job has the environment with this digest any more.
    EnvironmentRemoved(Arc<str>),
    Task(Task),
    Event(Event),
    Ledger(LedgerKey, Charge),
    Agent(AgentRecord),
    AgentRemoved {
        name: String,
        id: String,
    },
    Token(String, Option<JoinToken>),
    Credential(String, Option<Credential>),
    Reservation(String, Option<Reservation>),
    /// The numbers tell it from the others of its time: the epoch, and a count within that.
    Audit([u64; 2], AuditEntry),
}

/// The changes are stored together or not at all. Only then are the messages sent, and after
/// those the sessions closed.
#[derive(Default)]
pub struct Effects {
    pub changes: Vec<Change>,
    pub messages: Vec<(SessionId, MasterMessage)>,
    pub closed: Vec<SessionId>,
    pub notices: Vec<Notice>,
}

impl Effects {
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.changes.iter().filter_map(|change| match change {
            Change::Event(event) => Some(event),
            _ => None,
        })
    }
}

pub struct Snapshot {
    pub head: Head,
    pub agents: Vec<AgentRecord>,
    /// The ids of the agents that an operator has removed.
    pub removed_agents: BTreeSet<String>,
    pub credentials: Credentials,
    pub ledger: Ledger,
    pub reservations: BTreeMap<String, Reservation>,
    /// Live jobs only.
    pub jobs: Vec<StoredJob>,
    pub kept_environments: BTreeSet<KeptEnvironment>,
}

/// The environment of a job that has ended, which is kept for `berth retry`. The oldest sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct KeptEnvironment {
    pub ended: Time,
    pub job: JobId,
    pub digest: Arc<str>,
}

pub struct StoredJob {
    pub job: Job,
    pub secrets: Secrets,
    /// In the order of their indexes.
    pub tasks: Vec<Task>,
}
