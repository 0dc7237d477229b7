//! The agent's connections: to its master, to its executors, the tunnels between the two, and from
//! its host's users.

pub mod executor;
pub mod master;
mod membership;
mod tunnel;
pub mod user_socket;
