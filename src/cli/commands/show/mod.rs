//! `berth show`.

mod failures;
mod summary;
mod tasks;
mod use_totals;

use anyhow::{Result, ensure};

use super::events;
use crate::{
    cli::{
        client::{Client, MasterFlag, answer, collect},
        flags::job::Keys,
        master_revision,
        output::{
            json::{self, JobDetail},
            print::{print_json, print_line, print_table, say},
        },
    },
    model::{JobId, JobSpec, Target},
    rpc::pb,
};

/// With the summary and the tasks, this many events fill a screen.
const MAX_EVENTS_SHOWN: usize = 30;

#[derive(clap::Args)]
pub struct Args {
    /// A job, such as 42; a task, such as 42.0, leaves the job's other tasks out
    job: Target,
    /// List every task and event of a large job
    #[arg(long)]
    all: bool,
    /// Only the tasks that have failed
    #[arg(long)]
    failed: bool,
    /// Print the job as an object
    #[arg(long)]
    json: bool,
    /// Print the job as a job file
    #[arg(long, conflicts_with_all = ["all", "failed", "json"])]
    spec: bool,
    #[command(flatten)]
    master: MasterFlag,
}

pub async fn run(Args { job: target, all, failed, json, spec, master }: Args) -> Result<u8> {
    let mut client = master.connect().await?;
    if spec {
        return print_spec(client, target.job).await;
    }
    let mut response = answer(client.get_job(pb::GetJobRequest { job: target.job }).await)?;
    response.tasks.retain(|task| target.includes(task.id.unwrap_or_default().index));
    ensure!(!response.tasks.is_empty(), "there is no {target}");
    let resources = json::quantities(&response.job.clone().unwrap_or_default().resources);
    let request = pb::WatchEventsRequest { job: Some(target.job), after: None, follow: false };
    let events = collect(client.watch_events(request).await).await?;
    let history =
        events.iter().take_while(|event| event.seq <= response.last_seq).map(Into::into).collect();
    let mut detail = JobDetail::new(response, history);
    detail.tasks.retain(|task| !failed || failures::has_failed(task));
    if json {
        print_json(&detail)?;
        return Ok(0);
    }
    summary::print(&detail, &resources)?;
    print_line("")?;
    tasks::print(&detail, all || failed)?;
    print_line("")?;
    print_history(&detail, all)?;
    failures::print_last_lines(&detail)?;
    Ok(0)
}

/// A long history is cut to its end, and for several tasks to the job's own events.
fn print_history(detail: &JobDetail, shows_all: bool) -> Result<()> {
    let mut history: Vec<&json::Event> =
        detail.tasks.iter().flat_map(|t| &t.history).chain(&detail.history).collect();
    history.sort_by_key(|event| event.seq);
    let total = history.len();
    if !shows_all && total > MAX_EVENTS_SHOWN {
        history.retain(|event| event.task.is_none() || detail.tasks.len() == 1);
        history.drain(..history.len().saturating_sub(MAX_EVENTS_SHOWN / 2));
    }
    let left_out = total - history.len();
    print_table(events::HEADER, history.into_iter().map(events::row))?;
    if left_out > 0 {
        print_line(format_args!("... and {left_out} more events, which --all lists"))?;
    }
    Ok(())
}

async fn print_spec(mut client: Client, job: JobId) -> Result<u8> {
    master_revision::require_current(&client, "--spec").await?;
    let stored = answer(client.get_job_spec(pb::GetJobRequest { job }).await)?;
    if stored.is_partial {
        say(format_args!(
            "warning: job {job} ended under an older Berth, which kept only these keys"
        ));
    }
    let keys = Keys::of(&JobSpec::try_from(stored.spec.unwrap_or_default())?);
    print_line(format_args!(
        "# Job {job}, without its environment.\n{}",
        keys.to_yaml().trim_end()
    ))?;
    Ok(0)
}
