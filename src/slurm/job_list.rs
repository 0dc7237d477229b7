//! Finds the jobs that a command's ids and filters mean.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    env,
};

use anyhow::Result;
use tokio::task::JoinSet;

use super::{
    array::Array,
    getopt::Options,
    hostlist,
    job_id::{INDEX_TAG, SlurmId},
    job_row::{JobRow, partition, state_named},
    values,
};
use crate::{
    cli::{
        client::{Client, answer, collect},
        master_revision,
    },
    model::{JobId, Time},
    rpc::pb,
};

pub const FILTER_OPTIONS: &str =
    "account,A= me name,n= nodelist,w= partition,p= qos,q= states,t= user,u=";
/// How long a job that has ended is still listed, as with Slurm's default `MinJobAge`.
pub const ENDED_JOB_AGE_MS: i64 = 300_000;
const CALLS_AT_ONCE: usize = 32;

/// Such as `41,42_[1-3,7]`.
pub fn ids(text: &str) -> Result<Vec<SlurmId>> {
    let mut ids = Vec::new();
    for entry in hostlist::entries(text) {
        match entry.split_once("_[") {
            Some((job, indexes)) => {
                let (job, array) =
                    (job.parse::<SlurmId>()?.job, indexes.trim_end_matches(']').parse::<Array>()?);
                ids.extend(
                    array.indexes.into_iter().map(|index| SlurmId { job, index: Some(index) }),
                );
            }
            None => ids.push(own_element(entry).map_or_else(|| entry.parse(), Ok)?),
        }
    }
    Ok(ids)
}

/// The first element has its array's id. When it names itself, it does not mean the others.
fn own_element(id: &str) -> Option<SlurmId> {
    let is_own = ["SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID"]
        .iter()
        .all(|name| env::var(name).is_ok_and(|own| own == id));
    format!("{id}_{}", env::var("SLURM_ARRAY_TASK_ID").ok().filter(|_| is_own)?).parse().ok()
}

/// Anyone can set a tag. A job that claims to be in another user's array must not be listed by that id,
/// which a script may go on to cancel.
async fn checked_rows(client: &mut Client, jobs: Vec<pb::Job>) -> Result<Vec<JobRow>> {
    let mut owners: BTreeMap<JobId, Option<String>> =
        jobs.iter().map(|job| (job.id, Some(job.user.clone()))).collect();
    let mut rows = Vec::new();
    for mut job in jobs {
        let array = SlurmId::of(&job).job;
        let owner = match owners.entry(array) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(get(client, array).await?.map(|job| job.user)),
        };
        if array > job.id || owner.as_ref().is_some_and(|owner| *owner != job.user) {
            job.tags.remove(INDEX_TAG);
        }
        rows.push(job.into());
    }
    Ok(rows)
}

async fn get(client: &mut Client, job: JobId) -> Result<Option<pb::Job>> {
    match client.get_job(pb::GetJobRequest { job }).await {
        Err(status) if status.code() == tonic::Code::NotFound => Ok(None),
        response => Ok(answer(response)?.job),
    }
}

/// The live jobs, and those that have ended since that time, if there is one.
pub async fn since(client: &mut Client, since_ms: Option<i64>) -> Result<Vec<JobRow>> {
    let request = pb::ListJobsRequest { all: since_ms.is_some(), since_ms, ..Default::default() };
    let jobs = collect(client.list_jobs(request).await).await?;
    checked_rows(client, jobs).await
}

/// The jobs that those ids name, by their own ids. An unknown id names none.
pub async fn named(client: &mut Client, ids: &[SlurmId]) -> Result<Vec<JobRow>> {
    let ids: BTreeSet<SlurmId> = ids.iter().copied().collect();
    let mut found = BTreeMap::new();
    for job in ids.iter().map(|id| id.job).collect::<BTreeSet<_>>() {
        let Some(first) = get(client, job).await? else { continue };
        let own = SlurmId::of(&first);
        if own.job == job && own.index.is_some() {
            let (user, since_ms) = (first.user.clone(), Some(first.submitted_ms));
            let request = pb::ListJobsRequest { all: true, user, since_ms, ..Default::default() };
            let mut others = collect(client.list_jobs(request).await).await?;
            others.retain(|other| SlurmId::of(other).job == job);
            found.extend(others.into_iter().map(|job| (job.id, job)));
        }
        found.insert(first.id, first);
    }
    let is_named = |job: &pb::Job| SlurmId::all_of(job).iter().any(|id| ids.contains(id));
    checked_rows(client, found.into_values().filter(is_named).collect()).await
}

