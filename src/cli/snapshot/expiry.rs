//! Removes a user's old snapshots. Only the master knows whether a job still needs one.

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use tokio::{task::spawn_blocking, time::timeout_at};

use super::manifest;
use crate::{
    cli::{
        client::{Client, answer, collect},
        output::print::say,
    },
    model::{JobId, Time},
    rpc::pb,
};

/// Ends the name of a copy until it is complete.
pub const PARTIAL_SUFFIX: &str = ".berth-partial";
/// After this long, the client that was making a copy has surely died.
const PARTIAL_LIFETIME: Duration = Duration::from_secs(86_400);
/// How soon the master is asked again about an old snapshot that had to stay.
const RECHECK_INTERVAL: Duration = Duration::from_secs(86_400);
/// How long a submission waits for the removal. The next submission takes up what is left.
const TIME_LIMIT: Duration = Duration::from_secs(3);

/// `own_job` is any job of this user's, which shows by what name the master knows them.
pub async fn remove_expired(
    client: Client,
    own_job: JobId,
    store: PathBuf,
    keep: Duration,
) -> Result<()> {
    let deadline = Instant::now() + TIME_LIMIT;
    let removal = remove_until(deadline, client, own_job, store, keep);
    timeout_at(deadline.into(), removal).await.unwrap_or(Ok(()))
}

async fn remove_until(
    deadline: Instant,
    mut client: Client,
    own_job: JobId,
    store: PathBuf,
    keep: Duration,
) -> Result<()> {
    let mut old = spawn_blocking(move || find_old(&store, keep)).await??;
    if old.is_empty() {
        return Ok(());
    }
    let own_job = answer(client.get_job(pb::GetJobRequest { job: own_job }).await)?.job;
    let user = own_job.unwrap_or_default().user;
    let request = pb::ListJobsRequest { all: true, user, ..Default::default() };
    let jobs = collect(client.list_jobs(request).await).await?;
    // One that always takes too long must not keep the others from their turn.
    fastrand::shuffle(&mut old);
    spawn_blocking(move || {
        for snapshot in old.into_iter().take_while(|_| Instant::now() < deadline) {
            if let Err(error) = remove_if_expired(&snapshot, &jobs, keep) {
                say(format_args!("warning: cannot remove an old snapshot: {error:#}"));
            }
        }
    })
    .await?;
    Ok(())
}

/// This user's snapshots whose manifest is older than `keep`. Removes abandoned partial copies.
fn find_old(store: &Path, keep: Duration) -> Result<Vec<PathBuf>> {
    let own_uid = rustix::process::geteuid().as_raw();
    let is_own_and_older = |path: &Path, age: Duration| {
        path.symlink_metadata().is_ok_and(|found| {
            found.uid() == own_uid && Time::now().since(Time(found.mtime() * 1000)) > age
        })
    };
    let mut old = Vec::new();
    for entry in fs_err::read_dir(store)? {
        let path = entry?.path();
        if path.is_symlink() || !is_own_and_older(&path, Duration::ZERO) {
            continue;
        } else if path.as_os_str().as_bytes().ends_with(PARTIAL_SUFFIX.as_bytes()) {
            if is_own_and_older(&path, PARTIAL_LIFETIME) {
                fs_err::remove_dir_all(&path)?;
            }
        } else if is_own_and_older(&manifest::path(&path), keep) {
            old.push(path);
        }
    }
    Ok(old)
}

fn remove_if_expired(snapshot: &Path, jobs: &[pb::Job], keep: Duration) -> Result<()> {
    if !has_expired(snapshot, jobs, Time::now().minus(keep)) {
        // Listing a user's jobs is too costly to do for each job of a sweep.
        let looks_made_at = SystemTime::now() - keep + RECHECK_INTERVAL;
        File::open(manifest::path(snapshot))?.set_modified(looks_made_at)?;
    } else if !manifest::remove_unchanged(snapshot)? {
        let path = snapshot.display();
        say(format_args!("berth: an old snapshot has expired; what its job wrote stays in {path}"));
    }
    Ok(())
}

/// A snapshot of which this master knows no job has not expired: it may be another cluster's.
fn has_expired(snapshot: &Path, jobs: &[pb::Job], cutoff: Time) -> bool {
    // A name is unique, whereas hosts may reach the same folder by different paths.
    let runs_there = |job: &&pb::Job| {
        let workdir = Path::new(OsStr::from_bytes(&job.workdir));
        workdir.iter().any(|part| Some(part) == snapshot.file_name())
    };
    let ends = jobs.iter().filter(runs_there).map(|job| job.ended_ms.unwrap_or(i64::MAX));
    ends.max().is_some_and(|last| last < cutoff.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_expires_only_when_all_of_its_jobs_ended_long_ago() {
        let job = |workdir: &str, ended_ms| pb::Job {
            workdir: workdir.into(),
            ended_ms,
            ..Default::default()
        };
        let expired = |jobs: &[pb::Job]| has_expired(Path::new("/s/one"), jobs, Time(100));
        let old = job("/s/one/src", Some(99));
        assert!(expired(&[old.clone(), job("/s/one2", None)]));
        assert!(!expired(&[old.clone(), job("/s/one", Some(100))]));
        assert!(!expired(&[old, job("/mnt/s/one", None)]));
        assert!(!expired(&[job("/s/two", Some(1))]));
    }
}
