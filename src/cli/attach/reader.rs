//! Copies one attempt's output to our own.

use std::time::Duration;

use anyhow::Result;
use tonic::{Code, Status};

use crate::{
    cli::{
        client::{Client, Waiting, failure},
        output::print::{say, write_through},
    },
    model::{OutputRange, Stream, TaskId},
    rpc::{WireEnum, pb, transport},
};

/// Without `-f`: long enough for a daemon to restart.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Reader {
    pub client: Client,
    pub task: TaskId,
    pub attempt: u32,
    pub range: OutputRange,
}

impl Reader {
    /// Writes each byte once, to the stream that it came from, however often the connection breaks.
    /// The inner error says why output is missing, which need not stop the caller.
    pub async fn copy(mut self) -> Result<Result<(), String>> {
        let mut waiting: Option<Waiting> = None;
        loop {
            let before = self.range.from;
            let Err(status) = self.copy_until_broken().await? else { return Ok(Ok(())) };
            waiting.take_if(|_| self.range.from != before);
            // Those who follow are told of a lost master or agent by the events.
            let waiting = waiting.get_or_insert_with(|| Waiting::new().quietly(self.range.follow));
            match transport::is_transient(&status) {
                true if self.range.follow || waiting.since.elapsed() < PATIENCE => {
                    waiting.pause(status).await
                }
                false if status.code() != Code::NotFound => return Err(failure(status)),
                _ => return Ok(Err(failure(status).to_string())),
            }
        }
    }

    async fn copy_until_broken(&mut self) -> Result<Result<(), Status>> {
        let (task, range) = (Some(self.task.into()), Some(self.range.into()));
        let mut pieces = match self
            .client
            .read_output(pb::ReadOutputRequest { task, attempt: self.attempt, range })
            .await
        {
            Ok(response) => response.into_inner(),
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
        // Once the second stream's start is known too, the offsets say where we are.
        self.range.tail_lines.take_if(|_| stream == Stream::Stderr);
        self.range.from[stream] = piece.offset.saturating_add(piece.data.len() as u64);
        Ok(tokio::task::spawn_blocking(move || write_through(stream, &piece.data)).await??)
    }
}
