//! Frees what an ended attempt held.
//!
//! This blocks, for as long as a process is stuck in the driver. It touches cgroups, pins
//! and claims.

use std::{thread, time::Duration};

use crate::{
    agent::gpus::claims::Claims,
    containerizer::{Cgroups, Cpusets},
    model::AttemptId,
    os::crash_point,
};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The claims go last, because a GPU is free only once every process that could open it is gone.
pub fn tear_down(
    attempt: AttemptId,
    cgroups: &Cgroups,
    gpus: &[String],
    claims: &Claims,
    cpusets: &Cpusets,
) {
    destroy_cgroups(cgroups);
    crash_point::reach("teardown:cgroups-removed");
    if let Err(error) = cpusets.release_ended() {
        tracing::warn!("cannot give pinned CPUs back to the other tasks: {error}");
    }
    if let Err(error) = claims.release(gpus, attempt) {
        tracing::warn!("cannot drop the claims of the attempt {attempt}: {error}");
    }
    crash_point::reach("teardown:claims-dropped");
}

/// Kills the processes in `cgroups` and removes them, trying again until that succeeds.
pub fn destroy_cgroups(cgroups: &Cgroups) {
    let mut delay = FIRST_RETRY_DELAY;
    while cgroups.exists() {
        if let Err(error) = cgroups.destroy() {
            tracing::warn!("{error}");
            thread::sleep(delay);
            delay = (delay * 2).min(MAX_RETRY_DELAY);
        }
    }
}
