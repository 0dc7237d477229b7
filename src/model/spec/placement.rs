//! What a job says about when and where its tasks may start.

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{
    JobId, pb,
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
        }
    }
}
