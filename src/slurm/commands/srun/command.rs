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
        attach::step::{self, Ending, Rank, Step},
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
        slots, values,
        variables::Variables,
    },
};

/// Within a job these describe that, and are no options.
const VARIABLES_OF_JOB: &str = "SLURM_ACCOUNT=account SLURM_CONSTRAINT=constraint \
    SLURM_EXCLUSIVE=exclusive SLURM_GPUS=gpus SLURM_GPUS_PER_NODE=gpus-per-node SLURM_GRES=gres \
    SLURM_JOB_NAME=job-name SLURM_MEM_PER_CPU=mem-per-cpu SLURM_MEM_PER_GPU=mem-per-gpu \
    SLURM_MEM_PER_NODE=mem SLURM_NNODES=nodes SLURM_NTASKS=ntasks \
    SLURM_NTASKS_PER_NODE=ntasks-per-node SLURM_PARTITION=partition SLURM_QOS=qos \
    SLURM_RESERVATION=reservation SLURM_TIMELIMIT=time";
const OPTION_VARIABLES: &str = "SRUN_CPUS_PER_TASK=cpus-per-task SLURM_GPUS_PER_TASK=gpus-per-task \
    SLURM_KILL_BAD_EXIT=kill-on-bad-exit SLURM_LABELIO=label SLURM_OVERLAP=overlap \
    SLURM_OVERCOMMIT=overcommit SLURM_GPU_BIND=gpu-bind SLURM_DISTRIBUTION=distribution SLURM_WAIT=wait";

pub async fn run(words: &[String]) -> Result<u8> {
    let own_job = env::var("SLURM_JOB_ID").ok();
    let (flags, command) = JobOptions::new(&SRUN_AS_JOB).parse(words)?;
    let wanted = Options(flags.clone()).last("jobid").map(str::to_owned).or(own_job.clone());
    let mut options = JobOptions::new(if wanted.is_some() { &SRUN_IN_JOB } else { &SRUN_AS_JOB });
    if wanted.is_none() {
        options.add_from_environment(VARIABLES_OF_JOB);
    }
    options.add_from_environment(OPTION_VARIABLES);
    options.add(flags, "");
    options.check_support()?;
    options.value("mpi", check_mpi)?;
    options.value("clusters", values::clusters)?;
    options.value("input", |path| {
        ensure!(
            path.parse::<u32>().is_err(),
            "Berth gives the input to every task, and not to one"
        );
        Ok(())
    })?;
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
    if is_own
        && env::var("BERTH_TASK").is_ok_and(|task| task == format!("{}.0", job.job))
        && job.dir.starts_with("/dev/shm")
    {
        // The script may have cleared /dev/shm.
        fs_err::create_dir_all(&job.dir)?;
    }
    // Away from the job's script, the job's other steps cannot be seen, so this one overlaps them.
    let own_dir = (!job.dir.exists()).then(slots::private_dir).transpose()?;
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
    let needs = Needs::of(options, job, added)?;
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
    let ranks: Vec<Rank> = starts.into_iter().map(rank).collect::<Result<_>>()?;
    let step = Step {
        client,
        master: master.address()?,
        ranks,
        label: options.has("label"),
        has_terminal: options.has("pty"),
        ending,
    };
    tokio::spawn(signal_before_deadline(job.step_signal));
    if let Some(limit) = options.value("time", values::time_limit)?.flatten() {
        tokio::spawn(signal_after(limit, libc::SIGTERM));
    }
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

async fn signal_before_deadline(signal: Option<StepSignal>) -> Option<()> {
    let StepSignal { number, seconds_before } = signal?;
    let deadline: u32 = env::var("BERTH_DEADLINE").ok()?.parse().ok()?;
    let due = SystemTime::UNIX_EPOCH
        + Duration::from_secs(deadline.saturating_sub(seconds_before).into());
    signal_after(due.duration_since(SystemTime::now()).ok()?, number).await
}

/// Signals this process, which passes that on to its ranks.
async fn signal_after(delay: Duration, number: i32) -> Option<()> {
    tokio::time::sleep(delay).await;
    kill(nix::unistd::getpid(), Signal::try_from(number).ok()).ok()
}
