//! `berth logs`: prints a job's stored output, or follows it.

use std::{collections::BTreeMap, ops::RangeInclusive};

use anyhow::{Result, bail, ensure};

use crate::{
    cli::{
        attach::{follow::Follower, output_reader::OutputReader},
        client::{Client, MasterFlag, answer, collect},
        output::{
            lines::LineFlags,
            print::{headline, say, write_through},
        },
    },
    model::{Offsets, OsText, OutputRange, Stream, TailScanner, Target, TaskId},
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
    /// Only the last N lines of each stream of each task
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Only this attempt, counted from 1
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// Only the tasks that have failed, each under a heading
    #[arg(long, conflicts_with = "follow")]
    failed: bool,
    #[command(flatten)]
    line_flags: LineFlags,
    #[command(flatten)]
    master: MasterFlag,
}

pub async fn run(
    Args { target, follow, tail, attempt, failed, line_flags, master }: Args,
) -> Result<u8> {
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
        Follower {
            only_attempt: attempt,
            tail,
            lines: line_flags,
            ..Follower::new(client, target)
        }
        .until_end()
        .await?;
        return Ok(0);
    }
    if let Some(attempt) =
        attempt.filter(|&wanted| tasks.iter().all(|(_, task)| task.attempt < wanted))
    {
        bail!("{target} has no attempt {attempt}");
    }
    let mut printer =
        Printer { client, line_flags, retries: true, is_incomplete: false, last_lines: None };
    let has_failed = |task: &pb::Task| {
        matches!(task.state(), pb::TaskState::TaskFailed | pb::TaskState::TaskGone)
    };
    let tasks: Vec<_> = tasks.into_iter().filter(|(_, task)| !failed || has_failed(task)).collect();
    if tasks.is_empty() {
        say(format_args!("berth: nothing of {target} has failed"));
    }
    let was_placed = |task: &pb::Task| task.attempt > 1 || !task.agent.is_empty();
    for (id, task) in tasks.into_iter().filter(|(_, task)| was_placed(task)) {
        if failed {
            let item = if task.item.is_empty() {
                String::new()
            } else {
                format!(" ({})", OsText(task.item.clone()))
            };
            say(format_args!("==> task {id}{item}: {} <==", headline(Some(&task.message))));
        }
        let attempts = attempt.unwrap_or(1)..=latest(task).min(task.attempt);
        match tail {
            Some(lines) if attempts.start() < attempts.end() => {
                printer.print_tail(id, attempts, lines).await?
            }
            _ => {
                for attempt in attempts {
                    printer.read(id, attempt, tail, None).await?;
                }
            }
        }
    }
    Ok(u8::from(printer.is_incomplete))
}

struct Printer {
    client: Client,
    line_flags: LineFlags,
    /// False once a daemon has been waited for in vain.
    retries: bool,
    is_incomplete: bool,
    /// What the master has stored of failed attempts. It is read once some output is missing.
    last_lines: Option<BTreeMap<(TaskId, u32), pb::LastLines>>,
}

impl Printer {
    /// Goes back through the attempts until each stream has enough lines.
    async fn print_tail(
        &mut self,
        task: TaskId,
        attempts: RangeInclusive<u32>,
        lines: u64,
    ) -> Result<()> {
        let start_of = |output: &[u8]| TailScanner::new(lines).find_start(output);
        let mut tails: [Vec<u8>; 2] = Default::default();
        for attempt in attempts.rev() {
            let earlier = self.read(task, attempt, Some(lines), Some(Default::default())).await?;
            for (tail, earlier) in tails.iter_mut().zip(earlier.into_iter().flatten()) {
                tail.splice(..0, earlier);
                tail.drain(..start_of(tail).unwrap_or(0));
            }
            // A line end before a stream's tail shows whether that has all its lines.
            if tails.iter().all(|tail| start_of(&[b"\n", &tail[..]].concat()).is_some()) {
                break;
            }
        }
        for (stream, tail) in Stream::BOTH.into_iter().zip(tails) {
            write_through(stream, &tail)?;
        }
        Ok(())
    }

    /// Prints one attempt's output, or adds it to `collected` and returns that.
    async fn read(
        &mut self,
        task: TaskId,
        attempt: u32,
        tail_lines: Option<u64>,
        collected: Option<[Vec<u8>; 2]>,
    ) -> Result<Option<[Vec<u8>; 2]>> {
        let range = OutputRange { tail_lines, ..OutputRange::default() };
        let reader = OutputReader::new(self.client.clone(), task, attempt, range);
        let reader = reader.with_lines(self.line_flags);
        let mut reader = OutputReader { retries: self.retries, collected, ..reader };
        if let Err(why) = reader.copy().await? {
            say(format_args!("error: output of task {task}, attempt {attempt}, is missing: {why}"));
            self.is_incomplete = true;
            if reader.range.from == Offsets::default()
                && let Some(lines) = self.last_lines_of(task, attempt).await
            {
                say("berth: the master has its last lines:");
                reader.write_instead([lines.stdout, lines.stderr]).await?;
            }
        }
        self.retries = reader.retries;
        Ok(reader.collected)
    }

    async fn last_lines_of(&mut self, task: TaskId, attempt: u32) -> Option<pb::LastLines> {
        if self.last_lines.is_none() {
            let request =
                pb::WatchEventsRequest { job: Some(task.job), after: None, follow: false };
            let events = collect(self.client.watch_events(request).await).await.unwrap_or_default();
            let keyed = |event: pb::Event| match event.change? {
                pb::event::Change::Task(pb::TaskChange { index, attempt, .. }) => {
                    Some(((TaskId { index, ..task }, attempt), event.last_lines?))
                }
                _ => None,
            };
            self.last_lines = Some(events.into_iter().filter_map(keyed).collect());
        }
        self.last_lines.as_mut()?.remove(&(task, attempt))
    }
}
