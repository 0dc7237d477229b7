//! Turns the options of `srun` into the ranks of a step, and runs that.

use std::{
    env,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};

use super::{placement::Needs, starts::Starts};
use crate::{
    cli::{
        attach::{
            exec,
            step::{self, Rank, Step},
        },
        client::MasterFlag,
    },
    model::Target,
    rpc::pb,
    slurm::{
        allocation::{ALLOCATION_VARIABLE, Allocation, StepSignal, from_variable},
        interactive::Interactive,
        job_options::{JobOptions, SRUN_AS_JOB, SRUN_IN_JOB},
        slots,
        variables::Variables,
    },
};

const OPTION_VARIABLES: &str = "SRUN_CPUS_PER_TASK=cpus-per-task SLURM_GPUS_PER_TASK=gpus-per-task \
    SLURM_KILL_BAD_EXIT=kill-on-bad-exit SLURM_LABELIO=label SLURM_OVERLAP=overlap";

pub async fn run(words: &[String]) -> Result<u8> {
    let is_in_job =
        env::var_os(ALLOCATION_VARIABLE).is_some() && env::var_os("SLURM_JOB_ID").is_some();
    let mut options = JobOptions::new(if is_in_job { &SRUN_IN_JOB } else { &SRUN_AS_JOB });
    let (flags, command) = options.parse(words)?;
    options.add_from_environment(OPTION_VARIABLES);
    options.add(flags, "");
    options.check_support()?;
    let program = command.first().context("No command given to execute.")?;
    if is_in_job {
        let job: Allocation = from_variable(ALLOCATION_VARIABLE)?;
        ensure!(job.dir.exists(), "Berth starts a step only from the host of the job's script");
        return run_step(&options, &job, &Variables::default(), command).await;
    }
    let job = Interactive::acquire(&options, program.rsplit('/').next().unwrap_or(program)).await?;
    let result = run_step(&options, &job.allocation, &job.variables, command).await;
    job.release(result).await
}

/// `added` are the job's variables that this process does not have.
async fn run_step(
    options: &JobOptions,
    job: &Allocation,
    added: &Variables,
    command: &[String],
) -> Result<u8> {
    check_job_and_mpi(options, job)?;
    let needs = Needs::of(options, job)?;
    let (parts, _slots) = needs.place(job).await?;
    let id = slots::next_step_id(&job.dir)?;
    let starts = Starts { options, job, added, id, parts: &parts, command };
    let starts = starts.for_each_rank(needs.gpus_per_rank())?;

    let master = MasterFlag::from_environment()?;
    let client = step::connect(&master, job.job).await?;
    let tasks = step::running_tasks(&client, Target { job: job.job, index: None }).await?;
    let rank = |(node, start): (usize, pb::ExecStart)| {
        let task = tasks.iter().find(|task| task.id.index as usize == node);
        Ok(Rank { task: *task.context("the job is ending")?, start })
    };
    let mut ranks: Vec<Rank> = starts.into_iter().map(rank).collect::<Result<_>>()?;
    if options.has("pty") {
        // In Slurm the other ranks would run with no input or output.
        let only = ranks.pop().filter(|_| ranks.is_empty());
        let Rank { task, start } = only.context("--pty is for one task\n  help: add -n1")?;
        return exec::run(client, task.id, start, true).await;
    }
    let step = Step {
        client,
        master: master.address()?,
        ranks,
        label: options.has("label"),
        kills_on_bad_exit: options.text("kill-on-bad-exit").is_some_and(|value| value != "0"),
    };
    tokio::spawn(signal_before_deadline(job.step_signal));
    step.run().await
}

fn check_job_and_mpi(options: &JobOptions, job: &Allocation) -> Result<()> {
    options.value("jobid", |id| {
        ensure!(id == job.job.to_string(), "a step runs in the job that starts it");
        Ok(())
    })?;
    options.value("mpi", |kind| {
        ensure!(kind == "none", "Berth has no PMI server");
        Ok(())
    })?;
    Ok(())
}

/// Signals this process, which passes that on to its ranks.
async fn signal_before_deadline(signal: Option<StepSignal>) -> Option<()> {
    let StepSignal { number, seconds_before } = signal?;
    let deadline: u32 = env::var("BERTH_DEADLINE").ok()?.parse().ok()?;
    let due = SystemTime::UNIX_EPOCH
        + Duration::from_secs(deadline.saturating_sub(seconds_before).into());
    tokio::time::sleep(due.duration_since(SystemTime::now()).ok()?).await;
    kill(nix::unistd::getpid(), Signal::try_from(number).ok()).ok()
}
