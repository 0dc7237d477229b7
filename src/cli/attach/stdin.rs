//! Forwards our standard input to a task.

use std::{
    io::{self, Read},
    os::{fd::AsFd, unix::fs::MetadataExt},
};

use bytes::Bytes;
use nix::sys::signal::{SigSet, Signal};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tokio_stream::{
    Stream, StreamExt, once,
    wrappers::{ReceiverStream, SignalStream},
};
use tonic::{Status, Streaming};

use crate::{
    cli::{
        client::Client,
        output::{
            print::{say, wait_until_ready},
            tty,
        },
    },
    model::TaskId,
    rpc::{Backoff, pb, transport},
};

const CHUNK_BYTES: usize = 256 << 10;

/// False if it is `/dev/null`, which the task can as well open itself.
pub fn may_have_data() -> bool {
    let null = std::fs::metadata("/dev/null").map(|null| null.rdev());
    rustix::fs::fstat(io::stdin().as_fd()).is_ok_and(|own| null.ok() != Some(own.st_rdev))
}

/// What we read and, for a command with a terminal, each size of our own. The chunks have no offsets.
pub fn chunks(
    has_terminal: bool,
) -> io::Result<impl Stream<Item = pb::InputChunk> + Unpin + use<>> {
    let data = ReceiverStream::new(read_in_background()).chain(once(Bytes::new()));
    let data =
        data.map(|data| pb::InputChunk { last: data.is_empty(), data, ..Default::default() });
    let changes = SignalStream::new(signal(SignalKind::window_change())?);
    // It may have changed while the job waited.
    let sizes = once(()).chain(changes).filter(move |()| has_terminal);
    Ok(sizes
        .map(|()| pb::InputChunk { resize: Some(tty::size().into()), ..Default::default() })
        .merge(data))
}

/// One chunk is under way at a time, and is sent again until the task has it.
pub async fn forward(
    client: Client,
    task: TaskId,
    mut chunks: impl Stream<Item = pb::InputChunk> + Unpin,
) {
    let mut link = Link { client, task, open: None };
    let mut offset = 0;
    while let Some(chunk) = chunks.next().await {
        let chunk = pb::InputChunk { offset, ..chunk };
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
                    wait_until_ready(io::stdin().as_fd(), rustix::event::PollFlags::IN);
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
