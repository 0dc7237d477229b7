//! `sacct`: lists jobs, also those that have ended.

use anyhow::{Context, Result, bail, ensure};
use jiff::{Timestamp, civil, tz::TimeZone};

use crate::{
    cli::{
        client::{MasterFlag, answer},
        output::print::print_line,
    },
    model::{CPUS, printable},
    rpc::pb,
    slurm::{
        getopt, hostlist,
        job_id::SlurmId,
        job_list::{self, partition, state, timestamp},
    },
};

const OPTIONS: &str = "accounts,A= allocations,X allusers,a clusters,M= delimiter= endtime,E= \
    format,o= jobs,j= name= noheader,n parsable,p parsable2,P partition,r= qos,q= starttime,S= \
    state,s= user,u=";
const DEFAULT_FORMAT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
/// Each with its width. A negative one aligns it to the left.
const FIELDS: [(&str, i16); 19] = [
    ("JobID", -12),
    ("JobIDRaw", -12),
    ("JobName", 10),
    ("Partition", 10),
    ("Account", 10),
    ("AllocCPUS", 10),
    ("NCPUS", 10),
    ("NNodes", 8),
    ("NodeList", 15),
    ("State", 10),
    ("ExitCode", 8),
    ("User", 9),
    ("QOS", 10),
    ("Comment", 14),
    ("Elapsed", 10),
    ("Timelimit", 10),
    ("Submit", 19),
    ("Start", 19),
    ("End", 19),
];

pub async fn run(words: &[String]) -> Result<u8> {
    let (options, operands) = getopt::anywhere(&getopt::specs(OPTIONS).collect::<Vec<_>>(), words)?;
    ensure!(operands.is_empty(), "Unknown arguments: {}", operands.join(" "));
    let all_of = |wanted: &str| -> Vec<&str> {
        options.iter().filter(|(name, _)| *name == wanted).map(|(_, value)| &**value).collect()
    };
    let has = |name: &str| !all_of(name).is_empty();
    let format = if has("format") { all_of("format").join(",") } else { DEFAULT_FORMAT.to_owned() };
    let columns = format.split(',').filter(|name| !name.is_empty()).map(column);
    let columns: Vec<(&str, i16)> = columns.collect::<Result<_>>()?;

    let mut client = MasterFlag::from_environment()?.connect().await?;
    let mut filters = options.clone();
    for (name, _) in &mut filters {
        *name = match *name {
            "accounts" => "account",
            "state" => "states",
            other => other,
        };
    }
    let mut jobs = if has("jobs") {
        job_list::named(&mut client, &SlurmId::list(&all_of("jobs").join(","))?).await?
    } else {
        if !has("user") && !has("allusers") && !nix::unistd::getuid().is_root() {
            filters.push(("me", String::new()));
        }
        let since = moment(all_of("starttime").last().unwrap_or(&"midnight"))?;
        job_list::since(&mut client, Some(since)).await?
    };
    job_list::filter(&client, &mut jobs, &filters).await?;
    if let Some(until) = all_of("endtime").last().copied().map(moment).transpose()? {
        jobs.retain(|job| job.submitted_ms <= until);
    }

    let delimiter = all_of("delimiter").last().copied().unwrap_or("|");
    let is_parsable = has("parsable") || has("parsable2");
    let print = |value_of: &dyn Fn(&str, i16) -> String| {
        let cells = columns
            .iter()
            .map(|&(name, width)| (printable(&value_of(name, width)).into_owned(), width));
        let cells: Vec<String> =
            cells.map(|(text, width)| if is_parsable { text } else { fit(&text, width) }).collect();
        let separator = if is_parsable { delimiter } else { " " };
        print_line(cells.join(separator) + if has("parsable2") { "" } else { separator })
    };
    if !has("noheader") {
        let fitted =
            |width: i16| if is_parsable { usize::MAX } else { width.unsigned_abs().into() };
        print(&|name, width| name.chars().take(fitted(width)).collect())?;
        if !is_parsable {
            print(&|_, width| "-".repeat(width.unsigned_abs().into()))?;
        }
    }
    let needs_tasks = columns.iter().any(|(name, _)| ["NodeList", "ExitCode"].contains(name));
    for job in jobs {
        let mut tasks = Vec::new();
        if needs_tasks && state(&job) != "PENDING" {
            tasks = answer(client.get_job(pb::GetJobRequest { job: job.id }).await)?.tasks;
        }
        print(&|name, _| value(&job, &tasks, name))?;
    }
    Ok(0)
}

