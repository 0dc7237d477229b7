//! What the state machine asks to have stored and sent, and what it is restored from.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Credential, Credentials, JoinToken, SessionId};
use crate::model::{AgentInfo, Event, Job, JobId, MasterMessage, Task, TaskSpec, Term};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub cluster_id: String,
    pub epoch: u64,
    pub last_job: JobId,
    pub last_seq: u64,
}

impl Head {
    /// That of a new cluster.
    pub fn new() -> Self {
        Self { cluster_id: uuid::Uuid::new_v4().to_string(), epoch: 0, last_job: 0, last_seq: 0 }
    }

    pub fn term(&self) -> Term {
        Term { cluster_id: self.cluster_id.clone(), epoch: self.epoch }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentRecord {
    pub info: AgentInfo,
    pub draining: bool,
    pub unreachable: bool,
}

/// What is needed to run a job. It holds the environment, and is erased when the job ends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredSpec {
    pub task: Arc<TaskSpec>,
    pub retries: u32,
    pub requeue: bool,
}

/// Each replaces what was stored under the same key.
#[derive(Clone, Debug)]
pub enum Change {
    Head(Head),
    Job(Box<Job>),
    Spec(JobId, Arc<StoredSpec>),
    Task(Task),
    Event(Event),
    Agent(AgentRecord),
    AgentRemoved {
        name: String,
        id: String,
    },
    /// By its id; `None` deletes it.
    Token(String, Option<JoinToken>),
    Credential(String, Option<Credential>),
}

/// The changes are stored together or not at all. Only then does the rest happen, in this order.
#[derive(Default)]
pub struct Effects {
    pub changes: Vec<Change>,
    pub messages: Vec<(SessionId, MasterMessage)>,
    pub closed: Vec<SessionId>,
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
    /// Their ids.
    pub removed_agents: BTreeSet<String>,
    pub credentials: Credentials,
    /// The live ones.
    pub jobs: Vec<StoredJob>,
}

pub struct StoredJob {
    pub job: Job,
    pub spec: Arc<StoredSpec>,
    /// In the order of their indexes.
    pub tasks: Vec<Task>,
}
