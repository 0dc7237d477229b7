//! The audit log: who did what to a job, an agent, a token or the queues.

use serde::{Deserialize, Serialize};

use super::Time;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuditEntry {
    pub time: Time,
    pub by: String,
    pub kind: AuditKind,
    /// The id or name of what it was done to.
    pub subject: String,
    pub action: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum AuditKind {
    Job,
    Agent,
    Gpu,
    Reservation,
    Queues,
    Token,
    Store,
}

impl AuditKind {
    pub fn is_public(self) -> bool {
        !matches!(self, Self::Token | Self::Store)
    }
}
