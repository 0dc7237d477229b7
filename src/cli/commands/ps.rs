//! `berth ps`.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use strum::VariantNames;

use crate::{
    cli::{
        client::{MasterFlag, collect},
        output::{
            json,
            print::{headline, print_json, print_table},
        },
    },
    model::{
        GPUS, JobState, Time,
        units::{format_duration, parse_duration},
    },
    rpc::{WireEnum, pb},
};

#[derive(clap::Args)]
pub struct Args {
    /// Include jobs that have ended
    #[arg(short, long)]
    all: bool,
    /// Only this user's
    #[arg(long, value_name = "U")]
    user: Option<String>,
    /// Only those in this state, ended or not
    #[arg(long, value_name = "S", value_parser = job_state)]
    state: Option<JobState>,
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
        all: args.all || args.since.is_some() || args.state.is_some_and(JobState::has_ended),
        user: args.user.unwrap_or_default(),
        state: args.state.map_or(0, JobState::to_wire),
        since_ms: args.since.map(|since| Time::now().minus(since).0),
    };
    let jobs = collect(args.master.connect().await?.list_jobs(request).await).await?;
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
    let run_time = job.started.map(|started| {
        let seconds = until.duration_since(started.0).as_secs();
        format_duration(Duration::from_secs(seconds.try_into().unwrap_or(0)))
    });
    let id = job.id.to_string();
    let tasks = job.task_count.to_string();
    let message = headline(job.message.as_deref());
    let queue = job.queue.strip_prefix("root.").unwrap_or(&job.queue).to_owned();
    [id, job.name, job.user, queue, job.state, tasks, gpus, run_time.unwrap_or_default(), message]
}

fn job_state(text: &str) -> Result<JobState> {
    text.parse().ok().with_context(|| format!("expected one of {}", JobState::VARIANTS.join(", ")))
}
