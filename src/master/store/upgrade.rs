//! Rewrites what an earlier format stored. Each step can be cut short and run again.

use std::collections::BTreeSet;

use super::{
    Store, StoreError,
    entry::{self, Entry, Key, LEDGER_IS_FILLED},
    sql::{key, records},
};
use crate::{
    master::cluster::{Change, StoredJob},
    model::{
        JobId, Time,
        ledger::{self, Ledger},
    },
};

/// So few that a batch is one transaction in etcd, where a larger one is written twice.
const RECORDS_AT_ONCE: usize = 120;
/// A job's split writes four records at most.
const JOBS_AT_ONCE: usize = RECORDS_AT_ONCE / 4;
/// For a job's record and its secrets, besides their text.
const JOB_OVERHEAD_BYTES: usize = 2 << 10;

/// The live jobs that an earlier format stored. Fails if etcd has no room to store them again.
pub fn jobs_to_split<'a>(
    store: &mut Store,
    jobs: &'a [StoredJob],
) -> Result<Vec<&'a StoredJob>, StoreError> {
    let old_ids: BTreeSet<JobId> = store
        .with(|db| records(db, "SELECT CAST(job AS TEXT) FROM specs", []))?
        .into_iter()
        .collect();
    let old_jobs: Vec<&StoredJob> = jobs.iter().filter(|s| old_ids.contains(&s.job.id)).collect();
    let mut environments = BTreeSet::new();
    let mut bytes = 0;
    for StoredJob { job, secrets, .. } in &old_jobs {
        bytes += JOB_OVERHEAD_BYTES + job.spec.task.text_bytes();
        if environments.insert(&secrets.environment.digest) {
            bytes += secrets.text_bytes();
        }
    }
    if !old_jobs.is_empty() && !store.has_room_for(bytes) {
        return Err(StoreError::EtcdFull);
    }
    Ok(old_jobs)
}

/// Stores each job as its whole spec, with its secrets apart.
pub fn split_jobs(store: &mut Store, old_jobs: &[&StoredJob]) -> Result<(), StoreError> {
    let mut stored_environments = BTreeSet::new();
    for batch in old_jobs.chunks(JOBS_AT_ONCE) {
        let mut changes = Vec::new();
        for StoredJob { job, secrets, .. } in batch {
            if stored_environments.insert(&secrets.environment.digest) {
                changes.push(Change::Environment(secrets.environment.clone()));
            }
            changes.push(Change::Secrets(job.id, Some(secrets.clone())));
            changes.push(Change::Job(job.clone().into()));
        }
        let mut entries = entry::entries(&changes)?;
        entries.extend(batch.iter().map(|stored| (Key::LegacySpec(stored.job.id), None)));
        store.commit_entries(&entries)?;
    }
    Ok(())
}

/// Builds the usage ledger from the attempts that have ended, if that has never been done.
pub fn fill_ledger(store: &mut Store, ledger: &mut Ledger) -> Result<(), StoreError> {
    if store.other::<bool>(LEDGER_IS_FILLED)?.is_some() {
        return Ok(());
    }
    *ledger = sum_ended_attempts(store)?;
    let changes = ledger.iter().map(|(key, time)| Change::Ledger(key.clone(), *time));
    let mut entries: Vec<Entry> = entry::entries(&changes.collect::<Vec<_>>())?;
    entries.push(entry::put(Key::Other(LEDGER_IS_FILLED.into()), &true)?);
    entries.chunks(RECORDS_AT_ONCE).try_for_each(|batch| store.commit_entries(batch))
}

fn sum_ended_attempts(store: &mut Store) -> Result<Ledger, StoreError> {
    let next_ids = "SELECT CAST(id AS TEXT) FROM jobs WHERE id > ? ORDER BY id LIMIT 500";
    let mut sums = Ledger::new();
    let mut after = 0;
    loop {
        // An empty commit shows that this master is at work, so that it keeps its lease.
        store.commit(&[])?;
        let ids: Vec<JobId> = store.with(|db| records(db, next_ids, [key(after)]))?;
        let Some(&last) = ids.last() else { return Ok(sums) };
        after = last;
        for id in ids {
            match add_job(store, id, &mut sums) {
                // One damaged record of the history must not keep the master from starting.
                Err(error @ StoreError::Damaged { .. }) => {
                    tracing::warn!("job {id} is left out of the usage ledger: {error}");
                }
                result => result?,
            }
        }
    }
}

fn add_job(store: &mut Store, id: JobId, sums: &mut Ledger) -> Result<(), StoreError> {
    let Some(job) = store.job(id)? else {
        return Ok(());
    };
    for attempt in store.tasks(id)?.iter().flat_map(|task| &task.attempts) {
        let Some(ended) = attempt.ended else { continue };
        for (key, time) in ledger::charges(&job, attempt, Time::default(), ended) {
            sums.entry(key).or_default().add(time);
        }
    }
    Ok(())
}
