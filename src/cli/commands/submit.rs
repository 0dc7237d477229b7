//! `berth submit`.

use std::{sync::Once, time::Duration};

use anyhow::{Result, anyhow, bail};

use super::dry_run;
use crate::{
    cli::{
        client::{Client, MasterFlag, Waiting, answer, failure},
        flags::job::{JobArgs, Submission},
        master_revision,
        output::{
            json,
            print::{print_json, print_line, say},
        },
        snapshot::Snapshot,
    },
    model::{DEFAULT_GRACE, JobId, JobSpec, units::format_duration},
    rpc::{CodedError, ErrorCode, non_empty, pb, transport},
};

/// How long a submission is retried. It outlasts a master's restart, or an election.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    master: MasterFlag,
    /// Print an object with the job's id, and why it waits if it does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: JobArgs,
}

/// What `--json` prints. Each field is as `berth ps --json` has it.
#[derive(serde::Serialize)]
struct Submitted {
    id: u64,
    message: Option<String>,
    waiting: Option<json::Waiting>,
}

impl From<pb::SubmitJobResponse> for Submitted {
    fn from(response: pb::SubmitJobResponse) -> Self {
        let waiting = response.waiting.map(Into::into);
        Self { id: response.job, message: non_empty(response.message), waiting }
    }
}

/// The master refused the only request that it was sent, so no job exists.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct NotStored(anyhow::Error);

pub async fn run(args: Args) -> Result<u8> {
    let submission = args.job.submission("submit")?;
    submit_and_print(&args.master.connect().await?, submission, args.json).await
}

pub async fn submit_and_print(client: &Client, submission: Submission, json: bool) -> Result<u8> {
    if submission.is_dry_run {
        return dry_run::check(client.clone(), submission.spec, json).await;
    }
    let has_dependencies = submission.spec.placement.dependencies().next().is_some();
    let response = submit(client, submission.spec).await?;
    match json {
        true => print_json(&Submitted::from(response.clone()))?,
        false => print_line(response.job)?,
    }
    if response.fits_no_agent {
        say(format_args!("warning: job {} will wait: {}", response.job, response.message));
    } else if has_dependencies && response.message.is_empty() {
        warn_of_failed_dependency(client.clone(), response.job).await;
    }
    Ok(0)
}

/// The job is stored by now, so no error here fails the command.
async fn warn_of_failed_dependency(mut client: Client, id: JobId) {
    let job = answer(client.get_job(pb::GetJobRequest { job: id }).await).ok().and_then(|r| r.job);
    if let Some(job) = job.filter(|job| job.reason() == pb::Reason::DependencyFailed) {
        say(format_args!("warning: job {id} will not run: {}", job.message));
    }
}

pub async fn submit(client: &Client, spec: JobSpec) -> Result<pb::SubmitJobResponse> {
    send(client, prepare(client, spec).await?).await
}

/// A job that is ready to be sent to the master.
pub struct Prepared {
    spec: JobSpec,
    snapshot: Option<Snapshot>,
}

/// This may take long, and stores no job.
pub async fn prepare(client: &Client, mut spec: JobSpec) -> Result<Prepared> {
    if spec.needs_newer_master() {
        let master = master_revision::describe_current(client, "one of this job's flags").await?;
        if !spec.notify.is_empty() && !master.notifies {
            // An array is many submissions.
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                say("warning: nobody will be notified, since the master has no --notify program")
            });
        }
    }
    let snapshot = Snapshot::take_if_wanted(&mut spec).await?;
    Ok(Prepared { spec, snapshot })
}

/// Retries are safe: the master knows a repeated request by its id, and makes no second job.
pub async fn send(client: &Client, prepared: Prepared) -> Result<pb::SubmitJobResponse> {
    let Prepared { spec, snapshot } = prepared;
    let grace = spec.task.grace;
    let request =
        &pb::SubmitJobRequest { request_id: uuid::Uuid::new_v4().to_string(), ..spec.into() };
    let response = call_until_answered(client.clone(), request).await;
    match (snapshot, &response) {
        (Some(snapshot), Ok(stored)) => snapshot.on_submitted(client, stored.job).await,
        (Some(snapshot), Err(error)) if error.is::<NotStored>() => snapshot.discard(),
        _ => {}
    }
    let response = response?;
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
                bail!(NotStored(anyhow!("the job was not stored: {}", failure(status))))
            }
            Ok(Err(status)) if transport::is_transient(&status) => waiting.pause(status).await,
            Ok(Err(status)) if !is_retry => bail!(NotStored(failure(status))),
            Ok(response) => return answer(response),
        }
        is_retry = true;
    }
}

fn is_etcd_unavailable(status: &tonic::Status) -> bool {
    CodedError::in_status(status).is_some_and(|error| error.code == ErrorCode::EtcdUnavailable)
}
