//! `berth exec`: asks the container's init to start a further command, and carries its streams.

use std::{io, os::fd::OwnedFd, sync::OnceLock};

use tokio::{
    io::Interest,
    sync::{Semaphore, mpsc, watch},
};
use tonic::{Status, Streaming};

use super::{pipe_reader::PipeReader, stdin_writer::StdinWriter};
use crate::{
    containerizer::{Channel, ExecCommand, Report},
    model::{OsText, Stream},
    rpc::pb,
    sys,
};

const MAX_SESSIONS: usize = 64;

type Client = mpsc::Sender<Result<pb::ExecOutput, Status>>;

pub struct ExecSessions {
    /// The channel to the container's init. It is set once there is a container.
    pub init: OnceLock<Channel>,
    /// One for each session that may still begin.
    permits: Semaphore,
}

impl ExecSessions {
    pub fn new() -> Self {
        Self { init: OnceLock::new(), permits: Semaphore::new(MAX_SESSIONS) }
    }

    /// Runs one session. Its command is killed if the client leaves.
    pub async fn serve(&self, inputs: Streaming<pb::ExecInput>, client: Client) {
        let end = tokio::select! {
            end = self.run_command(inputs, &client) => end,
            () = client.closed() => return,
        };
        let end = end
            .unwrap_or_else(|error| pb::ExecEnd { error: error.to_string(), ..Default::default() });
        client.send(Ok(pb::ExecOutput { end: Some(end), ..Default::default() })).await.ok();
    }

    /// Waits until every session's command has ended.
    pub async fn until_all_ended(&self) {
        self.permits.acquire_many(MAX_SESSIONS as u32).await.ok();
    }

    async fn run_command(
        &self,
        mut inputs: Streaming<pb::ExecInput>,
        client: &Client,
    ) -> io::Result<pb::ExecEnd> {
        let too_many =
            |_| io::Error::other(format!("the task has {MAX_SESSIONS} such commands already"));
        let _permit = self.permits.try_acquire().map_err(too_many)?;
        let mut first = inputs.message().await.map_err(io::Error::other)?.unwrap_or_default();
        let pb::ExecStart { command, environment, terminal, .. } =
            first.start.take().unwrap_or_default();
        let texts = |list: Vec<Vec<u8>>| list.into_iter().map(OsText).collect();
        let command = ExecCommand {
            command: texts(command),
            environment: texts(environment),
            terminal: terminal.map(Into::into),
        };
        let not_running = || io::Error::other("the task is not running");
        let channel =
            command.send_to(self.init.get().ok_or_else(not_running)?).map_err(|_| not_running())?;
        let reports = sys::async_fd(&channel)?;
        let next_report = || reports.async_io(Interest::READABLE, |_| channel.receive::<Report>());

        // Before `Running`, init sends stdin, stdout and stderr, or one terminal for the first two.
        let mut files: Vec<OwnedFd> = Vec::new();
        loop {
            match next_report().await?.ok_or_else(not_running)? {
                (Report::Running, _) => break,
                (Report::LaunchFailed { message, exit_code }, _) => {
                    return Ok(pb::ExecEnd { exit_code, signal: None, error: message });
                }
                (Report::Terminal, Some(terminal)) => {
                    files.extend([terminal.try_clone()?, terminal])
                }
                (_, file) => files.extend(file),
            }
        }
        let mut files = files.into_iter();
        let (stdin, pending_stdin) = StdinWriter::new().await;
        pending_stdin.connect(files.next().ok_or_else(not_running)?)?;
        let ended = watch::Sender::new(false);
        let wait = async {
            let (exit_code, signal) = match next_report().await? {
                Some((Report::Exited { code }, _)) => (Some(code), None),
                Some((Report::Signalled { signal }, _)) => (None, Some(signal)),
                // Init has exited, and the kernel has killed the command with the container.
                _ => (None, Some(libc::SIGKILL)),
            };
            ended.send_replace(true);
            Ok(pb::ExecEnd { exit_code, signal, error: String::new() })
        };
        let stdout = copy_output(files.next(), Stream::Stdout, ended.subscribe(), client);
        let stderr = copy_output(files.next(), Stream::Stderr, ended.subscribe(), client);
        tokio::select! {
            result = async { tokio::try_join!(wait, stdout, stderr) } => Ok(result?.0),
            () = copy_input(&stdin, first, inputs) => Err(io::Error::other("the connection broke")),
        }
    }
}

/// Returns when the client has left.
async fn copy_input(stdin: &StdinWriter, first: pb::ExecInput, mut rest: Streaming<pb::ExecInput>) {
    let mut next = Some(first);
    let mut offset = 0;
    while let Some(pb::ExecInput { data, last, resize, .. }) = next {
        let receipt = stdin.write(pb::InputChunk { offset, data, last, resize }).await;
        offset = receipt.map_or(offset, |receipt| receipt.offset);
        next = rest.message().await.ok().flatten();
    }
}

async fn copy_output(
    file: Option<OwnedFd>,
    stream: Stream,
    has_ended: watch::Receiver<bool>,
    client: &Client,
) -> io::Result<()> {
    let Some(file) = file else { return Ok(()) };
    let mut reader = PipeReader::new(file, has_ended)?;
    while let Some(bytes) = reader.read().await? {
        let output = match (stream, bytes.to_vec()) {
            (Stream::Stdout, stdout) => pb::ExecOutput { stdout, ..Default::default() },
            (Stream::Stderr, stderr) => pb::ExecOutput { stderr, ..Default::default() },
        };
        client.send(Ok(output)).await.map_err(io::Error::other)?;
    }
    Ok(())
}
