//! Finds the tasks in which a step can run.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use tonic::Status;

use crate::{
    cli::client::{Client, EventFeed, MasterFlag, Waiting, persist},
    model::{JobId, Target, TaskId},
    rpc::pb::{self, TaskState, event::Change},
};

/// How long a job's script waits for a master or an agent that restarts just as a step begins.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether this process runs in a task of `job`.
pub fn is_inside(job: JobId) -> bool {
    std::env::var("BERTH_JOB").is_ok_and(|own| own == job.to_string())
}

/// Inside the job, this keeps trying, since no user is there to try again.
pub async fn connect(master: &MasterFlag, job: JobId) -> Result<Client> {
    let mut waiting = Waiting::new();
    loop {
        match master.connect().await {
            Err(error) if is_inside(job) && waiting.since.elapsed() < CONNECT_TIMEOUT => {
                waiting.pause(Status::unavailable(format!("{error:#}"))).await
            }
            connected => return connected,
        }
    }
}

/// Each running task of `target` with its attempt, by index. It first waits for those that are
/// being launched: a gang's script may begin a step before the master has heard that any runs.
pub async fn running_tasks(client: &Client, target: Target) -> Result<Vec<(TaskId, u32)>> {
    let (mut tasks, last_seq) = tasks_of(client, target).await?;
    let launching = tasks.iter().filter(|(_, task)| is_launching(task.state()));
    let mut launching: BTreeSet<u32> = launching.map(|(id, _)| id.index).collect();
    if !launching.is_empty() {
        let request =
            pb::WatchEventsRequest { job: Some(target.job), after: Some(last_seq), follow: true };
        let mut events = EventFeed::new(client.clone(), request);
        while !launching.is_empty() {
            if let Some(Change::Task(task)) = events.next_of_job().await?.change
                && !is_launching(task.state())
            {
                launching.remove(&task.index);
            }
        }
        (tasks, _) = tasks_of(client, target).await?;
    }
    tasks.retain(|(_, task)| may_be_running(task.state()));
    ensure!(
        !tasks.is_empty(),
        "{target} is not running\n  help: `berth show {}` says why",
        target.job
    );
    Ok(tasks.into_iter().map(|(id, task)| (id, task.attempt)).collect())
}

/// Also returns the number of the job's last event.
async fn tasks_of(client: &Client, target: Target) -> Result<(Vec<(TaskId, pb::Task)>, u64)> {
    let request = pb::GetJobRequest { job: target.job };
    let job = persist(client, |mut client| async move { client.get_job(request).await }).await?;
    let tasks = job.tasks.into_iter().map(|task| (TaskId::from(task.id.unwrap_or_default()), task));
    let tasks: Vec<_> = tasks.filter(|(id, _)| target.includes(id.index)).collect();
    ensure!(!tasks.is_empty(), "there is no {target}");
    Ok((tasks, job.last_seq))
}

fn is_launching(state: TaskState) -> bool {
    matches!(state, TaskState::TaskStaging | TaskState::TaskStarting)
}

/// An agent that restarts must not shrink a step, so an unreachable task counts.
fn may_be_running(state: TaskState) -> bool {
    matches!(state, TaskState::TaskRunning | TaskState::TaskKilling | TaskState::TaskUnreachable)
}
