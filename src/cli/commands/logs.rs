//! `berth logs`: prints a job's stored output, or follows it.

use anyhow::{Result, bail, ensure};

use crate::{
    cli::{
        attach::{follow::Follower, output_reader::OutputReader},
        client::{MasterFlag, answer},
        output::print::say,
    },
    model::{OutputRange, Target, TaskId},
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// A job, such as 42, or one of its tasks, such as 42.0
    #[arg(value_name = "JOB|TASK")]
    target: Target,
    /// Go on until it ends
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines of each stream of each task's latest attempt
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Only this attempt, counted from 1
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    #[command(flatten)]
    master: MasterFlag,
}

pub async fn run(Args { target, follow, tail, attempt, master }: Args) -> Result<u8> {
    let mut client = master.connect().await?;
    let job = answer(client.get_job(pb::GetJobRequest { job: target.job }).await)?;
    let tasks = job.tasks.iter().map(|task| (TaskId::from(task.id.unwrap_or_default()), task));
    let tasks: Vec<(TaskId, &pb::Task)> =
        tasks.filter(|(id, _)| target.includes(id.index)).collect();
    ensure!(!tasks.is_empty(), "there is no {target}");
    // A task that waits for a retry has its latest output in the attempt before.
    let latest = |task: &pb::Task| {
        let is_waiting = task.state() == pb::TaskState::TaskPending && task.attempt > 1;
        attempt.unwrap_or(task.attempt - u32::from(is_waiting))
    };
    if follow {
        let tail = tail.map(|lines| {
            (lines, tasks.iter().map(|(id, task)| (id.index, latest(task))).collect())
        });
        Follower { only_attempt: attempt, tail, ..Follower::new(client, target) }
            .until_end()
            .await?;
        return Ok(0);
    }
    if let Some(attempt) =
        attempt.filter(|&wanted| tasks.iter().all(|(_, task)| task.attempt < wanted))
    {
        bail!("{target} has no attempt {attempt}");
    }
    let mut code = 0;
    let was_placed = |task: &pb::Task| task.attempt > 1 || !task.agent.is_empty();
    for (id, task) in tasks.into_iter().filter(|(_, task)| was_placed(task)) {
        let first = if attempt.is_some() || tail.is_some() { latest(task) } else { 1 };
        for attempt in first..=latest(task).min(task.attempt) {
            let range = OutputRange { tail_lines: tail, ..OutputRange::default() };
            let reader = OutputReader { client: client.clone(), task: id, attempt, range };
            if let Err(why) = reader.copy().await? {
                say(format_args!(
                    "error: output of task {id}, attempt {attempt}, is missing: {why}"
                ));
                code = 1;
            }
        }
    }
    Ok(code)
}
