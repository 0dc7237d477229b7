//! `berth usage`: GPU time, granted and busy, by user and queue.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Status;

use super::Master;
use crate::{
    master::store::{JobFilter, Store, StoreError},
    model::{
        AttemptId, Job, Time,
        ledger::{self, Day, GpuTime, LedgerKey},
    },
    rpc::pb,
};

type Charges = Vec<(LedgerKey, GpuTime)>;

pub async fn totals(master: &Master, since: Option<Time>) -> Result<Vec<pb::UsageTotal>, Status> {
    let mut since = since.unwrap_or_default();
    // Once a day's jobs have expired, only the ledger's total for the whole day is left.
    if since < Time::now().minus(master.keep_jobs) {
        since = Day::of(since).start();
    }
    let report = master.engine.call(move |core| Ok(core.cluster.usage_since(since))).await?;
    let mut charges = report.charges;
    if Day::of(since).start() < since {
        charges.extend(rest_of_first_day(master, since, report.live_attempts).await?);
    }
    let mut sums: BTreeMap<(String, String), GpuTime> = BTreeMap::new();
    for (LedgerKey { user, queue, .. }, time) in charges {
        sums.entry((user, queue)).or_default().add(time);
    }
    let total = |((user, queue), time): (_, GpuTime)| pb::UsageTotal {
        user,
        queue,
        granted_seconds: time.granted_seconds,
        measured_seconds: time.measured_seconds,
        busy_seconds: time.busy_seconds,
        mig_seconds: time.mig_seconds,
    };
    Ok(sums.into_iter().map(total).collect())
}

/// The ledger has only whole days, so the day in which `since` falls is summed from stored attempts.
/// Those in `counted` were live a moment ago, and are in the state machine's report.
async fn rest_of_first_day(
    master: &Master,
    since: Time,
    counted: BTreeSet<AttemptId>,
) -> Result<Charges, Status> {
    let filter =
        JobFilter { includes_ended: true, user: None, state: None, not_ended_before: Some(since) };
    let mut charges = Charges::new();
    let mut after = 0;
    loop {
        let filter = filter.clone();
        // A page at a time, so that other queries get their turn at the store.
        let read_page = move |store: &mut Store| {
            let jobs = store.jobs_after(after, &filter)?;
            Ok((jobs.last().map(|job| job.id), first_day_charges(store, &jobs, since)?))
        };
        let (Some(last), page) = master.read(read_page).await? else { return Ok(charges) };
        after = last;
        charges.extend(page.into_iter().filter(|(id, _)| !counted.contains(id)).flat_map(|p| p.1));
    }
}

fn first_day_charges(
    store: &mut Store,
    jobs: &[Job],
    since: Time,
) -> Result<Vec<(AttemptId, Charges)>, StoreError> {
    let day = Day::of(since);
    let may_count = |Job { spec, status, .. }: &&Job| {
        status.submitted < day.end() && (spec.task.gpu_units().is_some() || status.was_updated)
    };
    let mut by_attempt = Vec::new();
    for job in jobs.iter().filter(may_count) {
        for attempt in store.tasks(job.id)?.iter().flat_map(|task| &task.attempts) {
            let Some(ended) = attempt.ended else { continue };
            let mut charges = ledger::charges(job, attempt, since, ended);
            charges.retain(|(key, _)| key.day == day);
            by_attempt.push((attempt.id, charges));
        }
    }
    Ok(by_attempt)
}