/// The live jobs of `ids`, or of all if there are none, that pass the filters among `options`. With
/// `--states`, those that have just ended count too.
pub async fn matching(
    client: &mut Client,
    ids: &[SlurmId],
    options: &Options,
) -> Result<Vec<JobRow>> {
    let since_ms = options.has("states").then(|| Time::now().0 - ENDED_JOB_AGE_MS);
    let mut rows =
        if ids.is_empty() { since(client, since_ms).await? } else { named(client, ids).await? };
    rows.retain(|row| {
        row.job.ended_ms.is_none_or(|ended| since_ms.is_some_and(|since| ended >= since))
    });
    filter(client, &mut rows, options).await?;
    Ok(rows)
}

/// Options that are no filter are passed over.
pub async fn filter(client: &Client, rows: &mut Vec<JobRow>, options: &Options) -> Result<()> {
    let caller = master_revision::require_current(client, "Slurm's commands").await?;
    for (name, list) in &options.0 {
        let is_listed = |value: &str| list.split(',').any(|listed| listed == value);
        match *name {
            "me" => rows.retain(|row| row.job.user == caller),
            "user" => {
                let names: Vec<String> = list.split(',').map(user_name).collect();
                rows.retain(|row| names.contains(&row.job.user));
            }
            "name" | "jobname" => rows.retain(|row| is_listed(&row.job.name)),
            "partition" => rows.retain(|row| is_listed(partition(&row.job.queue))),
            "account" | "accounts" => rows.retain(|row| is_listed(&row.tag("account"))),
            "qos" => rows.retain(|row| is_listed(&row.tag("qos"))),
            "states" | "state" if !list.eq_ignore_ascii_case("all") => {
                let wanted: Vec<&str> = list.split(',').map(state_named).collect::<Result<_>>()?;
                rows.retain(|row| wanted.contains(&row.state()));
            }
            "nodelist" => {
                let wanted: BTreeSet<String> = hostlist::expand(list)?.into_iter().collect();
                add_tasks(client, rows).await?;
                rows.retain(|row| row.nodes().iter().any(|node| wanted.contains(node)));
            }
            "clusters" => values::clusters(list)?,
            _ => {}
        }
    }
    Ok(())
}

fn user_name(name_or_uid: &str) -> String {
    let by_uid = |uid| nix::unistd::User::from_uid(nix::unistd::Uid::from_raw(uid)).ok()?;
    name_or_uid.parse().ok().and_then(by_uid).map_or(name_or_uid.to_owned(), |user| user.name)
}

/// Fills in the tasks of the jobs that do not wait.
pub async fn add_tasks(client: &Client, rows: &mut [JobRow]) -> Result<()> {
    let mut lacking: Vec<&mut JobRow> =
        rows.iter_mut().filter(|row| !row.is_pending() && row.tasks.is_empty()).collect();
    for batch in lacking.chunks_mut(CALLS_AT_ONCE) {
        let get = |(place, row): (usize, &&mut JobRow)| {
            let (mut client, request) = (client.clone(), pb::GetJobRequest { job: row.job.id });
            async move { (place, client.get_job(request).await) }
        };
        for (place, response) in
            batch.iter().enumerate().map(get).collect::<JoinSet<_>>().join_all().await
        {
            batch[place].tasks = answer(response)?.tasks;
        }
    }
    Ok(())
}

/// Gives the elements of an array that have yet to start one row, or two if some are held.
pub fn merge_arrays(rows: Vec<JobRow>) -> Vec<JobRow> {
    let mut merged: Vec<JobRow> = Vec::new();
    let mut places: BTreeMap<_, usize> = BTreeMap::new();
    for row in rows {
        if row.indexes.is_empty() || !row.is_pending() || row.job.started_ms.is_some() {
            merged.push(row);
            continue;
        }
        match places.entry((row.job.user.clone(), SlurmId::of(&row.job).job, row.job.held)) {
            Entry::Occupied(place) => merged[*place.get()].indexes.extend(row.indexes),
            Entry::Vacant(place) => {
                place.insert(merged.len());
                merged.push(row);
            }
        }
    }
    merged
}
