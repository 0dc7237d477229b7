//! `berth show`.

use anyhow::{Result, ensure};

use super::events;
use crate::{
    cli::{
        client::{MasterFlag, answer, collect},
        output::{
            json::{self, JobDetail},
            print::{cell, headline, local_time, print_json, print_line, print_table},
        },
    },
    model::{Target, printable, units::format_duration},
    rpc::{decode_duration, pb},
};

#[derive(clap::Args)]
pub struct Args {
    /// A job, such as 42; a task, such as 42.0, leaves the job's other tasks out
    job: Target,
    /// Print the job as an object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

pub async fn run(Args { job: target, json, master }: Args) -> Result<u8> {
    let mut client = master.connect().await?;
    let mut response = answer(client.get_job(pb::GetJobRequest { job: target.job }).await)?;
    response.tasks.retain(|task| target.includes(task.id.unwrap_or_default().index));
    ensure!(!response.tasks.is_empty(), "there is no {target}");
    let resources = response.job.as_ref().map(|job| json::quantities(&job.resources).to_string());
    let request = pb::WatchEventsRequest { job: Some(target.job), after: None, follow: false };
    let events = collect(client.watch_events(request).await).await?;
    let history =
        events.iter().take_while(|event| event.seq <= response.last_seq).map(Into::into).collect();
    let detail = JobDetail::new(response, history);
    if json {
        print_json(&detail)?;
        return Ok(0);
    }
    print_summary(&detail.job, resources)?;
    print_line("")?;
    let header = [
        "TASK",
        "ATTEMPT",
        "AGENT",
        "STATE",
        "EXIT",
        "CPU",
        "PEAK MEM",
        "GPU USE",
        "PEAK GPU MEM",
        "GPUS",
        "MESSAGE",
    ];
    print_table(header, detail.tasks.iter().map(task_row))?;
    print_line("")?;
    let mut history: Vec<&json::Event> =
        detail.tasks.iter().flat_map(|t| &t.history).chain(&detail.history).collect();
    history.sort_by_key(|event| event.seq);
    print_table(events::HEADER, history.into_iter().map(events::row))?;
    Ok(0)
}

fn print_summary(job: &json::Job, resources: Option<String>) -> Result<()> {
    let time = |time: Option<json::Time>| time.map(|time| local_time(time.0));
    let command = job
        .command
        .as_ref()
        .map(|command| command.iter().map(|a| quoted(a)).collect::<Vec<_>>().join(" "));
    let fields = [
        ("job", Some(job.id.to_string())),
        ("name", Some(job.name.clone())),
        ("user", Some(job.user.clone())),
        ("queue", Some(job.queue.clone())),
        ("priority", (job.priority != 0).then(|| job.priority.to_string())),
        ("gang", job.gang.map(str::to_owned)),
        ("state", Some(job.state.clone())),
        ("reason", job.reason.clone()),
        ("message", job.message.as_ref().map(|message| message.replace("\n ", ";"))),
        ("command", command),
        ("image", job.image.clone()),
        ("workdir", job.workdir.clone()),
        ("resources", resources),
        ("only on", job.on.clone()),
        ("time", job.time_limit_ms.map(|ms| format_duration(decode_duration(ms)))),
        ("grace", job.grace_ms.map(|ms| format_duration(decode_duration(ms)))),
        ("submitted", time(Some(job.submitted))),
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

fn task_row(task: &json::Task) -> [String; 11] {
    let signal = task.signal.map(|signal| format!("signal {signal}"));
    [
        task.id.clone(),
        task.attempt.to_string(),
        cell(task.agent.as_ref()),
        task.state.clone(),
        signal.unwrap_or_else(|| cell(task.exit_code)),
        cell(
            task.usage
                .cpu_seconds
                .map(|seconds| format_duration(decode_duration((seconds * 1000.0) as u64))),
        ),
        cell(task.usage.peak_memory_mib.map(|mib| format!("{mib}M"))),
        cell(task.usage.mean_gpu_utilization.map(|percent| format!("{percent}%"))),
        cell(task.usage.peak_gpu_memory_mib.map(|mib| format!("{mib}M"))),
        // Enough of the end of each UUID to find it in `berth gpus`.
        task.gpus
            .iter()
            .map(|uuid| uuid.rsplit('-').next().unwrap_or(uuid))
            .collect::<Vec<_>>()
            .join(","),
        headline(task.message.as_deref()),
    ]
}
