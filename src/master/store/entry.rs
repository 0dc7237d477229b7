//! The cluster's state as keys with JSON values. Both stores take their changes in this form.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    master::cluster::Change,
    model::{JobId, Login, Secrets, TaskId, Time, ledger::LedgerKey},
};

/// The most that a value may take in etcd, whose default limit on a request is 1.5 MiB.
pub const MAX_RECORD_BYTES: usize = 1400 << 10;

#[derive(Clone, Debug, PartialEq)]
pub enum Key {
    /// The version of etcd's records. SQLite keeps its own version elsewhere.
    Format,
    Head,
    /// The greatest `seq` that has expired.
    Expired,
    /// Deleting a job deletes its secrets, tasks and events too.
    Job(JobId),
    Secrets(JobId),
    /// See `legacy.rs`.
    LegacySpec(JobId),
    /// By its digest.
    Environment(String),
    Task(TaskId),
    Event(JobId, u64),
    Agent(String),
    RemovedAgent(String),
    /// A record that no query looks into. Its key begins with one of the names below.
    Other(String),
}

pub const AUTHORITY: &str = "authority";
pub const TOKENS: &str = "token/";
pub const CREDENTIALS: &str = "credential/";
pub const LEDGER: &str = "ledger/";
/// Present once the ledger counts the attempts that ended before there was one.
pub const LEDGER_IS_FILLED: &str = "ledger-is-filled";
pub const RESERVATIONS: &str = "reservation/";
const AUDIT: &str = "audit/";
const OTHER_KINDS: [&str; 7] =
    [AUTHORITY, TOKENS, CREDENTIALS, LEDGER, LEDGER_IS_FILLED, RESERVATIONS, AUDIT];

/// Sorts before the keys of the audit log from that time on, and after those of earlier times.
pub fn audit_key(time: Time) -> String {
    format!("{AUDIT}{:019}", time.0.max(0))
}

#[derive(Serialize, Deserialize)]
pub struct SecretsRecord {
    /// The digest of the job's environment.
    pub environment: Arc<str>,
    pub login: Option<Login>,
}

/// A key with its new value, or with none if it is deleted.
pub type Entry = (Key, Option<String>);

pub fn put(key: Key, record: &impl Serialize) -> serde_json::Result<Entry> {
    Ok((key, Some(serde_json::to_string(record)?)))
}

pub fn entries(changes: &[Change]) -> serde_json::Result<Vec<Entry>> {
    let other = |kind, id| Key::Other(format!("{kind}{id}"));
    let mut entries = Vec::new();
    for change in changes {
        entries.push(match change {
            Change::Head(head) => put(Key::Head, head)?,
            Change::Job(job) => put(Key::Job(job.id), job)?,
            Change::Secrets(job, Some(Secrets { environment, login })) => {
                let environment = environment.digest.clone();
                put(Key::Secrets(*job), &SecretsRecord { environment, login: login.clone() })?
            }
            Change::Secrets(job, None) => (Key::Secrets(*job), None),
            Change::Environment(environment) => {
                put(Key::Environment(environment.digest.to_string()), &environment.variables)?
            }
            Change::EnvironmentRemoved(digest) => (Key::Environment(digest.to_string()), None),
            Change::Ledger(key @ LedgerKey { day, user, queue }, time) => {
                // A user's name may have any character. The value has it in plain.
                let user = hex::encode(user);
                put(Key::Other(format!("{LEDGER}{}/{queue}/{user}", day.0)), &(key, time))?
            }
            Change::Task(task) => put(Key::Task(task.id), task)?,
            Change::Event(event) => put(Key::Event(event.job, event.seq), event)?,
            Change::Agent(agent) => put(Key::Agent(agent.info.name.clone()), agent)?,
            Change::AgentRemoved { id, .. } => put(Key::RemovedAgent(id.clone()), &true)?,
            Change::Reservation(name, Some(record)) => put(other(RESERVATIONS, name), record)?,
            Change::Reservation(name, None) => (other(RESERVATIONS, name), None),
            Change::Audit([epoch, count], entry) => put(
                Key::Other(format!("{}/{epoch:010}/{count:010}", audit_key(entry.time))),
                entry,
            )?,
            Change::Token(id, Some(token)) => put(other(TOKENS, id), token)?,
            Change::Token(id, None) => (other(TOKENS, id), None),
            Change::Credential(id, Some(credential)) => put(other(CREDENTIALS, id), credential)?,
            Change::Credential(id, None) => (other(CREDENTIALS, id), None),
        });
        if let Change::AgentRemoved { name, .. } = change {
            entries.push((Key::Agent(name.clone()), None));
        }
    }
    Ok(entries)
}

/// The key in etcd. A job's own key is the prefix of the keys of all its other records.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Format => write!(f, "format"),
            Self::Head => write!(f, "head"),
            Self::Expired => write!(f, "expired"),
            Self::Job(job) => write!(f, "job/{job}/"),
            Self::Secrets(job) => write!(f, "job/{job}/secrets"),
            Self::LegacySpec(job) => write!(f, "job/{job}/spec"),
            Self::Environment(digest) => write!(f, "environment/{digest}"),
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
                ("secrets", "") => Self::Secrets(job),
                ("spec", "") => Self::LegacySpec(job),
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
            ("environment", digest) => Ok(Self::Environment(digest.to_owned())),
            ("agent", name) => Ok(Self::Agent(name.to_owned())),
            ("removed", id) => Ok(Self::RemovedAgent(id.to_owned())),
            _ if OTHER_KINDS.iter().any(|kind| text.starts_with(kind)) => {
                Ok(Self::Other(text.to_owned()))
            }
            _ => Err(()),
        }
    }
}
