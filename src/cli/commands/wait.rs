//! `berth wait`. It reads the history, so no state is too brief or too long ago to be seen.

use std::time::Duration;

use anyhow::{Result, ensure};
use strum::VariantNames;
use tokio::time::{Instant, timeout_at};

use crate::{
    cli::{
        attach::follow::ends,
        client::{Client, EventFeed, MasterFlag, persist},
        exit::usage_error,
        output::{json, print::say},
    },
    model::{
        JobState, Target, TaskState,
        units::{MAX_DURATION, parse_duration},
    },
    rpc::{
        WireEnum,
        pb::{self, event::Change},
    },
};

/// The exit code of timeout(1).
const TIMED_OUT: u8 = 124;
/// What has happened already counts however short `--timeout` is, so each read of the past gets at
/// least this long.
const MIN_HISTORY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Jobs, such as 42, or single tasks, such as 42.0
    #[arg(value_name = "JOB|TASK", required = true)]
    targets: Vec<Target>,
    /// Exit with 0 once it has ever been in this state, and with 1 if it ends without
    /// [default: wait for the end, and exit with 0 if it succeeded]
    #[arg(long, value_name = "S")]
    state: Option<String>,
    /// Exit with 124 after this long
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    master: MasterFlag,
}

/// Waits for all of them, even after one has failed.
pub async fn run(Args { targets, state, timeout, master }: Args) -> Result<u8> {
    let wanted: Vec<i32> =
        targets.iter().map(|&target| wanted_state(target, state.as_deref())).collect();
    let client = master.connect().await?;
    let deadline = Instant::now() + timeout.unwrap_or(MAX_DURATION);

    // A mistyped id is reported now, and not after the wait for those before it.
    let mut waits = Vec::new();
    for (target, wanted) in targets.into_iter().zip(wanted) {
        let request = pb::GetJobRequest { job: target.job };
        let job = persist(&client, |mut client| async move { client.get_job(request).await });
        let Ok(job) = timeout_at(history_deadline(deadline), job).await else {
            return Ok(timed_out(target));
        };
        let job = job?;
        ensure!(
            target.index.is_none_or(|index| (index as usize) < job.tasks.len()),
            "there is no {target}"
        );
        waits.push(Wait { target, wanted, must_end: state.is_none(), known_seq: job.last_seq });
    }
    let mut code = 0;
    for wait in waits {
        match wait_for(client.clone(), wait, deadline).await? {
            TIMED_OUT => return Ok(TIMED_OUT),
            other => code |= other,
        }
    }
    Ok(code)
}

struct Wait {
    target: Target,
    /// A state, by its number on the wire.
    wanted: i32,
    /// Without `--state`, only the final state counts: a gang's finished task may run again.
    must_end: bool,
    /// The job's last event when the command began.
    known_seq: u64,
}

fn history_deadline(deadline: Instant) -> Instant {
    deadline.max(Instant::now() + MIN_HISTORY_TIMEOUT)
}

async fn wait_for(client: Client, wait: Wait, deadline: Instant) -> Result<u8> {
    let Wait { target, wanted, must_end, known_seq } = wait;
    let mut events = EventFeed::of_job(client, target.job);
    let mut last_seq = 0;
    let mut latest = pb::Event::default();
    loop {
        let until = if last_seq < known_seq { history_deadline(deadline) } else { deadline };
        let Ok(event) = timeout_at(until, events.next_of_job()).await else {
            return Ok(timed_out(target));
        };
        let event = event?;
        let has_ended = ends(&event, target);
        last_seq = event.seq;
        if state_of(&event, target).is_some() {
            latest = event;
        }
        if state_of(&latest, target) == Some(wanted) && (has_ended || !must_end) {
            return Ok(0);
        } else if has_ended {
            break;
        }
    }
    let json::Event { state, message, .. } = (&latest).into();
    let message = message.map(|message| format!(": {message}")).unwrap_or_default();
    say(format_args!("berth: {target} ended as {state}{message}"));
    Ok(1)
}

fn timed_out(target: Target) -> u8 {
    say(format_args!("berth: gave up waiting for {target}"));
    TIMED_OUT
}

pub async fn until_end(client: Client, target: Target) -> Result<pb::Event> {
    let mut events = EventFeed::of_job(client, target.job);
    loop {
        let event = events.next_of_job().await?;
        if ends(&event, target) {
            return Ok(event);
        }
    }
}

/// The state that `event` puts `target` in, as its number on the wire. An event about a job's task
/// is not about the job, nor the reverse.
fn state_of(event: &pb::Event, target: Target) -> Option<i32> {
    match (event.change?, target.index) {
        (Change::JobState(state), None) => Some(state),
        (Change::Task(task), Some(index)) if task.index == index => Some(task.state),
        _ => None,
    }
}

/// The wire's number for the state called `name`, or for success if there is no name.
fn wanted_state(target: Target, name: Option<&str>) -> i32 {
    let unknown = |name: &str, known: &[&str], other_target: String| -> i32 {
        let known = known.join(", ");
        let message = format!(
            "`{name}` is not a state of {target}: expected one of {known}; or name {other_target}"
        );
        usage_error("wait", message)
    };
    match (target.index, name) {
        (None, None) => JobState::Completed.to_wire(),
        (Some(_), None) => TaskState::Finished.to_wire(),
        (None, Some(name)) => match name.to_ascii_uppercase().parse::<JobState>() {
            Ok(state) => state.to_wire(),
            Err(_) => unknown(name, JobState::VARIANTS, format!("a task such as {}.0", target.job)),
        },
        (Some(_), Some(name)) => {
            let upper = name.to_ascii_uppercase();
            match upper.strip_prefix("TASK_").unwrap_or(&upper).parse::<TaskState>() {
                Ok(state) => state.to_wire(),
                Err(_) => unknown(name, TaskState::VARIANTS, format!("the job, {}", target.job)),
            }
        }
    }
}
