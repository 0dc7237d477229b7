//! `berth submit`.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::{
    cli::{
        client::{Client, MasterFlag, Waiting, answer, failure},
        flags::job::JobArgs,
        output::print::{print_line, say},
    },
    model::{DEFAULT_GRACE, JobSpec, units::format_duration},
    rpc::{CodedError, ErrorCode, pb, transport},
};

/// How long a submission is retried. It outlasts a master's restart, or an election.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    master: MasterFlag,
    #[command(flatten)]
    job: JobArgs,
}

pub async fn run(args: Args) -> Result<u8> {
    let spec = args.job.spec("submit")?;
    let response = submit(&args.master.connect().await?, spec).await?;
    print_line(response.job)?;
    if response.fits_no_agent {
        say(format_args!("warning: job {} will wait: {}", response.job, response.message));
    }
    Ok(0)
}

/// Retries are safe: the master knows a repeated request by its id, and makes no second job.
pub async fn submit(client: &Client, spec: JobSpec) -> Result<pb::SubmitJobResponse> {
    let grace = spec.task.grace;
    let request =
        &pb::SubmitJobRequest { request_id: uuid::Uuid::new_v4().to_string(), ..spec.into() };
    let response = call_until_answered(client.clone(), request).await?;
    let granted = response.grace_ms.map(Duration::from_millis);
    if let Some(most) = granted.filter(|&most| most < grace && grace != DEFAULT_GRACE) {
        say(format_args!(
            "warning: the queue allows a grace period of {} at most",
            format_duration(most)
        ));
    }
    Ok(response)
}

async fn call_until_answered(
    mut client: Client,
    request: &pb::SubmitJobRequest,
) -> Result<pb::SubmitJobResponse> {
    const OUTCOME_UNKNOWN: &str =
        "may or may not have stored the job\n  help: look with `berth ps --all` once it is back";
    let deadline = tokio::time::Instant::now() + SUBMIT_TIMEOUT;
    let mut waiting = Waiting::new();
    // A try that failed may have stored the job all the same.
    let mut is_retry = false;
    loop {
        match tokio::time::timeout_at(deadline, client.submit_job(request.clone())).await {
            Err(_) => bail!("the master has not answered, and {OUTCOME_UNKNOWN}"),
            Ok(Err(status)) if is_etcd_unavailable(&status) && is_retry => {
                bail!("{}; it {OUTCOME_UNKNOWN}", failure(status))
            }
            Ok(Err(status)) if is_etcd_unavailable(&status) => {
                bail!("the job was not stored: {}", failure(status))
            }
            Ok(Err(status)) if transport::is_transient(&status) => waiting.pause(status).await,
            Ok(response) => return answer(response),
        }
        is_retry = true;
    }
}

fn is_etcd_unavailable(status: &tonic::Status) -> bool {
    CodedError::in_status(status).is_some_and(|error| error.code == ErrorCode::EtcdUnavailable)
}
