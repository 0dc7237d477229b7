//! Agents and users on other hosts than the master.

mod agent_socket;
mod certificates;
mod fleet;
mod own_tokens;
mod snapshots;

use crate::support::Test;

pub fn tests() -> Vec<Test> {
    let suites =
        [agent_socket::tests(), certificates::tests(), own_tokens::tests(), snapshots::tests()];
    suites.into_iter().flatten().collect()
}
