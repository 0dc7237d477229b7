//! The master's state machine. It does no I/O and reads no clock: inputs change its state, and
//! [`Cluster::settle`] gives what to store and, once that is stored, what to send.
//!
//! `state.rs` has the data, and `batch.rs` the cycle that the engine drives. Most other files add
//! the methods of one subject.

mod agent_state;
mod agents;
mod batch;
mod changes;
mod credentials;
mod dependencies;
mod explanation;
mod gangs;
mod gpu_usage;
mod jobs;
mod joining;
mod kills;
mod launches;
mod placement;
mod registration;
mod restore;
mod state;
mod tasks;

pub use self::{
    agent_state::{Agent, AgentRecord, SessionId},
    agents::{AgentChange, AgentError},
    changes::{Change, Effects, Head, Snapshot, StoredJob},
    credentials::{Account, Credential, Credentials, Holder, JoinToken},
    joining::Revocation,
    state::{Cluster, Settings},
};

#[cfg(test)]
mod tests;
