//! `berth retry`: a new job that runs an earlier one's tasks again.

use anyhow::{Context, Result, ensure};

use super::submit;
use crate::{
    cli::{
        client::{MasterFlag, answer},
        flags::job::{JobArgs, values::job_id},
        master_revision,
        output::print::say,
    },
    model::{JobId, JobSpec, RetryOf},
    rpc::pb,
};

#[derive(clap::Args)]
#[command(mut_arg("command", |command| command.required_unless_present("earlier")))]
pub struct Args {
    /// A job of yours, such as 42
    #[arg(value_name = "JOB", value_parser = job_id)]
    earlier: JobId,
    /// Run the tasks that succeeded too
    #[arg(long)]
    all: bool,
    /// Print an object with the new job's id, and why it waits if it does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
    #[command(flatten)]
    changes: JobArgs,
}

pub async fn run(Args { earlier: id, all, json, master, changes }: Args) -> Result<u8> {
    let mut client = master.connect().await?;
    master_revision::require_current(&client, "`berth retry`").await?;
    let request = pb::GetJobRequest { job: id };
    let stored = answer(client.get_job_spec(request).await)?;
    ensure!(
        !stored.is_partial,
        "job {id} ended under an older Berth, which did not keep its flags\n  \
         help: `berth show {id} --spec` prints what is known"
    );
    let spec = JobSpec::try_from(stored.spec.unwrap_or_default());
    let mut spec = spec.with_context(|| format!("job {id} cannot be submitted again"))?;
    let chosen = choose_tasks(&spec, &answer(client.get_job(request).await)?, all)?;

    let indexes: Vec<u32> = chosen.iter().map(|&index| spec.reported_index(index).0).collect();
    let (_, task_count) = spec.reported_index(0);
    spec.items =
        chosen.iter().filter_map(|&index| spec.items.get(index as usize).cloned()).collect();
    spec.task_count = chosen.len() as u32;
    let (mut submission, reuses_environment) = changes.retry(&spec, stored.has_environment)?;

    let new = &mut submission.spec;
    let has_same_tasks = new.task_count == spec.task_count && new.items == spec.items;
    let indexes =
        if has_same_tasks && spec.task_count != task_count { indexes } else { Vec::new() };
    new.retry_of = Some(RetryOf { job: id, indexes, task_count, reuses_environment });
    let came_after = spec.placement.dependencies().next();
    if let Some(other) = came_after.filter(|_| new.placement.dependencies().next().is_none()) {
        say(format_args!(
            "warning: job {id} came after job {other}, and this one waits for none; \
             to keep an order, give --after"
        ));
    }
    if !reuses_environment {
        let now = if new.task.image.is_some() { "the image's" } else { "this shell's" };
        let why =
            if stored.has_environment { "does not suit an image" } else { "is no longer kept" };
        say(format_args!(
            "berth: the environment of job {id} {why}, so this job has {now}; give any --env again"
        ));
    }
    submit::submit_and_print(&client, submission, json).await
}

/// The indexes of the tasks to run again.
fn choose_tasks(spec: &JobSpec, earlier: &pb::GetJobResponse, all: bool) -> Result<Vec<u32>> {
    use pb::TaskState::*;
    let job = earlier.job.clone().unwrap_or_default();
    let id = job.id;
    let is_gang = spec.placement.gang.is_some();
    let has_failed = |task: &&pb::Task| matches!(task.state(), TaskFailed | TaskKilled | TaskGone);
    let failed =
        earlier.tasks.iter().filter(has_failed).map(|task| task.id.unwrap_or_default().index);
    let failed: Vec<u32> = failed.collect();
    ensure!(
        job.ended_ms.is_some() || !(all || is_gang || failed.is_empty()),
        "job {id} has not ended\n  help: wait for it, or end it with `berth kill {id}`"
    );
    let has_succeeded = job.state() == pb::JobState::Completed || failed.is_empty();
    ensure!(
        all || !has_succeeded,
        "job {id} has succeeded, so there is nothing to retry\n  help: run all of it again with --all"
    );
    Ok(if all || is_gang { (0..spec.task_count).collect() } else { failed })
}
