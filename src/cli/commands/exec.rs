//! `berth exec`.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use anyhow::{Context, Result};
use tokio_stream::StreamExt;

use crate::{
    cli::{
        RUN_FAILED,
        attach::{signals::Signals, stdin},
        client::{MasterFlag, answer, failure},
        output::{
            print::{say, write_through},
            tty::{self, TerminalFlags},
        },
    },
    model::{Stream, Target, TaskId},
    rpc::pb,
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
    let (mut client, mut signals) = (master.connect().await?, Signals::new(true)?);
    let start = pb::ExecStart {
        task: Some(TaskId { job: task.job, index: task.index.unwrap_or(0) }.into()),
        command: command.into_iter().map(OsString::into_vec).collect(),
        environment: terminal.tty.then(|| tty::term_variable().0).into_iter().collect(),
        terminal: terminal.tty.then(|| tty::size().into()),
    };
    let _raw = if terminal.tty { tty::Raw::enter()? } else { None };
    let rest = stdin::chunks(terminal.tty)?.map(|pb::InputChunk { data, last, resize, .. }| {
        pb::ExecInput { start: None, data, last, resize }
    });
    let inputs =
        tokio_stream::once(pb::ExecInput { start: Some(start), ..Default::default() }).chain(rest);
    let attend = async {
        let mut outputs = answer(client.exec(inputs).await)?;
        loop {
            let output = outputs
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
        code = attend => code,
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
