//! A further command in the task's container, for `berth exec` or a step. Init starts it, and
//! passes its streams to the executor.

use std::{io, os::fd::OwnedFd, sync::OnceLock};

use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::watch,
};

use super::{pipe_reader::PipeReader, stdin_writer::StdinWriter};
use crate::{
    containerizer::{Channel, ExecCommand, Report},
    model::{OsText, Stream},
    rpc::pb,
    sys,
};

/// The channel to the container's init. It is set once there is a container.
pub type Init = OnceLock<Channel>;

/// Dropping this kills the command's process group, unless the command has ended.
pub struct ExecProcess {
    pub stdin: StdinWriter,
    reports: Reports,
    /// Standard output and standard error, or only a terminal.
    output: Vec<OwnedFd>,
}

struct Reports {
    channel: Channel,
    readiness: AsyncFd<OwnedFd>,
}

impl Reports {
    async fn next(&self) -> io::Result<Option<(Report, Option<OwnedFd>)>> {
        self.readiness.async_io(Interest::READABLE, |_| self.channel.receive()).await
    }
}

pub fn not_running() -> io::Error {
    io::Error::other("the task is not running")
}

/// The end of a command that Berth has failed to run.
pub fn failed(error: impl ToString) -> pb::ExecEnd {
    pb::ExecEnd { error: error.to_string(), ..Default::default() }
}

impl ExecProcess {
    pub async fn start(init: &Init, start: pb::ExecStart) -> Result<Self, pb::ExecEnd> {
        let texts = |list: Vec<Vec<u8>>| list.into_iter().map(OsText).collect();
        let command = ExecCommand {
            command: texts(start.command),
            environment: texts(start.environment),
            terminal: start.terminal.map(Into::into),
        };
        let channel = init.get().and_then(|init| command.send_to(init).ok());
        let channel = channel.ok_or_else(not_running).map_err(failed)?;
        let reports = Reports { readiness: sys::async_fd(&channel).map_err(failed)?, channel };

        // Before `Running`, init sends stdin, stdout and stderr, or one terminal for the first two.
        let mut files: Vec<OwnedFd> = Vec::new();
        loop {
            let report = reports.next().await.and_then(|report| report.ok_or_else(not_running));
            match report.map_err(failed)? {
                (Report::Running, _) => break,
                (Report::LaunchFailed { message, exit_code }, _) => {
                    return Err(pb::ExecEnd { exit_code, signal: None, error: message });
                }
                (Report::Terminal, Some(terminal)) => {
                    files.extend([terminal.try_clone().map_err(failed)?, terminal])
                }
                (_, file) => files.extend(file),
            }
        }
        let mut files = files.into_iter();
        let (stdin, pending_stdin) = StdinWriter::new().await;
        let input = files.next().ok_or_else(not_running);
        input.and_then(|input| pending_stdin.connect(input)).map_err(failed)?;
        Ok(Self { stdin, reports, output: files.collect() })
    }

    pub fn signal(&self, number: i32) {
        // This fails if the command has ended.
        self.reports.channel.send(&number, None).ok();
    }

    /// Passes the command's output to `send`, and returns how it ended. The command's writes block
    /// while `send` does.
    pub async fn until_end<F>(&self, send: impl Fn(pb::ExecOutput) -> F) -> pb::ExecEnd
    where
        F: Future<Output = ()>,
    {
        let ended = watch::Sender::new(false);
        let wait = async {
            let (exit_code, signal) = match self.reports.next().await? {
                Some((Report::Exited { code }, _)) => (Some(code), None),
                Some((Report::Signalled { signal }, _)) => (None, Some(signal)),
                // Init has exited, and the kernel has killed the command with the container.
                _ => (None, Some(libc::SIGKILL)),
            };
            ended.send_replace(true);
            Ok(pb::ExecEnd { exit_code, signal, error: String::new() })
        };
        let stdout = self.copy_output(Stream::Stdout, ended.subscribe(), &send);
        let stderr = self.copy_output(Stream::Stderr, ended.subscribe(), &send);
        tokio::try_join!(wait, stdout, stderr).map_or_else(failed, |(end, (), ())| end)
    }

    async fn copy_output<F: Future<Output = ()>>(
        &self,
        stream: Stream,
        has_ended: watch::Receiver<bool>,
        send: impl Fn(pb::ExecOutput) -> F,
    ) -> io::Result<()> {
        let Some(file) = self.output.get(stream as usize) else { return Ok(()) };
        let mut reader = PipeReader::new(file.try_clone()?, has_ended)?;
        while let Some(bytes) = reader.read().await? {
            let output = match (stream, bytes.to_vec()) {
                (Stream::Stdout, stdout) => pb::ExecOutput { stdout, ..Default::default() },
                (Stream::Stderr, stderr) => pb::ExecOutput { stderr, ..Default::default() },
            };
            send(output).await;
        }
        Ok(())
    }
}
