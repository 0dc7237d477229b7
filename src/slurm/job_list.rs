//! Berth's jobs in Slurm's words, and the filters that `squeue` and `scancel` share.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use jiff::{Timestamp, tz::TimeZone};

use super::{getopt::Found, job_id::SlurmId};
use crate::{
    cli::{
        client::{Client, answer, collect},
        master_revision,
    },
    rpc::pb::{self, JobState, Reason, WaitReason},
};

pub const FILTER_OPTIONS: &str = "account,A= me name,n= partition,p= qos,q= states,t= user,u=";
const STATES: [(&str, &str); 11] = [
    ("PENDING", "PD"),
    ("RUNNING", "R"),
    ("SUSPENDED", "S"),
    ("CONFIGURING", "CF"),
    ("COMPLETING", "CG"),
    ("COMPLETED", "CD"),
    ("CANCELLED", "CA"),
    ("FAILED", "F"),
    ("TIMEOUT", "TO"),
    ("OUT_OF_MEMORY", "OOM"),
    ("NODE_FAIL", "NF"),
];
/// How long a job that has ended is still listed, as with Slurm's default `MinJobAge`.
const ENDED_JOB_AGE_MS: i64 = 300_000;

pub fn partition(queue: &str) -> &str {
    queue.strip_prefix("root.").unwrap_or(queue)
}

pub fn timestamp(millis: i64) -> Option<String> {
    let time = TimeZone::system().to_datetime(Timestamp::from_millisecond(millis).ok()?);
    Some(time.strftime("%Y-%m-%dT%H:%M:%S").to_string())
}

pub fn state(job: &pb::Job) -> &'static str {
    let is_placed = job.task_counts.is_some_and(|counts| counts.running > 0);
    match (job.state(), job.reason()) {
        (JobState::Accepted, _) if is_placed => "RUNNING",
        (JobState::Accepted | JobState::Unspecified, _) => "PENDING",
        (JobState::Running, _) => "RUNNING",
        (JobState::Failing | JobState::Killing, _) => "COMPLETING",
        (JobState::Completed, _) => "COMPLETED",
        (JobState::Killed, _) | (_, Reason::DependencyFailed) => "CANCELLED",
        (_, Reason::TimeLimit) => "TIMEOUT",
        (_, Reason::MemoryLimit) => "OUT_OF_MEMORY",
        (_, Reason::AgentRebooted | Reason::AgentRemoved) => "NODE_FAIL",
        (JobState::Failed, _) => "FAILED",
    }
}

pub fn short_state(job: &pb::Job) -> &'static str {
    STATES.iter().find(|(long, _)| *long == state(job)).map_or("?", |(_, short)| short)
}

pub fn reason(job: &pb::Job) -> &'static str {
    match job.waiting.as_ref().map(pb::Waiting::reason) {
        Some(WaitReason::Resources) => "Resources",
        Some(WaitReason::Priority) => "Priority",
        Some(WaitReason::QueueLimit) => "AssocGrpTRES",
        Some(WaitReason::UserLimit) => "QOSMaxTRESPerUser",
        Some(WaitReason::Dependency) => "Dependency",
        Some(WaitReason::Held) => "JobHeldUser",
        Some(WaitReason::BeginTime | WaitReason::RetryPause) => "BeginTime",
        Some(WaitReason::NoAgentFits) => "PartitionConfig",
        Some(WaitReason::Image | WaitReason::Unspecified) | None => "None",
    }
}

/// The sum over its nodes, in whole units.
pub fn total(job: &pb::Job, resource: &str) -> u64 {
    let each = job.resources.get(resource).copied().unwrap_or(0).div_ceil(1000);
    each.saturating_mul(job.task_count.into())
}

pub fn nodes(tasks: &[pb::Task]) -> Vec<String> {
    let mut seen = BTreeSet::from([""]);
    tasks.iter().filter(|task| seen.insert(&task.agent)).map(|task| task.agent.clone()).collect()
}

pub fn run_time_ms(job: &pb::Job) -> i64 {
    let until = job.ended_ms.unwrap_or(Timestamp::now().as_millisecond());
    job.started_ms
        .filter(|_| state(job) != "PENDING")
        .map_or(0, |started| until.saturating_sub(started))
}

