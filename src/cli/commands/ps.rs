//! `berth ps`.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use crate::{
    cli::{
        client::MasterFlag,
        flags::job_filter::JobFilter,
        output::{
            json,
            print::{cell, headline, print_json, print_table},
            progress,
        },
    },
    model::{
        GPUS, JobState, Time,
        units::{format_duration, parse_duration},
    },
    rpc::{non_empty, pb},
};

#[derive(clap::Args)]
pub struct Args {
    /// Include jobs that have ended
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    filter: JobFilter,
    /// Live jobs, and those that ended within this time
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print an array of jobs
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

pub async fn run(args: Args) -> Result<u8> {
    let request = pb::ListJobsRequest {
        all: args.all || args.since.is_some() || args.filter.state.is_some_and(JobState::has_ended),
        since_ms: args.since.map(|since| Time::now().minus(since).0),
        ..Default::default()
    };
    let jobs = args.filter.list(&mut args.master.connect().await?, request).await?;
    let jobs: Vec<json::Job> = jobs.into_iter().map(Into::into).collect();
    match args.json {
        true => print_json(&jobs)?,
        false => print_table(
            ["JOB", "NAME", "USER", "QUEUE", "STATE", "TASKS", "GPUS", "TIME", "MESSAGE"],
            jobs.into_iter().map(row),
        )?,
    }
    Ok(0)
}

fn row(job: json::Job) -> [String; 9] {
    let gpus = job.resources.get(GPUS).map_or_else(|| "0".to_owned(), ToString::to_string);
    let until = job.ended.map_or_else(Timestamp::now, |ended| ended.0);
    let run_time =
        job.started.map(|started| format_duration(progress::whole_seconds(started.0, until)));
    let id = job.id.to_string();
    let tasks = job.task_count.to_string();
    let notes = [
        (job.held && job.ended.is_none() && job.waiting.is_none()).then(|| "held".to_owned()),
        progress::task_counts(&job),
        progress::estimate(&job),
        progress::time_left(&job),
        progress::idle_time(&job),
        non_empty(headline(job.message.as_deref())),
    ];
    let message = notes.into_iter().flatten().collect::<Vec<_>>().join("; ");
    let queue = job.queue.strip_prefix("root.").unwrap_or(&job.queue).to_owned();
    [id, job.name, job.user, queue, job.state, tasks, gpus, cell(run_time), message]
}
