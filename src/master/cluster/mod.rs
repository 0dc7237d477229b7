//! The master's state machine. It does no I/O and reads no clock: inputs change its state, and
//! [`Cluster::finish_batch`] gives what to store and, once that is stored, what to send.
//!
//! `state.rs` has the data, and `input_cycle.rs` the cycle that the engine drives. Most other files add
//! the methods of one subject.

mod agent_state;
mod agents;
mod allocations;
mod audit;
mod clock_steps;
mod credentials;
mod dependencies;
mod effects;
mod environments;
mod estimates;
mod explanation;
mod fair_share;
mod fetches;
mod gangs;
mod gpu_usage;
mod holds;
mod idle_gpus;
mod input_cycle;
mod jobs;
mod joining;
mod kills;
mod launch_failures;
mod launches;
mod notices;
mod placement;
mod queue_rules;
mod registration;
mod reservations;
mod restore;
mod state;
mod tasks;
mod throttles;
mod updates;

pub use self::{
    agent_state::{Agent, AgentRecord, SessionId},
    agents::{AgentChange, AgentError},
    credentials::{Account, Credential, Credentials, Holder, JoinToken},
    effects::{Change, Effects, Head, KeptEnvironment, Snapshot, StoredJob},
    estimates::Trial,
    joining::Revocation,
    reservations::{ReservationError, WantedRoom},
    state::{Cluster, Counters, Settings, WAIT_BUCKETS},
    updates::ChangeError,
};

#[cfg(test)]
mod tests;
