//! A reservation: room that is kept for some users or queues for a time, or for maintenance.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Quantities, Time, User};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub name: String,
    pub from: Time,
    pub until: Time,
    /// By agent. `None` is all of it.
    pub room: BTreeMap<String, Option<Quantities>>,
    pub users: BTreeSet<String>,
    /// Full names. Each stands for those beneath it too.
    pub queues: BTreeSet<String>,
    /// The tasks that are in its way are preempted once it has begun.
    pub evicts: bool,
}

impl Reservation {
    pub fn is_maintenance(&self) -> bool {
        self.users.is_empty() && self.queues.is_empty()
    }

    /// Whether a job of that user in that queue may use it.
    pub fn admits(&self, user: &User, queue: &str) -> bool {
        let holds = |own: &String| format!("{queue}.").starts_with(&format!("{own}."));
        user.uid == 0
            || self.users.iter().any(|name| user.is_called(name))
            || self.queues.iter().any(holds)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.from < other.until && other.from < self.until
    }
}
