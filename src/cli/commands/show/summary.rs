//! The lines at the top of `berth show`.

use anyhow::Result;

use super::{failures, use_totals};
use crate::{
    cli::output::{
        json::{self, JobDetail},
        print::{local_time, print_line},
        progress,
    },
    model::{Quantities, printable, units::format_duration},
    rpc::{decode_duration, non_empty},
};

pub fn print(detail: &JobDetail, resources: &Quantities) -> Result<()> {
    let job = &detail.job;
    let limit = job.time_limit_ms.map(|ms| format_duration(decode_duration(ms)));
    let limit_and_rest: Vec<String> = limit.into_iter().chain(progress::time_left(job)).collect();
    let time = |time: Option<json::Time>| time.map(|time| local_time(time.0));
    let command = job
        .command
        .as_ref()
        .map(|command| command.iter().map(|a| quoted(a)).collect::<Vec<_>>().join(" "));
    let resumes_used = detail.tasks.iter().map(|task| task.resumes_used).max().unwrap_or(0);
    let fields = [
        ("job", Some(job.id.to_string())),
        ("name", Some(job.name.clone())),
        ("user", Some(job.user.clone())),
        ("queue", Some(job.queue.clone())),
        ("priority", (job.priority != 0).then(|| job.priority.to_string())),
        ("tags", list(&job.tags.iter().map(|(k, v)| format!("{k}={v}")).collect::<Vec<_>>())),
        ("gang", job.gang.map(str::to_owned)),
        ("retry of", job.retry_of.map(|id| id.to_string())),
        ("state", Some(job.state.clone() + if job.held { ", held" } else { "" })),
        ("tasks", progress::task_counts(job)),
        ("start", progress::estimate(job)),
        ("reason", job.reason.clone()),
        ("message", job.message.as_ref().map(|message| message.replace("\n ", ";"))),
        ("cause", failures::first_of_gang(detail)),
        ("command", command),
        ("image", job.image.clone()),
        ("workdir", job.workdir.clone()),
        ("resources", Some(resources.to_string())),
        ("used", use_totals::beside_request(detail, resources)),
        ("in all", use_totals::sums(detail, resources)),
        ("features", list(&job.features)),
        ("only on", job.on.clone()),
        ("within", job.reservation.as_ref().map(|name| format!("the reservation {name}"))),
        ("warning", progress::idle_time(job)),
        ("time", list(&limit_and_rest)),
        ("resumes", (job.resumes > 0).then(|| format!("{resumes_used} of {} used", job.resumes))),
        ("grace", job.grace_ms.map(|ms| format_duration(decode_duration(ms)))),
        ("submitted", time(Some(job.submitted))),
        ("begin", time(job.begin)),
        ("started", time(job.started)),
        ("ended", time(job.ended)),
    ];
    for (label, value) in fields {
        if let Some(value) = value {
            print_line(format_args!("{label:<11}{}", printable(&value)))?;
        }
    }
    Ok(())
}

/// As it would be typed to a shell.
fn quoted(argument: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
    match !argument.is_empty() && argument.chars().all(is_plain) {
        true => argument.to_owned(),
        false => format!("'{}'", argument.replace('\'', r"'\''")),
    }
}

fn list(values: &[String]) -> Option<String> {
    non_empty(values.join(", "))
}