/// `NAME` or `NAME%WIDTH`.
fn column(text: &str) -> Result<(&'static str, i16)> {
    let (name, width) = text.split_once('%').map_or((text, None), |(n, w)| (n, Some(w)));
    let field = FIELDS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    let &(name, default) =
        field.with_context(|| format!("Berth does not have the field {name}"))?;
    Ok((
        name,
        width.map_or(Ok(default), str::parse).with_context(|| format!("{text} has no width"))?,
    ))
}

fn fit(text: &str, width: i16) -> String {
    let size = usize::from(width.unsigned_abs());
    match (text.chars().count() > size, width < 0) {
        (true, _) => format!("{text:.*}+", size.saturating_sub(1)),
        (_, true) => format!("{text:size$}"),
        _ => format!("{text:>size$}"),
    }
}

/// In milliseconds since 1970.
fn moment(text: &str) -> Result<i64> {
    let (now, zone) = (Timestamp::now(), TimeZone::system());
    if let Some(ago) = text.strip_prefix("now") {
        let seconds = match ago.strip_prefix('-') {
            Some(ago) => crate::slurm::values::seconds_with_unit(ago)?,
            None if ago.is_empty() => 0,
            None => bail!("expected a time such as now-2days"),
        };
        return Ok(now.as_millisecond() - seconds as i64 * 1000);
    }
    let local: civil::DateTime = match text {
        "midnight" | "today" => zone.to_datetime(now).date().into(),
        _ if text.contains('T') => text.parse()?,
        _ => text.parse::<civil::Date>()?.into(),
    };
    Ok(zone.to_timestamp(local)?.as_millisecond())
}

fn value(job: &pb::Job, tasks: &[pb::Task], field: &str) -> String {
    let tag = |name: &str| job.tags.get(name).cloned().unwrap_or_default();
    let time = |millis: Option<i64>| millis.and_then(timestamp).unwrap_or("Unknown".to_owned());
    let nodes = job_list::nodes(tasks);
    let first = tasks.first().cloned().unwrap_or_default();
    match field {
        "JobID" => SlurmId::of(job).to_string(),
        "JobIDRaw" => job.id.to_string(),
        "JobName" => job.name.clone(),
        "Partition" => partition(&job.queue).to_owned(),
        "Account" => tag("account"),
        "QOS" => tag("qos"),
        "Comment" => tag("comment"),
        "AllocCPUS" | "NCPUS" => job_list::total(job, CPUS).to_string(),
        "NNodes" => job.task_count.to_string(),
        "NodeList" if nodes.is_empty() => "None assigned".to_owned(),
        "NodeList" => hostlist::compress(&nodes),
        "State" if job.state() == pb::JobState::Killing => "CANCELLED".to_owned(),
        "State" if state(job) == "COMPLETING" => "RUNNING".to_owned(),
        "State" => state(job).to_owned(),
        "ExitCode" => format!("{}:{}", first.exit_code(), first.signal()),
        "User" => job.user.clone(),
        "Elapsed" => job_list::clock_time(job_list::run_time_ms(job)),
        "Timelimit" => {
            job.time_limit_ms.map_or("UNLIMITED".to_owned(), |ms| job_list::clock_time(ms as i64))
        }
        "Submit" => time(Some(job.submitted_ms)),
        "Start" => time(job.started_ms),
        _ => time(job.ended_ms),
    }
}
