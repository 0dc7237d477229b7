//! What a job says about when and where its tasks may start.

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};

use super::JobId;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placement {
    pub priority: i32,
    pub gang: Option<Gang>,
    /// The only agent that will do.
    pub on: Option<String>,
    /// Jobs that must complete first.
    pub after: BTreeSet<JobId>,
    pub max_running: Option<NonZeroU32>,
    /// For each task.
    pub ports: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gang {
    /// At the timeout it fails, where a soft one goes on task by task.
    pub is_hard: bool,
    pub timeout: Option<Duration>,
    pub one_per_host: bool,
}

/// Where the tasks of a gang meet: a port on the host of its first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rendezvous {
    /// `None` if every agent concerned is on the master's host.
    pub host: Option<String>,
    pub port: u16,
}
