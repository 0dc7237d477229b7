//! Clears up after an agent that was killed and will never return, as that of `run --local`.

use std::{io, path::Path};

use super::{
    gpus::claims::Claims,
    links,
    real_host::destroy_patiently,
    storage::{AttemptDir, Storage},
};
use crate::{
    os::state_dir::{self, StateDir},
    rpc::Backoff,
    spool::OpenDir,
};

/// Its executors end their tasks by themselves.
pub async fn clean_up_orphans(state_dir: &Path, dev_root: &Path) -> io::Result<()> {
    let storage = Storage(StateDir::open(state_dir, state_dir::AGENT).map_err(io::Error::other)?);
    storage.make_shelves()?;
    for attempt in storage.attempts_on(AttemptDir::Live)? {
        let dir = OpenDir::open(&storage.dir(AttemptDir::Live, attempt))?;
        let mut backoff = Backoff::default();
        while let Some(mut executor) = links::executor::connect(&dir).await {
            if let Ok(mut progress) = executor.follow_output(tokio_stream::pending()).await {
                while let Ok(Some(_)) = progress.get_mut().message().await {}
            }
            backoff.pause().await;
        }
        if let Ok(record) = storage.read_record(attempt) {
            destroy_patiently(record.cgroups).await;
            Claims::host_wide(dev_root).release(&record.report.gpus, attempt)?;
        }
    }
    if let Some(identity) = storage.read_identity().map_err(io::Error::other)? {
        identity.parent_cgroups.remove_if_unused();
    }
    Ok(())
}
