//! `--dry-run`: says what a job would get, and when.

use anyhow::Result;

use crate::{
    cli::{
        client::{Client, answer},
        master_revision,
        output::{
            json,
            print::{print_json, print_line},
            progress,
        },
    },
    model::{JobSpec, printable, units::format_duration},
    rpc::{decode_duration, pb},
};

pub async fn check(mut client: Client, spec: JobSpec, json: bool) -> Result<u8> {
    master_revision::require_current(&client, "--dry-run").await?;
    let job =
        answer(client.check_job(pb::SubmitJobRequest::from(spec)).await)?.job.unwrap_or_default();
    let resources = json::quantities(&job.resources);
    let job = json::Job::from(job);
    if json {
        let mut object = serde_json::to_value(&job)?;
        object["id"] = serde_json::Value::Null;
        print_json(&object)?;
        return Ok(0);
    }
    let time =
        job.time_limit_ms.map(|ms| format!(", for {}", format_duration(decode_duration(ms))));
    let tasks = format!("{} task(s) of {resources}{}", job.task_count, time.unwrap_or_default());
    print_line(printable(&format!("it would be admitted to {}: {tasks}", job.queue)))?;
    let starts_now = job.waiting.as_ref().is_none_or(|waiting| {
        waiting.expected_start.is_some_and(|start| start.0 <= job.submitted.0)
    });
    let start = match progress::estimate(&job) {
        _ if starts_now => "it would start now".to_owned(),
        Some(estimate) => format!("it would wait: {estimate}"),
        None => "it would wait".to_owned(),
    };
    let why = job.message.map(|message| format!("; {message}")).unwrap_or_default();
    print_line(printable(&format!("{start}{why}")))?;
    Ok(0)
}
