//! The agent's connections: to its master, to its executors, and the tunnels between the two.

pub mod executor;
pub mod master;
mod membership;
mod tunnel;
