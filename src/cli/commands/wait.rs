//! `berth wait`. It reads the history, so no state is too brief or too long ago to be seen.

use std::time::Duration;

use anyhow::{Result, ensure};
use strum::VariantNames;
use tokio::time::{Instant, timeout_at};

use crate::{
    cli::{
        attach::follow::ends,
        client::{Client, EventFeed, MasterFlag, persist},
        output::{json, print::say},
        usage_error,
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

const TIMED_OUT: u8 = 124;
const LEAST_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// A job, such as 42, or one of its tasks, such as 42.0
    #[arg(value_name = "JOB|TASK")]
    target: Target,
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

pub async fn run(Args { target, state, timeout, master }: Args) -> Result<u8> {
    let wanted = wanted_state(target, state.as_deref());
    let client = master.connect().await?;
    let is_wanted = |event: &pb::Event| state_of(event, target) == Some(wanted);
    let deadline = Instant::now() + timeout.unwrap_or(MAX_DURATION);

    // What has happened already counts, however short the timeout.
    let for_the_past = || deadline.max(Instant::now() + LEAST_PATIENCE);
    let request = pb::GetJobRequest { job: target.job };
    let job = persist(&client, |mut client| async move { client.get_job(request).await });
    let Ok(job) = timeout_at(for_the_past(), job).await else { return Ok(timed_out(target)) };
    let job = job?;
    ensure!(
        target.index.is_none_or(|index| (index as usize) < job.tasks.len()),
        "there is no {target}"
    );
    let (mut events, mut seen) = (EventFeed::of_job(client, target.job), 0);
    let mut latest = pb::Event::default();
    loop {
        let until = if seen < job.last_seq { for_the_past() } else { deadline };
        let Ok(event) = timeout_at(until, events.next_of_job()).await else {
            return Ok(timed_out(target));
        };
        let event = event?;
        let has_ended = ends(&event, target);
        seen = event.seq;
        if state_of(&event, target).is_some() {
            latest = event;
        }
        // A gang's task that has finished may yet have to run again.
        if is_wanted(&latest) && (has_ended || state.is_some()) {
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

/// The wire's number for the state that `event` puts `target` itself in.
fn state_of(event: &pb::Event, target: Target) -> Option<i32> {
    match (event.change?, target.index) {
        (Change::JobState(state), None) => Some(state),
        (Change::Task(task), Some(index)) if task.index == index => Some(task.state),
        _ => None,
    }
}

fn wanted_state(target: Target, name: Option<&str>) -> i32 {
    let Some(name) = name else {
        return target
            .index
            .map_or(JobState::Completed.to_wire(), |_| TaskState::Finished.to_wire());
    };
    let upper = name.to_ascii_uppercase();
    let (state, known, other) = match target.index {
        None => (
            upper.parse().map(JobState::to_wire),
            JobState::VARIANTS,
            format!("a task such as {}.0", target.job),
        ),
        Some(_) => {
            let bare = upper.strip_prefix("TASK_").unwrap_or(&upper);
            (
                bare.parse().map(TaskState::to_wire),
                TaskState::VARIANTS,
                format!("the job, {}", target.job),
            )
        }
    };
    state.unwrap_or_else(|_| {
        let known = known.join(", ");
        usage_error(
            "wait",
            format!(
                "`{name}` is not a state of {target}: expected one of {known}; or name {other}"
            ),
        )
    })
}
