//! `scontrol update`, `hold` and their like.

use anyhow::{Context, Result, bail, ensure};

use crate::{
    cli::{
        client::{Client, answer},
        flags::job::values as berth,
        output::print::say,
    },
    model::{MEM, wire::encode_duration},
    rpc::pb::{self, change_agent_request::Change, update_job_request::Time as NewTime},
    slurm::{getopt::Options, hostlist, job_id::SlurmId, job_list, job_row::JobRow, values},
};

/// A key in lower case, and its value.
type Setting<'a> = (String, &'a str);

pub async fn act(mut client: Client, verb: &str, ids: &[SlurmId]) -> Result<()> {
    let mut rows = live_jobs(&mut client, ids).await?;
    // The elements of an array that still wait need no requeue.
    if verb.starts_with("requeue") && rows.iter().any(|row| !row.is_pending()) {
        rows.retain(|row| !row.is_pending());
    }
    for_each(rows, async |&pb::Job { id: job, .. }: &pb::Job| {
        if verb == "top" {
            let request = pb::UpdateJobRequest { job, first: true, ..Default::default() };
            answer(client.update_job(request).await)?;
        } else if verb != "requeue" {
            answer(client.hold_job(pb::HoldJobRequest { job, release: verb == "release" }).await)?;
        }
        if verb.starts_with("requeue") {
            answer(client.requeue_job(pb::RequeueJobRequest { job, index: None }).await)?;
        }
        Ok(())
    })
    .await
}

/// If one job cannot be changed, the others still are. The error is the first.
async fn for_each(
    rows: Vec<JobRow>,
    mut change: impl AsyncFnMut(&pb::Job) -> Result<()>,
) -> Result<()> {
    let mut errors = Vec::new();
    for row in &rows {
        errors.extend(change(&row.job).await.err());
    }
    let (failed, all) = (errors.len(), rows.len());
    match errors.into_iter().next() {
        Some(first) if all > 1 => {
            Err(first.context(format!("{failed} of {all} jobs are unchanged")))
        }
        first => first.map_or(Ok(()), Err),
    }
}

async fn live_jobs(client: &mut Client, ids: &[SlurmId]) -> Result<Vec<JobRow>> {
    let first = ids.first().context("No job identification provided")?;
    let rows = job_list::matching(client, ids, &Options::default()).await?;
    if rows.is_empty() {
        let ended = job_list::named(client, ids).await?;
        let id = ended.first().context("Invalid job id specified")?.job.id;
        bail!("Job has already finished for job {first}\n  help: `berth retry {id}` runs it again");
    }
    Ok(rows)
}

pub async fn update(client: Client, words: &[String]) -> Result<()> {
    let mut settings: Vec<Setting<'_>> = Vec::new();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let setting = word.split_once('=').or_else(|| Some((word, words.next()?)));
        let (key, value) = setting.with_context(|| format!("{word} has no value"))?;
        settings.push((key.to_ascii_lowercase(), value));
    }
    let mut take =
        |keys: [&str; 2]| settings.extract_if(.., |(key, _)| keys.contains(&&**key)).last();
    if let Some((_, ids)) = take(["job", "jobid"]) {
        update_jobs(client, &job_list::ids(ids)?, &settings).await
    } else if let Some((_, names)) = take(["node", "nodename"]) {
        update_nodes(client, names, &settings).await
    } else {
        bail!(
            "Berth's `scontrol update` takes JobId= or NodeName=\n  help: partitions are in the queue file"
        )
    }
}

async fn update_jobs(mut client: Client, ids: &[SlurmId], settings: &[Setting<'_>]) -> Result<()> {
    ensure!(!settings.is_empty(), "No changes specified");
    let rows = live_jobs(&mut client, ids).await?;
    for_each(rows, async |job: &pb::Job| {
        let mut request = pb::UpdateJobRequest { job: job.id, ..Default::default() };
        for (key, value) in settings {
            set(&mut request, job, key, value).with_context(|| format!("{key}={value}"))?;
        }
        for agent in answer(client.update_job(request).await)?.unreached_agents {
            say(format_args!(
                "scontrol: warning: {agent} is away, and keeps the old limit until it is back"
            ));
        }
        Ok(())
    })
    .await
}

fn set(request: &mut pb::UpdateJobRequest, job: &pb::Job, key: &str, value: &str) -> Result<()> {
    match key {
        "timelimit" | "timelimit+" | "timelimit-" => {
            request.time = Some(new_time(job, &format!("{}{value}", &key["timelimit".len()..]))?)
        }
        "name" | "jobname" => request.name = Some(value.to_owned()),
        "partition" => request.queue = Some(value.to_owned()),
        "nice" => request.priority = Some(values::priority(value)?),
        "priority" => request.priority = Some(value.parse()?),
        "starttime" => request.begin_ms = Some(berth::time(&values::begin(value)?)?.0),
        "minmemorynode" => {
            request.resources.extend([(MEM.to_owned(), values::memory(value)? * 1000)])
        }
        "arraytaskthrottle" => {
            let has_one =
                job.placement.as_ref().is_some_and(|placement| placement.throttle.is_some());
            ensure!(has_one, "Berth changes only a limit that the array was submitted with");
            request.throttle_limit = if value == "0" { u32::MAX } else { values::count(value)? };
        }
        _ => bail!(
            "Berth can update TimeLimit, JobName, Partition, Nice, Priority, StartTime, MinMemoryNode \
             and ArrayTaskThrottle"
        ),
    }
    Ok(())
}

/// `TIME`, `+TIME` or `-TIME`.
fn new_time(job: &pb::Job, text: &str) -> Result<NewTime> {
    let time = values::time_limit(text.strip_prefix(['+', '-']).unwrap_or(text))?;
    let millis = encode_duration(time.context("Berth cannot take a job's time limit away")?);
    Ok(match text.chars().next() {
        Some('+') => NewTime::ExtraTimeMs(millis),
        Some('-') => {
            let left = job.time_limit_ms.and_then(|limit| limit.checked_sub(millis));
            NewTime::TimeLimitMs(left.context("the job has no such time to lose")?)
        }
        _ => NewTime::TimeLimitMs(millis),
    })
}

async fn update_nodes(mut client: Client, names: &str, settings: &[Setting<'_>]) -> Result<()> {
    const TAKES: &str = "of a node, Berth can update State=DRAIN with a Reason, and State=RESUME";
    let mut request = pb::ChangeAgentRequest::default();
    for (key, value) in settings {
        match (&**key, &*value.to_ascii_lowercase()) {
            ("state", "drain") => request.set_change(Change::Drain),
            ("state", "resume" | "undrain" | "idle") => request.set_change(Change::Resume),
            ("reason", _) => request.reason = (*value).to_owned(),
            _ => bail!(TAKES),
        }
    }
    ensure!(request.change() != Change::Unspecified, TAKES);
    for name in hostlist::expand(names)? {
        answer(client.change_agent(pb::ChangeAgentRequest { name, ..request.clone() }).await)?;
    }
    Ok(())
}
