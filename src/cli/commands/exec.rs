//! `berth exec`: runs a further command in one task, or as a step in every task of a job.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use anyhow::{Result, ensure};

use crate::{
    cli::{
        attach::{
            exec,
            step::{self, Ending, MAX_RANKS, Rank, RunningTask, Step},
        },
        client::MasterFlag,
        output::tty::TerminalFlags,
    },
    model::Target,
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    master: MasterFlag,
    #[command(flatten)]
    terminal: TerminalFlags,
    /// Run a step: the command in each running task of the job. Exits with the highest code
    #[arg(long, conflicts_with = "tty")]
    all: bool,
    /// With --all: how many ranks to run in each task [default: 1]
    #[arg(long, value_name = "N", requires = "all")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    per_task: Option<u16>,
    /// With --all: print whole lines, each behind its rank
    #[arg(long, requires = "all")]
    label: bool,
    /// With --all: kill the other ranks once one has failed
    #[arg(long, requires = "all")]
    kill_on_bad_exit: bool,
    /// A task, such as 42.3. Without --all, a job stands for its first task
    #[arg(value_name = "JOB|TASK")]
    target: Target,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> Result<u8> {
    let Args { master, target, .. } = args;
    let command: Vec<Vec<u8>> = args.command.into_iter().map(OsString::into_vec).collect();
    if !args.all {
        let client = master.connect().await?;
        let start = pb::ExecStart { command, ..Default::default() };
        return exec::run(client, target.first_task(), start, args.terminal.tty).await;
    }
    let client = step::connect(&master, target.job).await?;
    let tasks = step::running_tasks(&client, target).await?;
    let step = Step {
        client,
        master: master.address()?,
        ranks: lay_out_ranks(&tasks, args.per_task.unwrap_or(1).into(), &command)?,
        label: args.label,
        has_terminal: false,
        ending: Ending { kills_on_bad_exit: args.kill_on_bad_exit, ..Ending::default() },
    };
    step.run().await
}

/// Numbers the ranks task by task, with the variables that `torchrun` would give them.
fn lay_out_ranks(tasks: &[RunningTask], per_task: usize, command: &[Vec<u8>]) -> Result<Vec<Rank>> {
    let world_size = tasks.len() * per_task;
    ensure!(
        world_size <= MAX_RANKS,
        "the step would have {world_size} ranks, and may have {MAX_RANKS}\n  \
         help: start one launcher in each task, such as torchrun"
    );
    let rank = |number: usize| {
        let task = tasks[number / per_task];
        let environment = [
            format!("RANK={number}"),
            format!("LOCAL_RANK={}", number % per_task),
            format!("WORLD_SIZE={world_size}"),
            format!("LOCAL_WORLD_SIZE={per_task}"),
        ];
        let environment = environment.map(String::into_bytes).into();
        let start = pb::ExecStart { command: command.to_vec(), environment, ..Default::default() };
        Rank { task, start }
    };
    Ok((0..world_size).map(rank).collect())
}
