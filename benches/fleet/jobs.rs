//! Submits jobs whose tasks take one GPU each, and waits for them.

use anyhow::{Context, Result, ensure};
use tokio::task::JoinSet;
use tonic::transport::Channel;

use crate::pb::{self, client_service_client::ClientServiceClient, event::Change};

/// How many jobs may be live at once.
const MAX_LIVE_JOBS: usize = 1000;

fn job(task_count: u32, time_limit_ms: Option<u64>) -> pb::SubmitJobRequest {
    let task = pb::TaskSpec {
        command: vec![b"true".to_vec()],
        resources: [("gpus".to_owned(), 1000)].into(),
        time_limit_ms,
        ..Default::default()
    };
    pb::SubmitJobRequest { task: Some(task), task_count, ..Default::default() }
}

/// Submits jobs with time limits of 1 to 7 hours, and leaves them to wait.
pub async fn queue(channel: Channel, jobs: u64, task_count: u32) -> Result<()> {
    let mut calls = JoinSet::new();
    for number in 0..jobs {
        if calls.len() == MAX_LIVE_JOBS {
            calls.join_next().await.transpose()?.transpose()?;
        }
        let mut client = ClientServiceClient::new(channel.clone());
        let request = job(task_count, Some((1 + number % 7) * 3_600_000));
        calls.spawn(async move { client.submit_job(request).await.map(drop) });
    }
    Ok(calls.join_all().await.into_iter().collect::<Result<_, _>>()?)
}

pub async fn run(channel: Channel, jobs: usize, task_count: u32) -> Result<()> {
    let request = job(task_count, None);
    let mut live = JoinSet::new();
    for _ in 0..jobs {
        if live.len() == MAX_LIVE_JOBS {
            live.join_next().await.transpose()?.transpose()?;
        }
        live.spawn(run_one(ClientServiceClient::new(channel.clone()), request.clone()));
    }
    live.join_all().await.into_iter().collect()
}

/// Submits a job and waits for it, with the calls that `berth submit` and `berth wait` make.
async fn run_one(
    mut client: ClientServiceClient<Channel>,
    request: pb::SubmitJobRequest,
) -> Result<()> {
    let job = client.submit_job(request).await?.into_inner().job;
    let watch = pb::WatchEventsRequest { job: Some(job), after: None, follow: true };
    let mut events = client.watch_events(watch).await?.into_inner();
    let mut last = None;
    while let Some(event) = events.message().await? {
        last = event.change;
    }
    let last = last.context("a job has no events")?;
    ensure!(
        last == Change::JobState(pb::JobState::Completed.into()),
        "job {job} ended as {last:?}"
    );
    Ok(())
}
