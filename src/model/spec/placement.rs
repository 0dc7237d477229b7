//! What a job says about when and where its tasks may start.

use std::{collections::BTreeSet, fmt, num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{
    JobId, Time, pb,
    wire::{decode_duration, encode_duration, non_empty},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placement {
    pub priority: i32,
    pub gang: Option<Gang>,
    /// The only agent that may run the job.
    pub on: Option<String>,
    /// Jobs that must complete first.
    pub after: BTreeSet<JobId>,
    pub max_running: Option<NonZeroU32>,
    /// How many host ports each task gets.
    pub ports: u16,
    /// Agents that may not run the job.
    pub exclude: BTreeSet<String>,
    /// Jobs that must end first, in any way.
    pub after_any: BTreeSet<JobId>,
    /// Jobs that must end first, and one of which must not complete.
    pub after_failure: BTreeSet<JobId>,
    /// What its agents must have, in lower case.
    pub features: BTreeSet<String>,
    /// Each task has a host to itself.
    pub is_exclusive: bool,
    /// It was submitted as held.
    pub hold: bool,
    pub begin: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttle: Option<Throttle>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<String>,
}

impl Placement {
    /// Every job that this one comes after. One may come twice.
    pub fn dependencies(&self) -> impl Iterator<Item = JobId> {
        self.after.iter().chain(&self.after_any).chain(&self.after_failure).copied()
    }
}

/// Of one user's live jobs with this name, only the first `limit` may start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Throttle {
    pub name: String,
    pub limit: NonZeroU32,
}

impl fmt::Display for Throttle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.limit)
    }
}

/// Gang scheduling: all of the job's tasks start together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gang {
    /// At the timeout a hard gang fails, and a soft one goes on task by task.
    pub is_hard: bool,
    pub timeout: Option<Duration>,
    pub one_per_host: bool,
}

/// Where the tasks of a gang meet: a port on the host of its first task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rendezvous {
    /// `None` if all of the gang's agents are on the master's host.
    pub host: Option<String>,
    pub port: u16,
}

impl Rendezvous {
    /// The variables that tell a task of it.
    pub const VARIABLES: [&str; 7] = [
        "MASTER_ADDR",
        "MASTER_PORT",
        "NODE_RANK",
        "PET_MASTER_ADDR",
        "PET_MASTER_PORT",
        "PET_NNODES",
        "PET_NODE_RANK",
    ];
}

impl From<Placement> for pb::Placement {
    fn from(placement: Placement) -> Self {
        let gang = placement.gang.map(|gang| pb::Gang {
            soft: !gang.is_hard,
            timeout_ms: gang.timeout.map(encode_duration),
            one_per_host: gang.one_per_host,
        });
        Self {
            priority: placement.priority,
            gang,
            on: placement.on.unwrap_or_default(),
            after: placement.after.into_iter().collect(),
            max_running: placement.max_running.map_or(0, Into::into),
            ports: placement.ports.into(),
            exclude: placement.exclude.into_iter().collect(),
            after_any: placement.after_any.into_iter().collect(),
            after_failure: placement.after_failure.into_iter().collect(),
            features: placement.features.into_iter().collect(),
            exclusive: placement.is_exclusive,
            hold: placement.hold,
            reservation: placement.reservation.unwrap_or_default(),
            begin_ms: placement.begin.map(|time| time.0),
            throttle: placement
                .throttle
                .map(|Throttle { name, limit }| pb::Throttle { name, limit: limit.into() }),
        }
    }
}

impl From<pb::Placement> for Placement {
    fn from(placement: pb::Placement) -> Self {
        let gang = placement.gang.map(|gang| Gang {
            is_hard: !gang.soft,
            timeout: gang.timeout_ms.map(decode_duration),
            one_per_host: gang.one_per_host,
        });
        Self {
            priority: placement.priority,
            gang,
            on: non_empty(placement.on),
            after: placement.after.into_iter().collect(),
            max_running: placement.max_running.try_into().ok(),
            ports: placement.ports.try_into().unwrap_or(u16::MAX),
            exclude: placement.exclude.into_iter().collect(),
            after_any: placement.after_any.into_iter().collect(),
            after_failure: placement.after_failure.into_iter().collect(),
            features: placement.features.iter().map(|name| name.to_ascii_lowercase()).collect(),
            is_exclusive: placement.exclusive,
            hold: placement.hold,
            reservation: non_empty(placement.reservation),
            begin: placement.begin_ms.map(Time),
            throttle: placement.throttle.and_then(|pb::Throttle { name, limit }| {
                Some(Throttle { name, limit: NonZeroU32::new(limit)? })
            }),
        }
    }
}
