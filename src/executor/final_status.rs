//! Decides an attempt's final state and its reason, from what the executor has observed.

use std::time::Duration;

use crate::model::{
    Outcome, Reason, Scalar, TaskState,
    units::{bytes_of, format_duration},
};

#[derive(Default)]
pub struct Observations {
    pub has_run: bool,
    /// Why the command never ran, and the exit code for that.
    pub launch_failure: Option<(String, Option<i32>)>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// Set if the executor began to end the command before it ended by itself.
    pub stop_reason: Option<Reason>,
    pub out_of_memory: Option<OutOfMemory>,
}

pub struct OutOfMemory {
    pub limit_mib: Option<Scalar>,
    pub peak_bytes: Option<u64>,
}

/// The outcome of a task that the executor has begun to stop.
pub fn stop_outcome(reason: Reason, time_limit: Option<Duration>) -> Outcome {
    match time_limit.filter(|_| reason == Reason::TimeLimit) {
        Some(limit) => Outcome::because(
            reason,
            format!("reached its time limit of {}", format_duration(limit)),
        ),
        None => Outcome::because(reason, "killed on request"),
    }
}

pub fn decide(observed: Observations, time_limit: Option<Duration>) -> (TaskState, Outcome) {
    let Observations { mut exit_code, mut signal, .. } = observed;
    let (state, outcome) = if let Some(reason) = observed.stop_reason {
        let state = if matches!(reason, Reason::TimeLimit | Reason::GpuFault) {
            TaskState::Failed
        } else {
            TaskState::Killed
        };
        (state, stop_outcome(reason, time_limit))
    } else if let Some(memory) = observed.out_of_memory {
        // A shell may have turned its child's death into an exit code, but the OOM killer ended it.
        exit_code = None;
        signal = Some(libc::SIGKILL);
        (TaskState::Failed, Outcome::because(Reason::MemoryLimit, describe_out_of_memory(&memory)))
    } else if !observed.has_run {
        let unexplained = || ("the container ended before the command started".to_owned(), None);
        let (message, code) = observed.launch_failure.unwrap_or_else(unexplained);
        exit_code = code;
        signal = None;
        (TaskState::Failed, Outcome::because(Reason::LaunchFailed, message))
    } else {
        match exit_code {
            Some(0) => (TaskState::Finished, Outcome::default()),
            Some(code) => (
                TaskState::Failed,
                Outcome::because(Reason::ExitCode, format!("exited with code {code}")),
            ),
            None => {
                // Without a signal, init has died first, and the kernel has killed the command.
                let number = signal.unwrap_or(libc::SIGKILL);
                signal = Some(number);
                let message = format!("killed by {}", signal_name(number));
                (TaskState::Failed, Outcome::because(Reason::Signal, message))
            }
        }
    };
    (state, Outcome { exit_code, signal, ..outcome })
}

fn describe_out_of_memory(memory: &OutOfMemory) -> String {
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

fn signal_name(signal: i32) -> String {
    let named = nix::sys::signal::Signal::try_from(signal);
    named.map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
