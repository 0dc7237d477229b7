//! Runs one further command in a task's container, attached to this process.

use anyhow::{Context, Result};
use tokio_stream::StreamExt;

use super::{signals::Signals, stdin, tunnel::Tunnel};
use crate::{
    cli::{
        client::{Client, failure},
        exit::code_of_command,
        output::{
            print::{say, write_through},
            tty,
        },
    },
    model::{Stream, TaskId},
    rpc::{pb, tunnel::EXEC},
};

/// Returns the command's exit code.
pub async fn run(
    client: Client,
    task: TaskId,
    mut start: pb::ExecStart,
    has_terminal: bool,
) -> Result<u8> {
    let mut signals = Signals::new(true)?;
    start.environment.extend(has_terminal.then(|| tty::term_variable().0));
    start.terminal = has_terminal.then(|| tty::size().into());
    let _raw_mode = if has_terminal { tty::Raw::enter()? } else { None };
    let rest = stdin::chunks(has_terminal)?.map(|pb::InputChunk { data, last, resize, .. }| {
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
                if !end.error.is_empty() {
                    say(format_args!("error: {}", end.error));
                }
                return Ok(code_of_command(&end));
            }
        }
    };
    tokio::select! {
        code = copy_output => code,
        number = signals.next() => Ok(128 + number),
    }
}
