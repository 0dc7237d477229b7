//! Cleans up after an agent that was killed and will never return, such as that of `run --local`.
//!
//! This runs in a process of its own, with no event loop, so it may block.

use std::{io, path::Path};

use super::{
    gpus::claims::Claims,
    links,
    storage::{AttemptDir, Storage},
    tasks::teardown,
};
use crate::{
    os::state_dir::{self, StateDir},
    rpc::Backoff,
    spool::OpenDir,
};

/// Waits for the agent's executors, which end their tasks by themselves once it has died, and then
/// removes their cgroups and claims.
pub async fn clean_up_orphans(state_dir: &Path, dev_root: &Path) -> io::Result<()> {
    let storage = Storage(StateDir::open(state_dir, state_dir::AGENT).map_err(io::Error::other)?);
    storage.make_attempt_dirs()?;
    for attempt in storage.attempts_in(AttemptDir::Live)? {
        until_executor_exits(&OpenDir::open(&storage.dir(AttemptDir::Live, attempt))?).await;
        if let Ok(record) = storage.read_record(attempt) {
            teardown::destroy_cgroups(&record.cgroups);
            Claims::host_wide(dev_root).release(&record.report.gpus, attempt)?;
        }
    }
    if let Some(identity) = storage.read_identity().map_err(io::Error::other)? {
        identity.parent_cgroups.remove_if_unused();
    }
    Ok(())
}

/// This follows the output and not the updates, because an executor stays alive for an agent that
/// is attached to those.
async fn until_executor_exits(dir: &OpenDir) {
    let mut backoff = Backoff::default();
    while let Some(mut executor) = links::executor::connect(dir).await {
        if let Ok(mut progress) = executor.follow_output(tokio_stream::pending()).await {
            while let Ok(Some(_)) = progress.get_mut().message().await {}
        }
        backoff.pause().await;
    }
}
