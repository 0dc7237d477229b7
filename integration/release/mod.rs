//! Compatibility with the release, commit ceba611. Its clients, masters, agents and running
//! executors work with current peers, and what it stored opens whole.
//!
//! The release takes an unknown image name for one on Docker Hub, so each test that runs it has a
//! network namespace of its own.

mod binary;
mod etcd;
mod executors;
mod fixtures;
mod inside_a_job;
mod json;
mod mixed_versions;
mod new_flags;
mod reconnects;
mod upgrades;

use crate::support::Test;

pub fn tests() -> Vec<Test> {
    let suites = [
        executors::tests(),
        fixtures::tests(),
        inside_a_job::tests(),
        mixed_versions::tests(),
        new_flags::tests(),
        reconnects::tests(),
        upgrades::tests(),
    ];
    suites.into_iter().flatten().collect()
}
