//! `berth exec`: runs a further command in a task's container, attached to this process.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use anyhow::{Context, Result};
use tokio_stream::StreamExt;

use crate::{
    cli::{
        attach::{signals::Signals, stdin, tunnel::Tunnel},
        client::{MasterFlag, failure},
        exit::RUN_FAILED,
        output::{
            print::{say, write_through},
            tty::{self, TerminalFlags},
        },
    },
    model::{Stream, Target, TaskId},
    rpc::{pb, tunnel::EXEC},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    master: MasterFlag,
    #[command(flatten)]
    terminal: TerminalFlags,
    /// A task, such as 42.3; a job stands for its first task
    task: Target,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub async fn run(Args { master, terminal, task, command }: Args) -> Result<u8> {
    let client = master.connect().await?;
    let mut signals = Signals::new(true)?;
    let task = TaskId { job: task.job, index: task.index.unwrap_or(0) };
    let start = pb::ExecStart {
        task: None,
        command: command.into_iter().map(OsString::into_vec).collect(),
        environment: terminal.tty.then(|| tty::term_variable().0).into_iter().collect(),
        terminal: terminal.tty.then(|| tty::size().into()),
    };
    let _raw_mode = if terminal.tty { tty::Raw::enter()? } else { None };
    let rest = stdin::chunks(terminal.tty)?.map(|pb::InputChunk { data, last, resize, .. }| {
        pb::ExecInput { start: None, data, last, resize }
    });
    let first = pb::ExecInput { start: Some(start), ..Default::default() };
    let copy_output = async {
        let tunnel = Tunnel::to_running_task(client, task, EXEC);
        let mut outputs = tunnel.call_streaming(first, rest).await.map_err(failure)?;
        loop {
            let output: pb::ExecOutput = outputs
                .message()
                .await
                .map_err(failure)?
                .context("the command's output was cut short")?;
            write_through(Stream::Stdout, &output.stdout)?;
            write_through(Stream::Stderr, &output.stderr)?;
            if let Some(end) = output.end {
                return Ok(exit_code(end));
            }
        }
    };
    tokio::select! {
        code = copy_output => code,
        number = signals.next() => Ok(128 + number),
    }
}

fn exit_code(pb::ExecEnd { exit_code, signal, error }: pb::ExecEnd) -> u8 {
    if !error.is_empty() {
        say(format_args!("error: {error}"));
    }
    let code = exit_code.or(signal.map(|signal| signal.saturating_add(128)));
    code.and_then(|code| code.try_into().ok()).unwrap_or(RUN_FAILED)
}
