//! The cluster's state as keys with JSON values. Both stores take their changes in this form.

use std::{fmt, str::FromStr};

use serde::Serialize;

use crate::{
    master::cluster::Change,
    model::{JobId, TaskId},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Key {
    Head,
    /// The greatest `seq` that has expired.
    Expired,
    /// Deleting it deletes its spec, tasks and events too.
    Job(JobId),
    Spec(JobId),
    Task(TaskId),
    Event(JobId, u64),
    Agent(String),
    RemovedAgent(String),
    /// One that no query looks into. It begins with one of the names below.
    Other(String),
}

pub const AUTHORITY: &str = "authority";
pub const TOKENS: &str = "token/";
pub const CREDENTIALS: &str = "credential/";

/// A key with its new value, or with none if it is deleted.
pub type Entry = (Key, Option<String>);

pub fn put(key: Key, record: &impl Serialize) -> serde_json::Result<Entry> {
    Ok((key, Some(serde_json::to_string(record)?)))
}

pub fn entries(changes: &[Change]) -> serde_json::Result<Vec<Entry>> {
    let (mut entries, other) = (Vec::new(), |kind, id| Key::Other(format!("{kind}{id}")));
    for change in changes {
        entries.push(match change {
            Change::Head(head) => put(Key::Head, head)?,
            Change::Job(job) => put(Key::Job(job.id), job)?,
            Change::Spec(job, spec) => put(Key::Spec(*job), spec)?,
            Change::Task(task) => put(Key::Task(task.id), task)?,
            Change::Event(event) => put(Key::Event(event.job, event.seq), event)?,
            Change::Agent(agent) => put(Key::Agent(agent.info.name.clone()), agent)?,
            Change::AgentRemoved { id, .. } => put(Key::RemovedAgent(id.clone()), &true)?,
            Change::Token(id, Some(token)) => put(other(TOKENS, id), token)?,
            Change::Token(id, None) => (other(TOKENS, id), None),
            Change::Credential(id, Some(credential)) => put(other(CREDENTIALS, id), credential)?,
            Change::Credential(id, None) => (other(CREDENTIALS, id), None),
        });
        entries.extend(match change {
            Change::Job(job) if job.ended.is_some() => Some((Key::Spec(job.id), None)),
            Change::AgentRemoved { name, .. } => Some((Key::Agent(name.clone()), None)),
            _ => None,
        });
    }
    Ok(entries)
}

/// As etcd has it. A job's own key is the prefix of all the others of that job.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Head => write!(f, "head"),
            Self::Expired => write!(f, "expired"),
            Self::Job(job) => write!(f, "job/{job}/"),
            Self::Spec(job) => write!(f, "job/{job}/spec"),
            Self::Task(TaskId { job, index }) => write!(f, "job/{job}/task/{index}"),
            Self::Event(job, seq) => write!(f, "job/{job}/event/{seq}"),
            Self::Agent(name) => write!(f, "agent/{name}"),
            Self::RemovedAgent(id) => write!(f, "removed/{id}"),
            Self::Other(key) => write!(f, "{key}"),
        }
    }
}

impl FromStr for Key {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let of_job = |job: &str, rest: &str| {
            let job = job.parse().ok()?;
            Some(match rest.split_once('/').unwrap_or((rest, "")) {
                ("", "") => Self::Job(job),
                ("spec", "") => Self::Spec(job),
                ("task", index) => Self::Task(TaskId { job, index: index.parse().ok()? }),
                ("event", seq) => Self::Event(job, seq.parse().ok()?),
                _ => return None,
            })
        };
        match text.split_once('/').unwrap_or((text, "")) {
            ("head", "") => Ok(Self::Head),
            ("expired", "") => Ok(Self::Expired),
            ("job", rest) => {
                rest.split_once('/').and_then(|(job, rest)| of_job(job, rest)).ok_or(())
            }
            ("agent", name) => Ok(Self::Agent(name.to_owned())),
            ("removed", id) => Ok(Self::RemovedAgent(id.to_owned())),
            _ if [AUTHORITY, TOKENS, CREDENTIALS].iter().any(|kind| text.starts_with(kind)) => {
                Ok(Self::Other(text.to_owned()))
            }
            _ => Err(()),
        }
    }
}
