//! The client's side of one rank: a call to `TaskService.Step`, made again whenever it breaks.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio_stream::{StreamExt, wrappers::WatchStream};
use tonic::Status;
use uuid::Uuid;

use super::reconnection::Reconnection;
use crate::{
    cli::{
        attach::tunnel::Tunnel,
        client::{Client, failure},
        output::lines::{LineFormatter, write_lines},
    },
    model::{Stream, TaskId},
    rpc::{CodedError, ErrorCode, pb, transport, tunnel::TASK_ENDED},
};

const STEP: &str = "/berth.v1.TaskService/Step";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RankAddress {
    pub task: TaskId,
    pub attempt: u32,
    pub id: Uuid,
}

impl RankAddress {
    fn tunnel(self, client: Client) -> Tunnel {
        Tunnel::to_attempt(client, self.task, self.attempt, STEP)
    }

    /// Kills the rank if it runs, and has its executor forget it. It waits for a daemon that is
    /// away, until the executor has done that itself. Any other error means that there is no such rank.
    pub async fn release(self, client: Client, mut reconnection: Reconnection) {
        let request =
            pb::StepRequest { rank_id: self.id.to_string(), release: true, ..Default::default() };
        let call = || async {
            let mut replies = self.tunnel(client.clone()).call::<()>(request.clone()).await?;
            while replies.message().await?.is_some() {}
            Ok(())
        };
        while let Err(status) = call().await
            && transport::is_transient(&status)
            && reconnection.pause(self.task, status).await.is_ok()
        {}
    }
}

pub struct RankClient {
    pub client: Client,
    pub number: usize,
    pub address: RankAddress,
    /// `None` once the executor has answered.
    pub start: Option<pb::ExecStart>,
    pub reconnection: Reconnection,
    /// Every signal so far.
    pub signals: watch::Receiver<Vec<i32>>,
    /// By stream, if the output is printed as whole lines.
    pub lines: Option<[LineFormatter; 2]>,
}

/// What each new call goes on from.
#[derive(Default)]
struct Progress {
    /// How many outputs have been printed.
    printed: watch::Sender<u64>,
    /// The latest chunk of input, which the rank may lack.
    input: watch::Sender<Option<pb::InputChunk>>,
    receipt: watch::Sender<pb::InputReceipt>,
}

impl RankClient {
    /// Returns the rank's number and its end, once all its output has been printed.
    pub async fn run(
        mut self,
        input: mpsc::Receiver<pb::InputChunk>,
    ) -> Result<(usize, pb::ExecEnd)> {
        let progress = Progress::default();
        let end = tokio::select! {
            end = self.until_end(&progress) => end?,
            never = feed_input(input, &progress) => never,
        };
        for (stream, lines) in Stream::BOTH.into_iter().zip(self.lines.iter_mut().flatten()) {
            write_lines(stream, lines.flush()).await?;
        }
        // If the wait for the rank has run out, this makes one try.
        self.address.release(self.client, self.reconnection).await;
        Ok((self.number, end))
    }

    async fn until_end(&mut self, progress: &Progress) -> Result<pb::ExecEnd> {
        loop {
            match self.call(progress).await? {
                Ok(end) => return Ok(end),
                // Two steps that had each started in part would wait for each other's streams.
                Err(status) if self.start.is_some() && is_stream_limit(&status) => bail!(
                    "rank {} cannot start: {}, and each rank takes one\n  \
                     help: start fewer ranks, or wait for another step to end",
                    self.number,
                    failure(status)
                ),
                Err(status) if transport::is_transient(&status) => {
                    if let Err(error) = self.reconnection.pause(self.address.task, status).await {
                        return Ok(pb::ExecEnd { error: error.to_string(), ..Default::default() });
                    }
                }
                // The other tasks of the job may well go on, and so do their ranks.
                Err(status) if status.code() == TASK_ENDED => {
                    let error = format!("task {} has ended", self.address.task);
                    return Ok(pb::ExecEnd { error, ..Default::default() });
                }
                Err(status) => {
                    let rank = format!("rank {}, in task {}", self.number, self.address.task);
                    return Err(failure(status).context(rank));
                }
            }
        }
    }

    /// The outer error is a failure to print, and the inner one the failure of the call.
    async fn call(&mut self, progress: &Progress) -> Result<Result<pb::ExecEnd, Status>> {
        let first = pb::StepRequest {
            rank_id: self.address.id.to_string(),
            start: self.start.clone(),
            reconnect_timeout_ms: self.reconnection.timeout.map(|limit| limit.as_millis() as u64),
            acknowledged: *progress.printed.borrow(),
            ..Default::default()
        };
        let acknowledgements = WatchStream::from_changes(progress.printed.subscribe())
            .map(|acknowledged| pb::StepRequest { acknowledged, ..Default::default() });
        let input = WatchStream::new(progress.input.subscribe())
            .map(|input| pb::StepRequest { input, ..Default::default() });
        let signals = WatchStream::new(self.signals.clone())
            .map(|signals| pb::StepRequest { signals, ..Default::default() });
        let rest = acknowledgements.merge(input).merge(signals);
        let tunnel = self.address.tunnel(self.client.clone());
        let mut replies = match tunnel.call_streaming(first, rest).await {
            Ok(replies) => replies,
            Err(status) => return Ok(Err(status)),
        };
        loop {
            let pb::StepReply { output, receipt } = match replies.message().await {
                Ok(Some(reply)) => reply,
                Ok(None) => return Ok(Err(Status::unavailable("the stream ended"))),
                Err(status) => return Ok(Err(status)),
            };
            self.start = None;
            self.reconnection.on_reply();
            progress.receipt.send_replace(receipt.unwrap_or_default());
            let Some(pb::ExecOutput { stdout, stderr, end }) = output else { continue };
            self.print(Stream::Stdout, stdout).await?;
            self.print(Stream::Stderr, stderr).await?;
            if let Some(end) = end {
                return Ok(Ok(end));
            }
            progress.printed.send_modify(|printed| *printed += 1);
        }
    }

    async fn print(&mut self, stream: Stream, bytes: Vec<u8>) -> Result<()> {
        let bytes = match &mut self.lines {
            Some(formatters) => formatters[stream as usize].push(&bytes),
            None => bytes,
        };
        Ok(write_lines(stream, bytes).await?)
    }
}

fn is_stream_limit(status: &Status) -> bool {
    CodedError::in_status(status).is_some_and(|error| error.code == ErrorCode::TooManyStreams)
}

/// Offers one chunk at a time, until the rank has it. Never returns.
async fn feed_input<T>(mut chunks: mpsc::Receiver<pb::InputChunk>, progress: &Progress) -> T {
    let mut receipts = progress.receipt.subscribe();
    while let Some(chunk) = chunks.recv().await {
        let end = chunk.offset + chunk.data.len() as u64;
        progress.input.send_replace(Some(chunk));
        let receipt = receipts.wait_for(|receipt| receipt.closed || receipt.offset >= end).await;
        if receipt.is_ok_and(|receipt| receipt.closed) {
            break;
        }
    }
    drop(chunks);
    std::future::pending().await
}
