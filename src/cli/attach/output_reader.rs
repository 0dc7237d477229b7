//! Copies one attempt's output to this process's stdout and stderr.

use std::time::Duration;

use anyhow::Result;
use tonic::{Code, Status};

use super::tunnel::Tunnel;
use crate::{
    cli::{
        client::{Client, Waiting, failure},
        output::{
            lines::{LineFlags, LineFormatter, write_lines},
            print::{say, write_through},
        },
    },
    model::{OutputRange, Stream, TailScanner, TaskId},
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
    /// By stream, if the output is printed as whole lines.
    pub lines: Option<[LineFormatter; 2]>,
}

impl OutputReader {
    pub fn new(client: Client, task: TaskId, attempt: u32, range: OutputRange) -> Self {
        Self { client, task, attempt, range, retries: true, collected: None, lines: None }
    }

    pub fn with_lines(mut self, flags: LineFlags) -> Self {
        self.range.with_times = flags.timestamps;
        self.lines = flags.formatters(self.task);
        self
    }

    /// Writes each byte once, to the stream that it came from, however often the connection breaks.
    /// The inner error says why output is missing, which need not stop the caller.
    pub async fn copy(&mut self) -> Result<Result<(), String>> {
        let completeness = self.copy_with_retries().await?;
        for stream in Stream::BOTH {
            self.end_line(stream).await?;
        }
        Ok(completeness)
    }

    /// Writes this text for each stream, in place of output that is missing.
    pub async fn write_instead(&mut self, texts: [String; 2]) -> Result<()> {
        let tail_lines = self.range.tail_lines;
        for (stream, text) in Stream::BOTH.into_iter().zip(texts) {
            let mut data = text.into_bytes();
            data.drain(
                ..tail_lines.and_then(|n| TailScanner::new(n).find_start(&data)).unwrap_or(0),
            );
            let piece = pb::OutputPiece {
                stream: stream.to_wire(),
                data: data.into(),
                ..Default::default()
            };
            self.write(piece).await?;
            self.end_line(stream).await?;
        }
        Ok(())
    }

    async fn copy_with_retries(&mut self) -> Result<Result<(), String>> {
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
            self.end_line(stream).await?;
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
        if let Some(formatters) = &mut self.lines {
            let lines = formatters[stream as usize].push_piece(&piece);
            return self.write_lines(stream, lines).await;
        }
        if let Some(collected) = &mut self.collected {
            collected[stream as usize].extend_from_slice(&piece.data);
            return Ok(());
        }
        Ok(tokio::task::spawn_blocking(move || write_through(stream, &piece.data)).await??)
    }

    /// Prints a line whose end will not come.
    async fn end_line(&mut self, stream: Stream) -> Result<()> {
        let Some(formatters) = &mut self.lines else { return Ok(()) };
        let line = formatters[stream as usize].flush();
        self.write_lines(stream, line).await
    }

    async fn write_lines(&mut self, stream: Stream, lines: Vec<u8>) -> Result<()> {
        match &mut self.collected {
            Some(collected) => collected[stream as usize].extend(lines),
            None => write_lines(stream, lines).await?,
        }
        Ok(())
    }
}