/// `[D-]HH:MM:SS`.
pub fn clock_time(millis: i64) -> String {
    let all = millis.max(0) / 1000;
    let days = if all < 86_400 { String::new() } else { format!("{}-", all / 86_400) };
    format!("{days}{:02}:{:02}:{:02}", all / 3600 % 24, all / 60 % 60, all % 60)
}

/// The same without leading zeros, down to `M:SS`.
pub fn duration(millis: i64) -> String {
    let full = clock_time(millis);
    let shorter = full.strip_prefix("00:").unwrap_or(&full);
    shorter.strip_prefix('0').unwrap_or(shorter).to_owned()
}

/// The live jobs, and those that have ended since that time, if there is one.
pub async fn since(client: &mut Client, since_ms: Option<i64>) -> Result<Vec<pb::Job>> {
    let request = pb::ListJobsRequest { all: since_ms.is_some(), since_ms, ..Default::default() };
    collect(client.list_jobs(request).await).await
}

/// The jobs that those ids name, by their own ids. An unknown id names none.
pub async fn named(client: &mut Client, ids: &[SlurmId]) -> Result<Vec<pb::Job>> {
    let mut found = BTreeMap::new();
    for job in ids.iter().map(|id| id.job).collect::<BTreeSet<_>>() {
        let first = match client.get_job(pb::GetJobRequest { job }).await {
            Err(status) if status.code() == tonic::Code::NotFound => continue,
            response => answer(response)?.job.unwrap_or_default(),
        };
        let own = SlurmId::of(&first);
        // Anyone can set a tag, so only its owner's jobs are an array's elements.
        if own.job == job && own.index.is_some() {
            let (user, since_ms) = (first.user.clone(), Some(first.submitted_ms));
            let request = pb::ListJobsRequest { all: true, user, since_ms, ..Default::default() };
            let mut others = collect(client.list_jobs(request).await).await?;
            others.retain(|other| SlurmId::of(other).job == job);
            found.extend(others.into_iter().map(|job| (job.id, job)));
        }
        found.insert(first.id, first);
    }
    Ok(found.into_values().filter(|job| ids.iter().any(|id| id.names(job))).collect())
}

/// The live jobs of `ids`, or of all if there are none, that pass the filters among `options`. With
/// `--states`, those that have just ended count too.
pub async fn matching(
    client: &mut Client,
    ids: &[SlurmId],
    options: &[Found],
) -> Result<Vec<pb::Job>> {
    let has_states = options.iter().any(|(name, _)| *name == "states");
    let since_ms = has_states.then(|| Timestamp::now().as_millisecond() - ENDED_JOB_AGE_MS);
    let mut jobs =
        if ids.is_empty() { since(client, since_ms).await? } else { named(client, ids).await? };
    jobs.retain(|job| {
        job.ended_ms.is_none_or(|ended| since_ms.is_some_and(|since| ended >= since))
    });
    filter(client, &mut jobs, options).await?;
    Ok(jobs)
}

/// Options that are no filter are passed over.
pub async fn filter(client: &Client, jobs: &mut Vec<pb::Job>, options: &[Found]) -> Result<()> {
    let caller = master_revision::require_current(client, "Slurm's commands").await?;
    for (name, list) in options {
        let is_listed = |value: &str| list.split(',').any(|listed| listed == value);
        match *name {
            "me" => jobs.retain(|job| job.user == caller),
            "user" => jobs.retain(|job| is_listed(&job.user)),
            "name" => jobs.retain(|job| is_listed(&job.name)),
            "partition" => jobs.retain(|job| is_listed(partition(&job.queue))),
            "account" | "qos" => {
                jobs.retain(|job| job.tags.get(*name).is_some_and(|tag| is_listed(tag)))
            }
            "states" if !list.eq_ignore_ascii_case("all") => {
                let wanted: Vec<&str> = list.split(',').map(state_named).collect::<Result<_>>()?;
                jobs.retain(|job| wanted.contains(&state(job)));
            }
            _ => {}
        }
    }
    Ok(())
}

fn state_named(name: &str) -> Result<&'static str> {
    let found = STATES
        .iter()
        .find(|(long, short)| [long, short].iter().any(|s| s.eq_ignore_ascii_case(name)));
    Ok(found.with_context(|| format!("Invalid job state specified: {name}"))?.0)
}
