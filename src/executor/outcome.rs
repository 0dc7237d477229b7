//! How an attempt ended, from what the executor saw.

use std::time::Duration;

use crate::model::{
    Outcome, Reason, Scalar, TaskState,
    units::{bytes_of, format_duration},
};

#[derive(Default)]
pub struct Facts {
    pub has_run: bool,
    /// Why the command never ran, and the exit code for that.
    pub launch_failure: Option<(String, Option<i32>)>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// Set if the executor began to end the command before it ended by itself.
    pub stopped_for: Option<Reason>,
    pub out_of_memory: Option<OutOfMemory>,
}

pub struct OutOfMemory {
    pub limit_mib: Option<Scalar>,
    pub peak_bytes: Option<u64>,
}

pub fn stopping(reason: Reason, time_limit: Option<Duration>) -> Outcome {
    match time_limit.filter(|_| reason == Reason::TimeLimit) {
        Some(limit) => Outcome::because(
            reason,
            format!("reached its time limit of {}", format_duration(limit)),
        ),
        None => Outcome::because(reason, "killed on request"),
    }
}

pub fn judge(facts: Facts, time_limit: Option<Duration>) -> (TaskState, Outcome) {
    let Facts { mut exit_code, mut signal, .. } = facts;
    let (state, outcome) = if let Some(reason) = facts.stopped_for {
        let state = if matches!(reason, Reason::TimeLimit | Reason::GpuFault) {
            TaskState::Failed
        } else {
            TaskState::Killed
        };
        (state, stopping(reason, time_limit))
    } else if let Some(memory) = facts.out_of_memory {
        // Whatever a shell made of its child's death, the kernel killed the task.
        (exit_code, signal) = (None, Some(libc::SIGKILL));
        (TaskState::Failed, Outcome::because(Reason::MemoryLimit, describe(&memory)))
    } else if !facts.has_run {
        let unexplained = || ("the container ended before the command started".to_owned(), None);
        let (message, code) = facts.launch_failure.unwrap_or_else(unexplained);
        (exit_code, signal) = (code, None);
        (TaskState::Failed, Outcome::because(Reason::LaunchFailed, message))
    } else {
        match exit_code {
            Some(0) => (TaskState::Finished, Outcome::default()),
            Some(code) => (
                TaskState::Failed,
                Outcome::because(Reason::ExitCode, format!("exited with code {code}")),
            ),
            None => {
                // When init dies, the kernel kills the rest.
                let message =
                    format!("killed by {}", name_of(*signal.get_or_insert(libc::SIGKILL)));
                (TaskState::Failed, Outcome::because(Reason::Signal, message))
            }
        }
    };
    (state, Outcome { exit_code, signal, ..outcome })
}

fn describe(memory: &OutOfMemory) -> String {
    let peak = memory.peak_bytes.map(|bytes| format!(", and its peak was {} MiB", bytes >> 20));
    let peak = peak.unwrap_or_default();
    let came_near =
        |limit: Scalar| memory.peak_bytes.is_none_or(|peak| peak >= bytes_of(limit) / 10 * 9);
    match memory.limit_mib {
        Some(limit) if !came_near(limit) => {
            format!("the host ran out of memory: the task's limit is {limit} MiB{peak}")
        }
        Some(limit) => format!("ran out of memory: its limit is {limit} MiB{peak}"),
        None => format!("the host ran out of memory: the task has no limit of its own{peak}"),
    }
}

fn name_of(signal: i32) -> String {
    let named = nix::sys::signal::Signal::try_from(signal);
    named.map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
