//! `berth ps`.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tokio_stream::StreamExt;

use crate::{
    cli::{
        client::MasterFlag,
        flags::job_filter::JobFilter,
        output::{
            json,
            print::{Columns, cell, headline, print_json},
            progress,
        },
    },
    model::{
        GPUS, JobState, Time, short_queue_name,
        units::{format_duration, parse_duration},
    },
    rpc::{non_empty, pb},
};

const HEADER: [&str; 9] =
    ["JOB", "NAME", "USER", "QUEUE", "STATE", "TASKS", "GPUS", "TIME", "MESSAGE"];
const ROWS_AT_ONCE: usize = 1000;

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
    let mut client = args.master.connect().await?;
    if args.json {
        let jobs = args.filter.list(&mut client, request).await?;
        print_json(&jobs.into_iter().map(json::Job::from).collect::<Vec<_>>())?;
        return Ok(0);
    }
    let mut jobs = args.filter.stream(&mut client, request).await?;
    let mut columns = Columns::new(0..HEADER.len());
    let mut rows = vec![HEADER.map(str::to_owned)];
    while let Some(job) = jobs.try_next().await? {
        if rows.len() == ROWS_AT_ONCE {
            columns.print(rows.drain(..))?;
        }
        rows.push(row(job.into()));
    }
    columns.print(rows)?;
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
    let queue = short_queue_name(&job.queue).to_owned();
    [id, job.name, job.user, queue, job.state, tasks, gpus, cell(run_time), message]
}
