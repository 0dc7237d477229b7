//! The agent's decisions: what to start, what to tell the master, and when a GPU is free.
//!
//! The state machine does no I/O and reads no clock. It asks a [`Host`] for every effect, and is
//! told of the result later, so that a simulation can stand in for the host.

mod attempt;
mod gpu_assignments;
mod gpus;
mod host;
mod host_faults;
mod host_handlers;
mod launches;
mod orders;
mod state;

pub use self::{
    host::{Completion, Host, StartError},
    state::StateMachine,
};
