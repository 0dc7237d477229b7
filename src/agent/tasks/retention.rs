//! Removes the output of ended attempts when it is old, or when the disk runs low.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use crate::agent::storage::{AttemptDir, Storage};
use crate::{model::AttemptId, os::disk, spool::OpenDir};

const LOOK_EVERY: Duration = Duration::from_secs(2);
const SWEEP_EVERY: Duration = Duration::from_secs(3600);
/// Even on a full disk, a `berth run` that has fallen behind gets this long to come for its output.
const LEAST_KEPT: Duration = Duration::from_secs(10);

pub async fn run(storage: Arc<Storage>, keep: Duration) {
    let mut last_sweep: Option<Instant> = None;
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let is_due = last_sweep.is_none_or(|last| last.elapsed() >= SWEEP_EVERY.min(keep));
        if is_due || !disk::has_room_for_old_output(storage.root()) {
            last_sweep = Some(Instant::now());
            let storage = storage.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || sweep(&storage, keep)).await
            {
                tracing::warn!("cannot remove old output: {error}");
            }
        }
    }
}

fn sweep(storage: &Storage, keep: Duration) -> io::Result<()> {
    let with_end = |attempt: AttemptId| {
        Some((storage.dir(AttemptDir::Ended, attempt).metadata().ok()?.modified().ok()?, attempt))
    };
    let mut ended: Vec<(SystemTime, AttemptId)> =
        storage.attempts_on(AttemptDir::Ended)?.into_iter().filter_map(with_end).collect();
    ended.sort_unstable();
    let mut removed = 0;
    for (end, attempt) in ended {
        let age = end.elapsed().unwrap_or_default();
        if age < keep && (age < LEAST_KEPT || disk::has_room_for_old_output(storage.root())) {
            break;
        }
        let dir = storage.dir(AttemptDir::Ended, attempt);
        let pinned = OpenDir::open(&dir)?;
        // Otherwise someone is reading it.
        if pinned.file().try_lock().is_ok() {
            fs_err::remove_dir_all(dir)?;
            removed += 1;
        }
    }
    if removed > 0 {
        tracing::info!("removed the output of {removed} attempt(s)");
    }
    Ok(())
}
