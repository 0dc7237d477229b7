//! The master's address in these tests, and how an agent joins it.

use crate::support::{Daemon, Network, Sandbox};

pub const MASTER: &str = "10.0.0.1:7070";
pub const LISTEN: &str = "--listen 10.0.0.1:7070";

/// Starts an agent on that host with a new token, and waits until it has registered.
pub fn join_agent(s: &Sandbox, network: &Network, host: usize, name: &str) -> Daemon {
    let mut agent = s.remote_agent(name, MASTER, &format!("--join {}", s.token("")));
    network.spawn_on(host, &mut agent).ready("registered with the master")
}
