//! Copies one attempt's output to this process's stdout and stderr.

use std::time::Duration;

use anyhow::Result;
use tonic::{Code, Status};

use super::tunnel::Tunnel;
use crate::{
    cli::{
        client::{Client, Waiting, failure},
        output::print::{say, write_through},
    },
    model::{OutputRange, Stream, TaskId},
    rpc::{
        WireEnum, pb, transport,
        tunnel::{READ_OUTPUT, WRONG_TASK_STATE},
    },
};

/// How long to keep trying when not following, which is enough for a daemon to restart. A reader
/// that follows tries for ever.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct OutputReader {
    pub client: Client,
    pub task: TaskId,
    pub attempt: u32,
    pub range: OutputRange,
    /// Whether to wait for a daemon that is away.
    pub retries: bool,
    /// If set, the output is added to this, by stream, and is not printed.
    pub collected: Option<[Vec<u8>; 2]>,
}

impl OutputReader {
    pub fn new(client: Client, task: TaskId, attempt: u32, range: OutputRange) -> Self {
        Self { client, task, attempt, range, retries: true, collected: None }
    }

    /// Writes each byte once, to the stream that it came from, however often the connection breaks.
    /// The inner error says why output is missing, which need not stop the caller.
    pub async fn copy(&mut self) -> Result<Result<(), String>> {
        let mut waiting: Option<Waiting> = None;
        loop {
            let before = self.range.from;
            let Err(status) = self.copy_until_broken().await? else { return Ok(Ok(())) };
            if self.range.from != before {
                waiting = None;
            }
            // When following, the job's events already report a lost master or agent.
            let waiting = waiting.get_or_insert_with(|| Waiting::new().quietly(self.range.follow));
            let is_transient = transport::is_transient(&status);
            let has_time = self.range.follow || waiting.since.elapsed() < RETRY_TIMEOUT;
            if is_transient && self.retries && has_time {
                waiting.pause(status).await;
            } else if is_transient || status.code() == Code::NotFound {
                // One wait is enough for a daemon that restarts, so a caller can spare itself more.
                self.retries &= !is_transient;
                return Ok(Err(failure(status).to_string()));
            } else {
                return Err(failure(status));
            }
        }
    }

    /// The outer error is a failure to write, and the inner one the failure of the call.
    async fn copy_until_broken(&mut self) -> Result<Result<(), Status>> {
        let tunnel = Tunnel::to_attempt(self.client.clone(), self.task, self.attempt, READ_OUTPUT);
        let mut pieces = match tunnel.call(pb::OutputRange::from(self.range)).await {
            Ok(pieces) => pieces,
            // An attempt that has not started has no output.
            Err(status) if status.code() == WRONG_TASK_STATE => return Ok(Ok(())),
            Err(status) => return Ok(Err(status)),
        };
        loop {
            match pieces.message().await {
                Ok(Some(piece)) => self.write(piece).await?,
                ended => return Ok(ended.map(drop)),
            }
        }
    }

    async fn write(&mut self, piece: pb::OutputPiece) -> Result<()> {
        let Some(stream) = Stream::from_wire(piece.stream) else { return Ok(()) };
        if piece.dropped > 0 {
            say(format_args!(
                "berth: {} bytes of task {}'s {stream} were dropped here",
                piece.dropped, self.task
            ));
        }
        // With `tail_lines`, the first two pieces say where stdout and then stderr begin. After
        // those, a new call resumes by offset.
        if stream == Stream::Stderr {
            self.range.tail_lines = None;
        }
        self.range.from[stream] = piece.offset.saturating_add(piece.data.len() as u64);
        if let Some(collected) = &mut self.collected {
            collected[stream as usize].extend_from_slice(&piece.data);
            return Ok(());
        }
        Ok(tokio::task::spawn_blocking(move || write_through(stream, &piece.data)).await??)
    }
}
