//! `berth usage`: the time that jobs have had, by user, queue and day.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Status;

use super::Master;
use crate::{
    master::store::{JobFilter, Store, StoreError},
    model::{
        AttemptId, Job, Time,
        ledger::{self, Charge, Day, LedgerKey},
    },
    rpc::pb,
};

type Charges = Vec<(LedgerKey, Charge)>;

/// The user, the queue and, if it is asked for, the day.
type Sums = BTreeMap<(String, String, Option<Day>), Charge>;

pub async fn totals(
    master: &Master,
    request: pb::GetUsageRequest,
) -> Result<Vec<pb::UsageTotal>, Status> {
    let pb::GetUsageRequest { since_ms, until_ms, by_day, with_cpus_alone } = request;
    let mut sums = sums_since(master, Time(since_ms.unwrap_or(0)), by_day).await?;
    if let Some(until) = until_ms.map(Time).filter(|&until| until < Time::now()) {
        for (key, later) in sums_since(master, until, by_day).await? {
            sums.entry(key).or_default().subtract(later);
        }
    }
    // A subtraction can leave a rounding error where there was no time.
    let has = |seconds: f64| seconds > 1e-4;
    sums.retain(|_, sum| {
        has(sum.granted_seconds + sum.mig_seconds) || (with_cpus_alone && has(sum.cpu_seconds))
    });
    let total = |((user, queue, day), sum): ((_, _, Option<Day>), Charge)| pb::UsageTotal {
        user,
        queue,
        granted_seconds: sum.granted_seconds,
        measured_seconds: sum.measured_seconds,
        busy_seconds: sum.busy_seconds,
        mig_seconds: sum.mig_seconds,
        cpu_seconds: sum.cpu_seconds,
        starts: sum.starts,
        wait_seconds: sum.wait_seconds,
        day_ms: day.map(|day| day.start().0),
    };
    Ok(sums.into_iter().map(total).collect())
}

async fn sums_since(master: &Master, since: Time, by_day: bool) -> Result<Sums, Status> {
    let mut since = since.max(Time::default());
    // Once a day's jobs have expired, only the ledger's total for the whole day is left.
    if since < Time::now().minus(master.keep_jobs) {
        since = Day::of(since).start();
    }
    let report = master.engine.call(move |core| Ok(core.cluster.usage_since(since))).await?;
    let mut charges = report.charges;
    if Day::of(since).start() < since {
        charges.extend(rest_of_first_day(master, since, report.live_attempts).await?);
    }
    let mut sums = Sums::new();
    for (LedgerKey { user, queue, day }, charge) in charges {
        sums.entry((user, queue, by_day.then_some(day))).or_default().add(charge);
    }
    Ok(sums)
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
    let mut by_attempt = Vec::new();
    for job in jobs.iter().filter(|job| job.status.submitted < day.end()) {
        for attempt in store.tasks(job.id)?.iter().flat_map(|task| &task.attempts) {
            let Some(ended) = attempt.ended else { continue };
            let mut charges = ledger::charges(job, attempt, since, ended);
            charges.retain(|(key, _)| key.day == day);
            by_attempt.push((attempt.id, charges));
        }
    }
    Ok(by_attempt)
}
