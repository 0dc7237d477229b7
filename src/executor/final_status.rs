//! Decides an attempt's final state and its reason, from what the executor has observed.

use std::time::Duration;

use crate::model::{
    Outcome, Reason, Scalar, TaskState,
    units::{bytes_of, format_duration},
};

#[derive(Default)]
pub struct Observations {
    pub has_run: bool,
    pub launch_failure: Option<LaunchFailure>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// Set if the executor began to end the command before it ended by itself.
    pub stop_reason: Option<Reason>,
    /// The command has ended without success between its `--warn` signal and its time limit.
    pub has_ended_on_warning: bool,
    pub out_of_memory: Option<OutOfMemory>,
}

/// Why the command never ran.
pub struct LaunchFailure {
    pub message: String,
    /// The one that a shell would give.
    pub exit_code: Option<i32>,
    pub is_hosts_fault: bool,
}

impl LaunchFailure {
    /// For what may be the task's fault or its host's, such as a missing directory.
    pub fn new(message: String) -> Self {
        Self { message, exit_code: None, is_hosts_fault: false }
    }

    pub fn of_host(message: String) -> Self {
        Self { is_hosts_fault: true, ..Self::new(message) }
    }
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
        None if reason == Reason::DiskLimit => Outcome::because(
            reason,
            "wrote more to its image's files than the agent's --max-writable; put large files in a --volume",
        ),
        None => Outcome::because(reason, "killed on request"),
    }
}

pub fn decide(observed: Observations, time_limit: Option<Duration>) -> (TaskState, Outcome) {
    let Observations { mut exit_code, mut signal, .. } = observed;
    let (state, outcome) = if observed.stop_reason == Some(Reason::AllocationEnded)
        && observed.has_run
    {
        (TaskState::Finished, Outcome::default())
    } else if observed.has_ended_on_warning && observed.out_of_memory.is_none() {
        let how = match signal {
            Some(signal) => format!("killed by {}", signal_name(signal)),
            None => format!("exited with code {}", exit_code.unwrap_or_default()),
        };
        let limit = format_duration(time_limit.unwrap_or_default());
        let message = format!("{how} after the warning for its time limit of {limit}");
        (TaskState::Failed, Outcome::because(Reason::TimeLimit, message))
    } else if let Some(reason) = observed.stop_reason.filter(|_| !observed.has_ended_on_warning) {
        let state = if matches!(reason, Reason::TimeLimit | Reason::GpuFault | Reason::DiskLimit) {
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
        let unexplained =
            || LaunchFailure::new("the container ended before the command started".into());
        let failure = observed.launch_failure.unwrap_or_else(unexplained);
        exit_code = failure.exit_code;
        signal = None;
        let reason = if failure.is_hosts_fault { Reason::HostFault } else { Reason::LaunchFailed };
        (TaskState::Failed, Outcome::because(reason, failure.message))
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

/// Why Berth has ended the task, in words. `None` if the task has ended by itself.
pub fn why_ended_by_berth(outcome: &Outcome) -> Option<&str> {
    match outcome.reason? {
        Reason::ExitCode | Reason::Signal | Reason::LaunchFailed | Reason::HostFault => None,
        // The executor is told only the reason for these, and the master has the details.
        Reason::Preempted => Some("its room was needed for a queue's guarantee"),
        Reason::Requeued => Some("it was requeued on request"),
        Reason::GangMemberFailed => Some("another task of its gang has failed"),
        Reason::GpuFault => Some("its GPU has failed"),
        Reason::AgentRemoved => Some("an operator has removed its agent"),
        _ => outcome.message.as_deref(),
    }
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
