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

#[derive(Clone, Copy)]
pub struct RunningTask {
    pub id: TaskId,
    pub attempt: u32,
    /// If this process's task fails, so does this one. Otherwise its ranks need a timeout, because
    /// the shepherd dies with the client's task.
    pub ends_with_client: bool,
}

/// Whether this process runs in a task of `job`.
fn is_inside(job: JobId) -> bool {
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

/// Each running task of `target`, by index. It first waits for those that are
/// being launched: a gang's script may begin a step before the master has heard that any runs.
pub async fn running_tasks(client: &Client, target: Target) -> Result<Vec<RunningTask>> {
    let JobTasks { mut tasks, last_seq, gang } = tasks_of(client, target).await?;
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
        tasks = tasks_of(client, target).await?.tasks;
    }
    tasks.retain(|(_, task)| may_be_running(task.state()));
    ensure!(
        !tasks.is_empty(),
        "{target} is not running\n  help: `berth show {}` says why",
        target.job
    );
    let own = std::env::var("BERTH_TASK").ok().and_then(|own| own.parse().ok());
    let own = own.map(Target::first_task);
    let running = tasks.into_iter().map(|(id, task)| RunningTask {
        id,
        attempt: task.attempt,
        ends_with_client: own.is_some_and(|own| end_together(own, id, gang)),
    });
    Ok(running.collect())
}

/// The tasks of `target` that run now, with no wait for the others.
pub async fn tasks_running_now(client: &Client, target: Target) -> Result<Vec<TaskId>> {
    let tasks = tasks_of(client, target).await?.tasks.into_iter();
    Ok(tasks.filter(|(_, task)| may_be_running(task.state())).map(|(id, _)| id).collect())
}

/// A soft gang may have started its tasks one by one, and then they end one by one.
fn end_together(own: TaskId, other: TaskId, gang: Option<pb::Gang>) -> bool {
    own == other || own.job == other.job && gang.is_some_and(|gang| !gang.soft)
}

struct JobTasks {
    tasks: Vec<(TaskId, pb::Task)>,
    /// The number of the job's last event.
    last_seq: u64,
    gang: Option<pb::Gang>,
}

async fn tasks_of(client: &Client, target: Target) -> Result<JobTasks> {
    let request = pb::GetJobRequest { job: target.job };
    let job = persist(client, |mut client| async move { client.get_job(request).await }).await?;
    let tasks = job.tasks.into_iter().map(|task| (TaskId::from(task.id.unwrap_or_default()), task));
    let tasks: Vec<_> = tasks.filter(|(id, _)| target.includes(id.index)).collect();
    ensure!(!tasks.is_empty(), "there is no {target}");
    let gang = job.job.and_then(|job| job.placement?.gang);
    Ok(JobTasks { tasks, last_seq: job.last_seq, gang })
}

fn is_launching(state: TaskState) -> bool {
    matches!(state, TaskState::TaskStaging | TaskState::TaskStarting)
}

/// An agent that restarts must not shrink a step, so an unreachable task counts.
fn may_be_running(state: TaskState) -> bool {
    matches!(state, TaskState::TaskRunning | TaskState::TaskKilling | TaskState::TaskUnreachable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clients_own_task_and_its_hard_gang_end_with_it() {
        let tasks = [(1, 0), (1, 1), (2, 0)].map(|(job, index)| TaskId { job, index });
        let ending = |gang| tasks.map(|task| end_together(tasks[0], task, gang));
        let gang = |soft| Some(pb::Gang { soft, ..Default::default() });
        assert_eq!(ending(None), [true, false, false]);
        assert_eq!(ending(gang(true)), [true, false, false]);
        assert_eq!(ending(gang(false)), [true, true, false]);
    }
}
