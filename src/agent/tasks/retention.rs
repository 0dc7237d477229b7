//! Removes what ended attempts have left, when it is old or when the disk runs low: their output,
//! and their temporary folders.
//!
//! Each is a background task, with one blocking job at a time.

use std::{
    fs::Metadata,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant, UNIX_EPOCH},
};

use tokio::{sync::mpsc::UnboundedSender, task::spawn_blocking};

use super::output_share::OutputShares;
use crate::{
    agent::{
        event::Event,
        storage::{AttemptDir, Storage},
    },
    containerizer::scratch,
    model::{AttemptId, ExpiryClock, Now, Time},
    os::disk,
};

const FREE_SPACE_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How often old output is looked for while there is room, unless `--keep-output` is shorter.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// Even on a full disk, a `berth run` that has fallen behind gets this long to come for its output.
const MIN_RETENTION: Duration = Duration::from_secs(10);

/// How long a temporary folder that its task has left stays.
const SCRATCH_RETENTION: Duration = Duration::from_hours(10 * 24);

/// A directory that may be removed, with the time at which it was last changed.
type Candidate = (Time, PathBuf);

pub async fn expire_output(storage: Arc<Storage>, keep: Duration, events: UnboundedSender<Event>) {
    let on_removed = |removed: Vec<PathBuf>| {
        tracing::info!("removed the output of {} attempt(s)", removed.len());
        let ids = removed.iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok());
        events.send(Event::Expired(ids.collect())).ok();
    };
    let is_attempt = |name: &str| name.parse::<AttemptId>().is_ok();
    let parent = storage.parent_dir(AttemptDir::Ended);
    let shares = Mutex::new(OutputShares::default());
    let enforce_shares = move || {
        let mut removed = Vec::new();
        let remove = |dir: &Path| {
            let age =
                dir.metadata().and_then(|dir| dir.modified()).map(|changed| changed.elapsed());
            let is_removed =
                matches!(age, Ok(Ok(age)) if age >= MIN_RETENTION) && remove_or_warn(dir);
            removed.extend(is_removed.then(|| dir.to_owned()));
            is_removed
        };
        if let Err(error) =
            shares.lock().unwrap_or_else(PoisonError::into_inner).enforce(&storage, remove)
        {
            tracing::debug!("cannot limit each user's output: {error}");
        }
        removed
    };
    sweep_for_ever(parent, is_attempt, keep, Arc::new(enforce_shares), on_removed).await;
}

pub async fn expire_scratch(dir: PathBuf) {
    let on_removed =
        |removed: Vec<PathBuf>| tracing::info!("removed {} temporary folder(s)", removed.len());
    sweep_for_ever(dir, scratch::is_name, SCRATCH_RETENTION, Arc::new(Vec::new), on_removed).await;
}

/// `remove_first` runs before each sweep, and returns what it has removed.
async fn sweep_for_ever(
    parent: PathBuf,
    is_ours: fn(&str) -> bool,
    keep: Duration,
    remove_first: Arc<dyn Fn() -> Vec<PathBuf> + Send + Sync>,
    on_removed: impl Fn(Vec<PathBuf>),
) {
    let mut last_sweep: Option<Instant> = None;
    let mut clock: Option<ExpiryClock> = None;
    loop {
        tokio::time::sleep(FREE_SPACE_CHECK_INTERVAL).await;
        let is_due = last_sweep.is_none_or(|last| last.elapsed() >= SWEEP_INTERVAL.min(keep));
        if is_due {
            last_sweep = Some(Instant::now());
        }
        let (parent, remove_first) = (parent.clone(), remove_first.clone());
        let job = spawn_blocking(move || {
            let mut removed = remove_first();
            if !is_due && disk::has_room_for_old_output(&parent) {
                return (clock, removed);
            }
            let candidates = list(&parent, is_ours);
            let newest_before = |time| candidates.iter().map(|c| c.0).rfind(|&t| t < time);
            let mut clock = clock.unwrap_or_else(|| ExpiryClock::new(Now::read(), newest_before));
            let now = clock.read(Now::read());
            removed.extend(remove_oldest(&parent, candidates, now, keep));
            (Some(clock), removed)
        });
        let removed;
        (clock, removed) = job.await.unwrap_or_default();
        if !removed.is_empty() {
            on_removed(removed);
        }
    }
}

/// Oldest first. The age is by the directory's timestamp, since it spans restarts.
fn list(parent: &Path, is_ours: fn(&str) -> bool) -> Vec<Candidate> {
    let entries = fs_err::read_dir(parent).inspect_err(|error| tracing::warn!("{error}"));
    let candidate = |entry: fs_err::DirEntry| {
        let metadata = entry.metadata().ok().filter(Metadata::is_dir)?;
        let changed = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some((Time::default().plus(changed), entry.path()))
    };
    let entries = entries.into_iter().flatten().flatten();
    let ours = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_ours));
    let mut candidates: Vec<Candidate> = ours.filter_map(candidate).collect();
    candidates.sort_unstable();
    candidates
}

fn remove_oldest(
    parent: &Path,
    candidates: Vec<Candidate>,
    now: Time,
    keep: Duration,
) -> Vec<PathBuf> {
    let mut removed = Vec::new();
    for (changed, path) in candidates {
        let is_expired = now.since(changed) >= keep;
        let must_make_room = || {
            Time::now().since(changed) >= MIN_RETENTION && !disk::has_room_for_old_output(parent)
        };
        if !is_expired && !must_make_room() {
            break;
        }
        if remove_or_warn(&path) {
            removed.push(path);
        }
    }
    removed
}

fn remove_or_warn(path: &Path) -> bool {
    let warn = |error: &io::Error| tracing::warn!("cannot remove {}: {error}", path.display());
    remove_unless_in_use(path).inspect_err(warn).unwrap_or(false)
}

/// A reader of output holds a shared lock on its directory, and so does an executor on its task's
/// temporary folder.
fn remove_unless_in_use(path: &Path) -> io::Result<bool> {
    let dir = disk::open_dir_nofollow(path)?;
    if dir.try_lock().is_err() {
        return Ok(false);
    }
    disk::remove_owners_files(path).map(|()| true)
}
