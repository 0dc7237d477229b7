//! `berth logs`, and the reading of one attempt's output.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tonic::{Code, Status};

use super::{
    client::{Client, MasterFlag, Waiting, answer, failure},
    follow::Follower,
    terminal::{say, write_through},
};
use crate::{
    model::{OutputRange, Stream, Target, TaskId},
    rpc::{WireEnum, pb, transport},
};

/// Without `-f`: long enough for a daemon to restart.
const PATIENCE: Duration = Duration::from_secs(5);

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
            if let Err(why) =
                (Reader { client: client.clone(), task: id, attempt, range }).copy().await?
            {
                say(format_args!(
                    "error: output of task {id}, attempt {attempt}, is missing: {why}"
                ));
                code = 1;
            }
        }
    }
    Ok(code)
}

pub struct Reader {
    pub client: Client,
    pub task: TaskId,
    pub attempt: u32,
    pub range: OutputRange,
}

impl Reader {
    /// Writes each byte once, to the stream that it came from, however often the connection breaks.
    /// The inner error says why output is missing, which need not stop the caller.
    pub async fn copy(mut self) -> Result<Result<(), String>> {
        let mut waiting: Option<Waiting> = None;
        loop {
            let before = self.range.from;
            let Err(status) = self.copy_until_broken().await? else { return Ok(Ok(())) };
            waiting.take_if(|_| self.range.from != before);
            // Those who follow are told of a lost master or agent by the events.
            let waiting = waiting.get_or_insert_with(|| Waiting::new().quietly(self.range.follow));
            match transport::is_transient(&status) {
                true if self.range.follow || waiting.since.elapsed() < PATIENCE => {
                    waiting.pause(status).await
                }
                false if status.code() != Code::NotFound => return Err(failure(status)),
                _ => return Ok(Err(failure(status).to_string())),
            }
        }
    }

    async fn copy_until_broken(&mut self) -> Result<Result<(), Status>> {
        let (task, range) = (Some(self.task.into()), Some(self.range.into()));
        let mut pieces = match self
            .client
            .read_output(pb::ReadOutputRequest { task, attempt: self.attempt, range })
            .await
        {
            Ok(response) => response.into_inner(),
            Err(status) => return Ok(Err(status)),
        };
        loop {
            match pieces.message().await {
                Ok(Some(piece)) => self.write(piece).await?,
                ended => return Ok(ended.map(drop)),
            }
        }
    }

    async fn write(&mut self, piece: pb::OutputPiece) -> Result<()> {
        let Some(stream) = Stream::from_wire(piece.stream) else { return Ok(()) };
        if piece.dropped > 0 {
            say(format_args!(
                "berth: {} bytes of task {}'s {stream} were dropped here",
                piece.dropped, self.task
            ));
        }
        // Once the second stream's start is known too, the offsets say where we are.
        self.range.tail_lines.take_if(|_| stream == Stream::Stderr);
        self.range.from[stream] = piece.offset.saturating_add(piece.data.len() as u64);
        Ok(tokio::task::spawn_blocking(move || write_through(stream, &piece.data)).await??)
    }
}
