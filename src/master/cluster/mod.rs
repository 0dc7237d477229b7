//! The master's state machine. It does no I/O and reads no clock: inputs change its state, and
//! [`Cluster::finish_batch`] gives what to store and, once that is stored, what to send.
//!
//! `state.rs` has the data, and `batch.rs` the cycle that the engine drives. Most other files add
//! the methods of one subject.

mod agent_state;
mod agents;
mod clock_steps;
mod credentials;
mod dependencies;
mod effects;
mod explanation;
mod gangs;
mod gpu_usage;
mod input_cycle;
mod jobs;
mod joining;
mod kills;
mod launch_failures;
mod launches;
mod placement;
mod registration;
mod restore;
mod state;
mod tasks;

pub use self::{
    agent_state::{Agent, AgentRecord, SessionId},
    agents::{AgentChange, AgentError},
    credentials::{Account, Credential, Credentials, Holder, JoinToken},
    effects::{Change, Effects, Head, Snapshot, StoredJob},
    joining::Revocation,
    state::{Cluster, Settings},
};

#[cfg(test)]
mod tests;
