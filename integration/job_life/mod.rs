//! What users do with a job after they have submitted it.

mod allocations;
mod changes;
mod estimates;
mod reports;
mod retries;
mod time_limits;

use serde_json::Value;

use crate::support::{ANA, CommandExt, Sandbox, Test};

pub fn tests() -> Vec<Test> {
    let suites = [
        allocations::tests(),
        changes::tests(),
        estimates::tests(),
        reports::tests(),
        retries::tests(),
        time_limits::tests(),
    ];
    suites.into_iter().flatten().collect()
}

/// Submits a shell script as an ordinary user, and returns the job's id.
#[track_caller]
fn submit(s: &Sandbox, flags: &str, script: &str) -> u64 {
    s.job(ANA, &format!("submit {flags}"), script).succeeds().trim().parse().unwrap()
}

/// Waits until the job has printed a line with `text`.
fn until_printed(s: &Sandbox, job: u64, text: &str) {
    s.berth(&format!("logs -f {job}")).start().until_line(text);
}

/// The reason for the end of each of a task's attempts, with `-` for none.
fn ends(task: &Value) -> String {
    let is_end = |event: &&Value| {
        ["TASK_FINISHED", "TASK_FAILED", "TASK_KILLED"].contains(&event["state"].as_str().unwrap())
    };
    let ends = task["history"].as_array().unwrap().iter().filter(is_end);
    ends.map(|event| event["reason"].as_str().unwrap_or("-")).collect::<Vec<_>>().join(" ")
}
