//! `berth exec`: has init start a further command, and carries that command's streams.

use std::{io, os::fd::OwnedFd, sync::OnceLock};

use tokio::{
    io::Interest,
    sync::{Semaphore, mpsc, watch},
};
use tonic::{Status, Streaming};

use super::{input::Input, outlet::Outlet};
use crate::{
    containerizer::{Channel, ExecCommand, Report},
    model::{OsText, Stream},
    rpc::pb,
    sys,
};

const MOST_AT_ONCE: usize = 64;

type Caller = mpsc::Sender<Result<pb::ExecOutput, Status>>;

pub struct Guests {
    /// Set once there is a container.
    pub init: OnceLock<Channel>,
    seats: Semaphore,
}

impl Guests {
    pub fn new() -> Self {
        Self { init: OnceLock::new(), seats: Semaphore::new(MOST_AT_ONCE) }
    }

    pub async fn serve(&self, inputs: Streaming<pb::ExecInput>, caller: Caller) {
        let end = tokio::select! {
            end = self.attend(inputs, &caller) => end,
            () = caller.closed() => return,
        };
        let end = end
            .unwrap_or_else(|error| pb::ExecEnd { error: error.to_string(), ..Default::default() });
        caller.send(Ok(pb::ExecOutput { end: Some(end), ..Default::default() })).await.ok();
    }

    /// Waits until each guest's caller has been told how it ended.
    pub async fn until_none(&self) {
        self.seats.acquire_many(MOST_AT_ONCE as u32).await.ok();
    }

    async fn attend(
        &self,
        mut inputs: Streaming<pb::ExecInput>,
        caller: &Caller,
    ) -> io::Result<pb::ExecEnd> {
        let full =
            |_| io::Error::other(format!("the task has {MOST_AT_ONCE} such commands already"));
        let _seat = self.seats.try_acquire().map_err(full)?;
        let mut first = inputs.message().await.map_err(io::Error::other)?.unwrap_or_default();
        let pb::ExecStart { command, environment, terminal, .. } =
            first.start.take().unwrap_or_default();
        let texts = |list: Vec<Vec<u8>>| list.into_iter().map(OsText).collect();
        let guest = ExecCommand {
            command: texts(command),
            environment: texts(environment),
            terminal: terminal.map(Into::into),
        };
        let not_running = || io::Error::other("the task is not running");
        let channel =
            guest.send_to(self.init.get().ok_or_else(not_running)?).map_err(|_| not_running())?;
        let reports = sys::watch(&channel)?;
        let next_report = || reports.async_io(Interest::READABLE, |_| channel.receive::<Report>());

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
        let (mut files, (input, plug), ended) =
            (files.into_iter(), Input::new().await, watch::Sender::new(false));
        plug.connect(files.next().ok_or_else(not_running)?)?;
        let wait = async {
            let (exit_code, signal) = match next_report().await? {
                Some((Report::Exited { code }, _)) => (Some(code), None),
                Some((Report::Signalled { signal }, _)) => (None, Some(signal)),
                // It has gone with the container.
                _ => (None, Some(libc::SIGKILL)),
            };
            ended.send_replace(true);
            Ok(pb::ExecEnd { exit_code, signal, error: String::new() })
        };
        let [stdout, stderr] =
            Stream::BOTH.map(|stream| pass_on(files.next(), stream, ended.subscribe(), caller));
        tokio::select! {
            ran = async { tokio::try_join!(wait, stdout, stderr) } => Ok(ran?.0),
            () = feed(&input, first, inputs) => Err(io::Error::other("the connection broke")),
        }
    }
}

/// Returns when the caller has left.
async fn feed(input: &Input, first: pb::ExecInput, mut rest: Streaming<pb::ExecInput>) {
    let (mut next, mut offset) = (Some(first), 0);
    while let Some(pb::ExecInput { data, last, resize, .. }) = next {
        let receipt = input.feed(pb::InputChunk { offset, data, last, resize }).await;
        offset = receipt.map_or(offset, |receipt| receipt.offset);
        next = rest.message().await.ok().flatten();
    }
}

async fn pass_on(
    file: Option<OwnedFd>,
    stream: Stream,
    has_ended: watch::Receiver<bool>,
    caller: &Caller,
) -> io::Result<()> {
    let Some(file) = file else { return Ok(()) };
    let mut outlet = Outlet::new(file, has_ended)?;
    while let Some(bytes) = outlet.read().await? {
        let output = match (stream, bytes.to_vec()) {
            (Stream::Stdout, stdout) => pb::ExecOutput { stdout, ..Default::default() },
            (Stream::Stderr, stderr) => pb::ExecOutput { stderr, ..Default::default() },
        };
        caller.send(Ok(output)).await.map_err(io::Error::other)?;
    }
    Ok(())
}
