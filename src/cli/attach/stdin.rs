//! Forwards this process's standard input to a task.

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
use tonic::Status;

use super::tunnel::{Tunnel, TunnelReplies};
use crate::{
    cli::{
        client::Client,
        output::{
            print::{say, wait_until_ready},
            tty,
        },
    },
    model::TaskId,
    rpc::{
        Backoff, pb, transport,
        tunnel::{FEED_INPUT, MAX_INPUT_CHUNK_BYTES, TASK_ENDED},
    },
};

/// False if standard input is `/dev/null`, which then need not be forwarded.
pub fn may_have_data() -> bool {
    let null = std::fs::metadata("/dev/null").map(|null| null.rdev());
    rustix::fs::fstat(io::stdin().as_fd()).is_ok_and(|own| null.ok() != Some(own.st_rdev))
}

/// Standard input and, for a command with a terminal, each new size of this process's terminal.
/// The chunks have no offsets yet.
pub fn chunks(
    has_terminal: bool,
) -> io::Result<impl Stream<Item = pb::InputChunk> + Unpin + use<>> {
    let data = ReceiverStream::new(read_in_background()).chain(once(Bytes::new()));
    let data =
        data.map(|data| pb::InputChunk { last: data.is_empty(), data, ..Default::default() });
    let changes = SignalStream::new(signal(SignalKind::window_change())?);
    // The size is sent once at first, since it may have changed while the job waited.
    let sizes = once(()).chain(changes).filter(move |()| has_terminal);
    Ok(sizes
        .map(|()| pb::InputChunk { resize: Some(tty::size().into()), ..Default::default() })
        .merge(data))
}

/// Sends one chunk at a time, and sends it again until the task has acknowledged it.
pub async fn forward(
    client: Client,
    task: TaskId,
    attempt: u32,
    mut chunks: impl Stream<Item = pb::InputChunk> + Unpin,
) {
    let mut call = InputCall { client, task, attempt, open: None };
    let mut offset = 0;
    while let Some(chunk) = chunks.next().await {
        let chunk = pb::InputChunk { offset, ..chunk };
        let mut backoff = Backoff::default();
        loop {
            match call.deliver(chunk.clone()).await {
                Ok(receipt) if receipt.closed => return,
                Ok(_) => break,
                Err(status) if status.code() == TASK_ENDED => return,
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
        // A background job that reads its terminal then gets an error, and is not suspended.
        SigSet::from(Signal::SIGTTIN).thread_block().ok();
        let mut buffer = vec![0; MAX_INPUT_CHUNK_BYTES];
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

/// A call to `FeedInput`, which is made again whenever it breaks.
struct InputCall {
    client: Client,
    task: TaskId,
    attempt: u32,
    open: Option<(mpsc::Sender<pb::InputChunk>, TunnelReplies<pb::InputReceipt>)>,
}

impl InputCall {
    async fn deliver(&mut self, chunk: pb::InputChunk) -> Result<pb::InputReceipt, Status> {
        let broken = || Status::unavailable("the stream ended");
        let (chunks, mut receipts) = match self.open.take() {
            Some((chunks, receipts)) => {
                chunks.send(chunk).await.map_err(|_| broken())?;
                (chunks, receipts)
            }
            None => {
                let (chunks, rest) = mpsc::channel(1);
                let tunnel =
                    Tunnel::to_attempt(self.client.clone(), self.task, self.attempt, FEED_INPUT);
                (chunks, tunnel.call_streaming(chunk, ReceiverStream::new(rest)).await?)
            }
        };
        let receipt = receipts.message().await?.ok_or_else(broken)?;
        self.open = Some((chunks, receipts));
        Ok(receipt)
    }
}
