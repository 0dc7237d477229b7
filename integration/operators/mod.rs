//! Running a fleet from day to day: admins, reservations, hooks, reports and backups.

mod admins;
mod hooks;
mod records;
mod reservations;
mod sharing;

use crate::support::{CommandExt, ROOT, Sandbox, Test};

pub fn tests() -> Vec<Test> {
    [admins::tests(), hooks::tests(), records::tests(), reservations::tests(), sharing::tests()]
        .into_iter()
        .flatten()
        .collect()
}

/// Kills the jobs, and waits until they have ended.
fn kill(s: &Sandbox, jobs: &str) {
    s.berth(&format!("kill {jobs}")).succeeds();
    for job in jobs.split(' ') {
        s.wait(&format!("{job} --state KILLED"));
    }
}

/// Writes a shell script that starts in the scratch directory.
fn write_hook(s: &Sandbox, name: &str, script: &str) {
    s.write(name, &format!("#!/bin/sh\ncd {}\n{script}\n", s.path("").display()));
    s.shell(ROOT, &format!("chmod 755 {name}")).succeeds();
}

fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}
