//! Rewrites what an earlier format stored. Each step can be cut short and run again.

use std::collections::BTreeSet;

use super::{
    JobFilter, Store, StoreError,
    entry::{self, Entry, Key, LEDGER_IS_FILLED},
    sql::records,
};
use crate::{
    master::cluster::{Change, StoredJob},
    model::{
        JobId, Time,
        ledger::{self, Ledger},
    },
};

const RECORDS_AT_ONCE: usize = 500;

/// Stores each live job of an earlier format as its whole spec, with its secrets apart.
pub fn split_live_jobs(store: &mut Store, jobs: &[StoredJob]) -> Result<(), StoreError> {
    let old_ids: BTreeSet<JobId> = store
        .with(|db| records(db, "SELECT CAST(job AS TEXT) FROM specs", []))?
        .into_iter()
        .collect();
    let old_jobs: Vec<&StoredJob> = jobs.iter().filter(|s| old_ids.contains(&s.job.id)).collect();
    let mut stored_environments = BTreeSet::new();
    for batch in old_jobs.chunks(RECORDS_AT_ONCE) {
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
    let all = JobFilter { includes_ended: true, user: None, state: None, not_ended_before: None };
    let mut sums = Ledger::new();
    let mut after = 0;
    loop {
        // An empty commit shows that this master is at work, so that it keeps its lease.
        store.commit(&[])?;
        let jobs = store.jobs_after(after, &all)?;
        let Some(last) = jobs.last() else { return Ok(sums) };
        after = last.id;
        for job in jobs.iter().filter(|job| job.spec.task.gpu_units().is_some()) {
            for attempt in store.tasks(job.id)?.iter().flat_map(|task| &task.runs) {
                let Some(ended) = attempt.ended else { continue };
                for (key, time) in ledger::charges(job, attempt, Time::default(), ended) {
                    sums.entry(key).or_default().add(time);
                }
            }
        }
    }
}
