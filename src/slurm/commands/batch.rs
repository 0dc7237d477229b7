//! `berth slurm batch`: the command of a job from `sbatch`. It sets the job's variables and files
//! up, and then becomes the script.

use std::{
    env,
    ffi::OsStr,
    fs::Permissions,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::PermissionsExt,
        process::CommandExt,
    },
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    cli::{
        attach::step,
        client::{Client, MasterFlag, persist},
        runtime::block_on,
    },
    model::JobId,
    rpc::pb,
    slurm::{
        allocation::{Allocation, BATCH_VARIABLE, Batch, Granted, from_variable, script_variable},
        batch_command::BatchCommand,
        variables::{self, PREFIX, Variables},
    },
};

/// Each attempt has a `/dev/shm` of its own, which goes with it.
const JOB_DIR: &str = "/dev/shm/slurm-job";

pub fn run(words: &[String]) -> Result<u8> {
    let BatchCommand { files, arguments, .. } = BatchCommand::parse(words)?;
    let batch: Batch = from_variable(BATCH_VARIABLE)?;
    let allocation = allocation(&batch)?;
    let pieces = (0..).map_while(|number| env::var_os(script_variable(number)));
    let script: Vec<u8> = pieces.flat_map(OsStringExt::into_vec).collect();
    let path = Path::new(JOB_DIR).join("slurm_script");
    fs_err::create_dir_all(JOB_DIR)?;
    fs_err::write(&path, &script)?;
    fs_err::set_permissions(&path, Permissions::from_mode(0o700))?;

    let mut command = interpreter_of(&script);
    let own = env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| name.as_bytes().starts_with(PREFIX.as_bytes()));
    for name in own.chain(variables::of_gangs().map(Into::into)) {
        command.env_remove(name);
    }
    command.arg(path).args(arguments).envs(&batch.rendezvous).envs(job_variables(&allocation)?.0);
    files.of(&allocation.writer(None, 0, 0)).redirect(Path::new(""))?;
    let error = command.exec();
    Err(error).with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// Reads the `#!` line as the kernel does, which would not run a file in `/dev/shm` itself.
fn interpreter_of(script: &[u8]) -> Command {
    let first_line = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let line = first_line.strip_prefix(b"#!").unwrap_or_default().trim_ascii();
    let mut words =
        line.splitn(2, u8::is_ascii_whitespace).map(|word| OsStr::from_bytes(word.trim_ascii()));
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

fn number(variable: &str) -> Option<u32> {
    env::var(variable).ok()?.parse().ok()
}

fn allocation(batch: &Batch) -> Result<Allocation> {
    let job: JobId = env::var("BERTH_JOB")?.parse()?;
    let nodes = match batch.shares.len() {
        1 => vec![env::var("BERTH_AGENT")?],
        _ => block_on(agents_of(job)).context("cannot learn the job's nodes from the master")?,
    };
    let gpus = env::var("BERTH_GPUS").unwrap_or_default().split_terminator(',').count() as u32;
    let granted = Granted { job, nodes, cpus: number("BERTH_CPUS").unwrap_or(0), gpus };
    Allocation::new(batch, granted, Path::new(JOB_DIR))
}

async fn agents_of(job: JobId) -> Result<Vec<String>> {
    let client = step::connect(&MasterFlag::from_environment()?, job).await?;
    let get = |mut client: Client| async move { client.get_job(pb::GetJobRequest { job }).await };
    Ok(persist(&client, get).await?.tasks.into_iter().map(|task| task.agent).collect())
}

fn job_variables(allocation: &Allocation) -> Result<Variables> {
    let (node, share) = allocation.nodes.first().context("the job has no node")?;
    let mut all = allocation.variables()?;
    all.set("ENVIRONMENT", "BATCH");
    all.set("SLURMD_NODENAME HOSTNAME", node);
    all.set("SLURM_CPUS_ON_NODE", share.cpus);
    all.set("SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_GTIDS", 0);
    all.set("SLURM_TASK_PID", std::process::id());
    all.set_some("SLURM_RESTART_COUNT", number("BERTH_ATTEMPT").filter(|&n| n > 1).map(|n| n - 1));
    if share.gpus > 0 {
        all.set("SLURM_GPUS_ON_NODE", share.gpus);
        all.set("SLURM_JOB_GPUS", variables::list(0..share.gpus));
    }
    Ok(all)
}
