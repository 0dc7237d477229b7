//! `berth kill`.

use std::{cmp::Reverse, time::Duration};

use anyhow::Result;
use tokio::task::JoinSet;
use tonic::Code;

use crate::{
    cli::{
        client::{Client, MasterFlag, answer, failure},
        exit::usage_error,
        flags::job_filter::JobFilter,
        output::print::say,
    },
    model::{Target, units::parse_duration},
    rpc::pb,
};

/// Calls that arrive together share one of the master's commits.
const CALLS_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Jobs, such as 42, or single tasks, such as 42.0
    #[arg(value_name = "JOB|TASK", required_unless_present = "filter", conflicts_with = "filter")]
    targets: Vec<Target>,
    #[command(flatten)]
    filter: JobFilter,
    /// How long between SIGTERM and SIGKILL [default: the job's own]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    grace: Option<Duration>,
    #[command(flatten)]
    master: MasterFlag,
}

/// If one target cannot be killed, the others still are.
pub async fn run(args: Args) -> Result<u8> {
    // An unset variable in a script must not match everyone.
    if args.filter.user.as_deref() == Some("") {
        usage_error("kill", "--user is empty");
    }
    let mut client = args.master.connect().await?;
    let grace_ms = args.grace.map(|grace| grace.as_millis() as u64);
    if args.targets.is_empty() {
        return kill_matching(client, &args.filter, grace_ms).await;
    }
    let mut code = 0;
    for Target { job, index } in args.targets {
        let request = pb::KillJobRequest { job, index, grace_ms };
        if let Err(error) = answer(client.kill_job(request).await) {
            say(format_args!("error: {error}"));
            code = 1;
        }
    }
    Ok(code)
}

async fn kill_matching(
    mut client: Client,
    filter: &JobFilter,
    grace_ms: Option<u64>,
) -> Result<u8> {
    let mut jobs = filter.list(&mut client, pb::ListJobsRequest::default()).await?;
    // No job may start because another has ended. So the waiting ones go first, the newest first,
    // and one that comes after another is killed before any older one is.
    jobs.sort_by_key(|job| (job.waiting.is_none(), Reverse(job.id)));
    let is_dependent = |job: &pb::Job| {
        job.waiting.as_ref().is_some_and(|w| w.reason() == pb::WaitReason::Dependency)
    };
    let together =
        jobs.chunk_by(|a, b| !is_dependent(a) && a.waiting.is_some() == b.waiting.is_some());
    let mut killed = 0;
    for batch in together.flat_map(|jobs| jobs.chunks(CALLS_AT_ONCE)) {
        let mut calls = JoinSet::new();
        for job in batch {
            let request = pb::KillJobRequest { job: job.id, index: None, grace_ms };
            let mut client = client.clone();
            calls.spawn(async move { client.kill_job(request).await });
        }
        for result in calls.join_all().await {
            match result {
                Ok(_) => killed += 1,
                Err(status) if status.code() == Code::PermissionDenied => {}
                Err(status) => {
                    return Err(failure(status).context(format!("killed only {killed} job(s)")));
                }
            }
        }
    }
    match jobs.len() - killed {
        0 => say(format_args!("berth: killed {killed} job(s)")),
        others => {
            say(format_args!("berth: killed {killed} job(s), and left {others} of other users"))
        }
    }
    Ok(0)
}
