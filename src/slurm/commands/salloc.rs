//! `salloc`: runs a command on this host, with an allocation for its `srun`s.

use std::os::unix::process::ExitStatusExt;

use anyhow::{Context, Result};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use crate::{
    cli::output::print::say,
    slurm::{
        interactive::Interactive,
        job_options::{JobOptions, SALLOC},
        variables::Variables,
    },
};

const OPTION_VARIABLES: &str = "SALLOC_ACCOUNT=account SALLOC_CONSTRAINT=constraint \
    SALLOC_GPUS=gpus SALLOC_GRES=gres SALLOC_PARTITION=partition SALLOC_QOS=qos \
    SALLOC_RESERVATION=reservation SALLOC_TIMELIMIT=time";

pub async fn run(words: &[String]) -> Result<u8> {
    let mut options = JobOptions::new(&SALLOC);
    let (flags, command) = options.parse(words)?;
    options.add_from_environment(OPTION_VARIABLES);
    options.add(flags, "");
    options.check_support()?;
    let shell = std::env::var("SHELL").unwrap_or("/bin/sh".to_owned());
    let (program, arguments) = command.split_first().unwrap_or((&shell, &[]));
    let name = command.first().and_then(|path| path.rsplit('/').next()).unwrap_or("interactive");

    let job = Interactive::acquire(&options, name).await?;
    let announce = |what: &str| {
        if !options.has("quiet") {
            say(format_args!("salloc: {what} job allocation {}", job.allocation.job));
        }
    };
    announce("Granted");
    let mut command = Command::new(program);
    command.args(arguments).current_dir(options.text("chdir").unwrap_or("."));
    let result = run_to_end(command, &job.variables).await.context(format!("cannot run {program}"));
    announce("Relinquishing");
    job.release(result).await
}

/// Ctrl-C is for the command alone.
async fn run_to_end(mut command: Command, variables: &Variables) -> Result<u8> {
    let (mut hangup, mut terminate) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?);
    let mut child = command.envs(&variables.0).kill_on_drop(true).spawn()?;
    let code = tokio::select! {
        status = child.wait() => {
            let status = status?;
            status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1)
        }
        _ = hangup.recv() => 128 + libc::SIGHUP,
        _ = terminate.recv() => 128 + libc::SIGTERM,
    };
    Ok(code as u8)
}
