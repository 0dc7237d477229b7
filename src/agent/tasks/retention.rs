//! Removes the output of ended attempts when it is old, or when the disk runs low.
//!
//! A background task, with one blocking job at a time. It touches only the `ended` directory.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::{sync::mpsc::UnboundedSender, task::spawn_blocking};

use crate::{
    agent::{
        event::Event,
        storage::{AttemptDir, Storage},
    },
    model::AttemptId,
    os::disk,
    spool::OpenDir,
};

const FREE_SPACE_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How often old output is looked for while there is room, unless `--keep-output` is shorter.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// Even on a full disk, a `berth run` that has fallen behind gets this long to come for its output.
const MIN_RETENTION: Duration = Duration::from_secs(10);

pub async fn run(storage: Arc<Storage>, keep: Duration, events: UnboundedSender<Event>) {
    let mut last_sweep: Option<Instant> = None;
    loop {
        tokio::time::sleep(FREE_SPACE_CHECK_INTERVAL).await;
        let is_due = last_sweep.is_none_or(|last| last.elapsed() >= SWEEP_INTERVAL.min(keep));
        if is_due {
            last_sweep = Some(Instant::now());
        }
        let storage = storage.clone();
        let events = events.clone();
        let job = spawn_blocking(move || {
            if is_due || !disk::has_room_for_old_output(storage.root()) {
                sweep(&storage, keep, &events);
            }
        });
        job.await.ok();
    }
}

fn sweep(storage: &Storage, keep: Duration, events: &UnboundedSender<Event>) {
    let mut removed = Vec::new();
    if let Err(error) = remove_oldest(storage, keep, &mut removed) {
        tracing::warn!("cannot remove old output: {error}");
    }
    if !removed.is_empty() {
        tracing::info!("removed the output of {} attempt(s)", removed.len());
        events.send(Event::Expired(removed)).ok();
    }
}

/// An attempt's age is wall time, from its directory's timestamp, since it spans restarts.
fn remove_oldest(
    storage: &Storage,
    keep: Duration,
    removed: &mut Vec<AttemptId>,
) -> io::Result<()> {
    let with_end_time = |attempt: AttemptId| {
        let metadata = storage.dir(AttemptDir::Ended, attempt).metadata().ok()?;
        Some((metadata.modified().ok()?, attempt))
    };
    let mut ended: Vec<(SystemTime, AttemptId)> =
        storage.attempts_in(AttemptDir::Ended)?.into_iter().filter_map(with_end_time).collect();
    ended.sort_unstable();
    for (end_time, attempt) in ended {
        let age = end_time.elapsed().unwrap_or_default();
        if age < keep && (age < MIN_RETENTION || disk::has_room_for_old_output(storage.root())) {
            break;
        }
        let path = storage.dir(AttemptDir::Ended, attempt);
        let dir = OpenDir::open(&path)?;
        // A reader of the output holds a shared lock.
        if dir.file().try_lock().is_ok() {
            fs_err::remove_dir_all(path)?;
            removed.push(attempt);
        }
    }
    Ok(())
}
