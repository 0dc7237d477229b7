//! `berth signal`.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use tokio::task::JoinSet;
use tonic::Status;

use crate::{
    cli::{
        attach::{step, tunnel::Tunnel},
        client::{Client, MasterFlag, failure},
        flags::job::values,
        master_revision,
        output::print::say,
    },
    model::{Target, TaskId},
    rpc::{pb, tunnel::SIGNAL},
};

/// Well within the streams that one user may have open.
const TUNNELS_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// To every process of the task, and not to its command alone
    #[arg(long)]
    all: bool,
    /// To the ranks of its steps, and to nothing else
    #[arg(long, conflicts_with = "all")]
    steps: bool,
    /// Such as USR1, SIGINT or 10
    #[arg(value_name = "SIG", value_parser = values::signal)]
    signal: Signal,
    /// Single tasks, such as 42.0, or jobs for all their running tasks
    #[arg(value_name = "JOB|TASK", required = true)]
    targets: Vec<Target>,
    #[command(flatten)]
    master: MasterFlag,
}

/// If one task cannot be reached, the others still are.
pub async fn run(Args { all, steps, signal, targets, master }: Args) -> Result<u8> {
    let client = master.connect().await?;
    master_revision::require_current(&client, "`berth signal`").await?;
    let mut errors = Vec::new();
    let mut tasks = Vec::new();
    for target in targets {
        match running_tasks(&client, target).await {
            Ok(running) => tasks.extend(running),
            Err(error) => errors.push(error),
        }
    }
    let request = pb::SignalRequest { signal: signal as i32, to_all: all, to_steps: steps };
    for batch in tasks.chunks(TUNNELS_AT_ONCE) {
        let calls: JoinSet<_> =
            batch.iter().map(|&task| send(client.clone(), task, request)).collect();
        errors.extend(calls.join_all().await.into_iter().filter_map(Result::err));
    }
    for error in &errors {
        say(format_args!("error: {error:#}"));
    }
    Ok(u8::from(!errors.is_empty()))
}

async fn running_tasks(client: &Client, target: Target) -> Result<Vec<TaskId>> {
    let tasks = step::tasks_running_now(client, target).await?;
    ensure!(!tasks.is_empty(), "{target} is not running");
    Ok(tasks)
}

pub async fn send(client: Client, task: TaskId, request: pb::SignalRequest) -> Result<()> {
    let call = async {
        let mut replies = Tunnel::to_running_task(client, task, SIGNAL).call(request).await?;
        let reply: Option<pb::SignalResponse> = replies.message().await?;
        reply.map(drop).ok_or_else(|| Status::unavailable("its agent has not answered"))
    };
    call.await.map_err(|status| failure(status).context(format!("cannot signal task {task}")))
}
