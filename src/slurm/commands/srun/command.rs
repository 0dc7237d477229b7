//! Turns the options of `srun` into the ranks of a step, and runs that.

use std::{
    env,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};

use super::{placement::Needs, starts::Starts};
use crate::{
    cli::{
        attach::{
            exec,
            step::{self, Ending, Rank, Step},
        },
        client::MasterFlag,
        output::print::say,
    },
    model::{CPUS, GPUS, Target},
    rpc::pb,
    slurm::{
        allocation::{ALLOCATION_VARIABLE, Allocation, Batch, Granted, StepSignal, from_variable},
        getopt::Options,
        interactive::Interactive,
        job_id::SlurmId,
        job_list,
        job_options::{JobOptions, SRUN_AS_JOB, SRUN_IN_JOB},
        layout::Share,
        slots,
        variables::Variables,
    },
};

const OPTION_VARIABLES: &str = "SRUN_CPUS_PER_TASK=cpus-per-task SLURM_GPUS_PER_TASK=gpus-per-task \
    SLURM_KILL_BAD_EXIT=kill-on-bad-exit SLURM_LABELIO=label SLURM_OVERLAP=overlap \
    SLURM_OVERCOMMIT=overcommit SLURM_GPU_BIND=gpu-bind SLURM_DISTRIBUTION=distribution SLURM_WAIT=wait";

pub async fn run(words: &[String]) -> Result<u8> {
    let own_job = env::var("SLURM_JOB_ID").ok();
    let (flags, command) = JobOptions::new(&SRUN_AS_JOB).parse(words)?;
    let wanted = Options(flags.clone()).last("jobid").map(str::to_owned).or(own_job.clone());
    let mut options = JobOptions::new(if wanted.is_some() { &SRUN_IN_JOB } else { &SRUN_AS_JOB });
    options.add_from_environment(OPTION_VARIABLES);
    options.add(flags, "");
    options.check_support()?;
    options.value("mpi", check_mpi)?;
    let program = command.first().context("No command given to execute.")?;
    let Some(wanted) = wanted else {
        let name = program.rsplit('/').next().unwrap_or(program);
        let job = Interactive::acquire(&options, name).await?;
        let result = run_step(&options, &job.allocation, &job.variables, command).await;
        return job.release(result).await;
    };
    let is_own = Some(&wanted) == own_job.as_ref() && env::var_os(ALLOCATION_VARIABLE).is_some();
    let mut job: Allocation =
        if is_own { from_variable(ALLOCATION_VARIABLE)? } else { running_job(&wanted).await? };
    let added = if is_own { Variables::default() } else { job.variables()? };
    // Away from the job's script, the job's other steps cannot be seen, so this one overlaps them.
    let own_dir = (!job.dir.exists()).then(tempfile::tempdir).transpose()?;
    job.dir = own_dir.as_ref().map_or(job.dir, |dir| dir.path().to_owned());
    run_step(&options, &job, &added, command).await
}

async fn running_job(id: &str) -> Result<Allocation> {
    let mut client = MasterFlag::from_environment()?.connect().await?;
    let id: SlurmId = id.parse()?;
    let mut rows = job_list::named(&mut client, &[id]).await?;
    rows.truncate(1);
    job_list::add_tasks(&client, &mut rows).await?;
    let row = rows.first().filter(|row| row.state() == "RUNNING");
    let row = row.with_context(|| format!("job {id} is not running\n  help: see `squeue --me`"))?;
    let [cpus, gpus] = [CPUS, GPUS].map(|name| row.per_node(name) as u32);
    let nodes: Vec<String> = row.tasks.iter().map(|task| task.agent.clone()).collect();
    let batch = Batch {
        name: row.job.name.clone(),
        shares: vec![Share { ranks: 1, cpus, gpus }; nodes.len()],
        ..Batch::default()
    };
    Allocation::new(&batch, Granted { job: row.job.id, nodes, cpus, gpus }, Path::new(""))
}

/// `added` are the job's variables that this process does not have.
async fn run_step(
    options: &JobOptions,
    job: &Allocation,
    added: &Variables,
    command: &[String],
) -> Result<u8> {
    let needs = Needs::of(options, job)?;
    let (parts, _slots) = needs.place(job).await?;
    let id = slots::next_step_id(&job.dir)?;
    let starts =
        Starts { options, job, added, id, request: &needs.request, parts: &parts, command };
    let starts = starts.for_each_rank()?;
    let ending =
        ending(options, starts.iter().map(|(node, _)| job.nodes[*node].0.clone()).collect())?;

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
    let step =
        Step { client, master: master.address()?, ranks, label: options.has("label"), ending };
    tokio::spawn(signal_before_deadline(job.step_signal));
    step.run().await
}

fn check_mpi(kind: &str) -> Result<()> {
    ensure!(kind == "none", "Berth has no PMI server; start MPI programs with mpirun");
    Ok(())
}

/// `nodes` has the node of each rank.
fn ending(options: &JobOptions, nodes: Vec<String>) -> Result<Ending> {
    let report = move |rank: usize, end: &pb::ExecEnd| {
        let what = match (end.exit_code, end.signal.map(Signal::try_from)) {
            (Some(code @ 1..), _) => format!("Exited with exit code {code}"),
            (_, Some(Ok(signal))) => describe(signal).to_owned(),
            _ => return,
        };
        say(format_args!("srun: error: {}: task {rank}: {what}", nodes[rank]));
    };
    let wait: Option<u32> = options.value("wait", |seconds| Ok(seconds.parse()?))?;
    Ok(Ending {
        kills_on_bad_exit: options.text("kill-on-bad-exit").is_some_and(|value| value != "0"),
        wait: wait
            .filter(|&seconds| seconds > 0)
            .map(|seconds| Duration::from_secs(seconds.into())),
        report: Some(Box::new(report)),
    })
}

fn describe(signal: Signal) -> &'static str {
    match signal {
        Signal::SIGTERM => "Terminated",
        Signal::SIGKILL => "Killed",
        Signal::SIGINT => "Interrupt",
        Signal::SIGABRT => "Aborted",
        Signal::SIGSEGV => "Segmentation fault",
        Signal::SIGBUS => "Bus error",
        other => other.as_str(),
    }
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
