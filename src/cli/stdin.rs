//! Forwards our standard input to a task.

use std::{
    io::{self, Read},
    os::{fd::AsFd, unix::fs::MetadataExt},
};

use bytes::Bytes;
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::{client::Client, terminal::say};
use crate::{
    model::TaskId,
    rpc::{Backoff, pb, transport},
};

const CHUNK_BYTES: usize = 256 << 10;

/// False if it is `/dev/null`, which the task can as well open itself.
pub fn may_have_data() -> bool {
    let null = std::fs::metadata("/dev/null").map(|null| null.rdev());
    rustix::fs::fstat(io::stdin().as_fd()).is_ok_and(|own| null.ok() != Some(own.st_rdev))
}

/// One chunk is under way at a time, and is sent again until the task has it.
pub async fn forward(client: Client, task: TaskId) {
    let mut chunks = read_in_background();
    let mut link = Link { client, task, open: None };
    let mut offset = 0;
    loop {
        let data = chunks.recv().await.unwrap_or_default();
        let chunk = pb::InputChunk { offset, last: data.is_empty(), data };
        let mut backoff = Backoff::default();
        loop {
            match link.deliver(chunk.clone()).await {
                Ok(receipt) if receipt.closed => return,
                Ok(_) => break,
                Err(status) if transport::is_transient(&status) => backoff.pause().await,
                Err(status) => {
                    return say(format_args!("berth: cannot forward input: {}", status.message()));
                }
            }
        }
        offset += chunk.data.len() as u64;
    }
}

fn read_in_background() -> mpsc::Receiver<Bytes> {
    let (sender, chunks) = mpsc::channel(1);
    std::thread::spawn(move || {
        // In the background of a terminal, reading then fails, and does not stop us.
        SigSet::from(Signal::SIGTTIN).thread_block().ok();
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            match io::stdin().read(&mut buffer) {
                Ok(0) => break,
                Ok(length)
                    if sender.blocking_send(Bytes::copy_from_slice(&buffer[..length])).is_ok() => {}
                Ok(_) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    super::terminal::wait_until_ready(
                        io::stdin().as_fd(),
                        rustix::event::PollFlags::IN,
                    );
                }
                Err(_) if io::IsTerminal::is_terminal(&io::stdin()) => break,
                Err(error) => {
                    break say(format_args!("berth: cannot read standard input: {error}"));
                }
            }
        }
    });
    chunks
}

struct Link {
    client: Client,
    task: TaskId,
    open: Option<(mpsc::Sender<pb::WriteInputRequest>, Streaming<pb::InputReceipt>)>,
}

impl Link {
    async fn deliver(&mut self, chunk: pb::InputChunk) -> Result<pb::InputReceipt, Status> {
        let broken = || Status::unavailable("the stream ended");
        let request = pb::WriteInputRequest { task: Some(self.task.into()), chunk: Some(chunk) };
        let (requests, mut receipts) = match self.open.take() {
            Some((requests, receipts)) => {
                requests.send(request).await.map_err(|_| broken())?;
                (requests, receipts)
            }
            None => {
                let (requests, stream) = mpsc::channel(1);
                requests.send(request).await.map_err(|_| broken())?;
                (requests, self.client.write_input(ReceiverStream::new(stream)).await?.into_inner())
            }
        };
        let receipt = receipts.message().await?.ok_or_else(broken)?;
        self.open = Some((requests, receipts));
        Ok(receipt)
    }
}
