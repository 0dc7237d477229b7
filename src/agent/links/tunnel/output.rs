//! `OutputService.Read`: sends an attempt's stored output, and follows it while its executor lives.

use std::{
    io,
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_stream::{StreamExt, wrappers::WatchStream};
use tonic::{Status, Streaming};

use crate::{
    agent::{blocking_pool::BlockingPool, links},
    model::{Offsets, OutputRange, Stream},
    rpc::{
        Backoff, WireEnum, pb,
        tunnel::{Reply, UNREADABLE_OUTPUT, encode},
    },
    spool::{self, OpenDir},
};

/// How long an executor has to confirm a release. After as long, it stops waiting by itself.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// For all tunnels. Clients decide how many there are, and a stalled disk must not let them take
/// the threads that teardowns need.
pub static READ_POOL: LazyLock<BlockingPool> = LazyLock::new(|| BlockingPool::new(64));

/// What a reader has with the executor. With `range.hold`, the executor makes the task wait rather
/// than drop output after `position`. If this is only dropped, it expects the reader back.
#[derive(Default)]
pub struct Subscription {
    /// The end of what has been sent.
    position: watch::Sender<Offsets>,
    /// The replies to `FollowOutput`, while that call is open.
    progress: Option<Streaming<pb::Offsets>>,
}

impl Subscription {
    /// Tells the executor that the reader has left for good.
    pub async fn release(self) {
        let Self { position, progress } = self;
        let Some(mut progress) = progress else { return };
        position.send_replace(Offsets::END);
        drop(position);
        // Dropping the call would reset it, and HTTP/2 would discard that last position unsent.
        let until_closed = async { while let Ok(Some(_)) = progress.message().await {} };
        timeout(RELEASE_TIMEOUT, until_closed).await.ok();
    }
}

pub async fn send(
    dir: io::Result<Option<OpenDir>>,
    range: OutputRange,
    subscription: &mut Subscription,
    replies: &mpsc::Sender<Reply>,
) -> Result<(), Status> {
    let Subscription { position, progress } = subscription;
    position.send_replace(range.from);
    let send_all = async {
        // The lock keeps the directory from expiring while it is read.
        let dir = dir?.filter(|dir| dir.file().try_lock_shared().is_ok());
        let expired = || io::Error::other("it has expired, or made way on a full disk");
        let dir = Arc::new(dir.ok_or_else(expired)?);
        let reader = OutputReader { dir, with_times: range.with_times, position, replies };
        if let Some(lines) = range.tail_lines {
            reader.skip_to_last(lines).await?;
        }
        if range.follow {
            reader.follow(range.hold, progress).await?;
        }
        reader.send_stored().await
    };
    send_all.await.map_err(|error| match error.raw_os_error() {
        // The agent is out of descriptors for now, so the client should try again.
        Some(libc::EMFILE | libc::ENFILE) => {
            Status::unavailable(format!("{UNREADABLE_OUTPUT}{error}"))
        }
        _ => Status::not_found(format!("{UNREADABLE_OUTPUT}{error}")),
    })
}

struct OutputReader<'a> {
    dir: Arc<OpenDir>,
    with_times: bool,
    position: &'a watch::Sender<Offsets>,
    replies: &'a mpsc::Sender<Reply>,
}

impl OutputReader<'_> {
    /// Sends an empty piece for each stream, which tells the client where that stream begins.
    async fn skip_to_last(&self, lines: u64) -> io::Result<()> {
        for stream in Stream::BOTH {
            let dir = self.dir.clone();
            let find = move || spool::start_of_last_lines(dir.path(), stream, lines);
            let start = READ_POOL.run(find).await?;
            let offset = self.position.borrow()[stream].max(start);
            self.position.send_modify(|position| position[stream] = offset);
            self.send_piece(pb::OutputPiece {
                stream: stream.to_wire(),
                offset,
                ..Default::default()
            })
            .await?;
        }
        Ok(())
    }

    /// Returns once the output is complete, or the executor is gone.
    async fn follow(
        &self,
        applies_backpressure: bool,
        progress: &mut Option<Streaming<pb::Offsets>>,
    ) -> io::Result<()> {
        let mut backoff = Backoff::default();
        for tries in 0.. {
            let Some(mut executor) = links::executor::connect(&self.dir).await else { break };
            let positions = WatchStream::new(self.position.subscribe())
                .filter(move |_| applies_backpressure)
                .map(pb::Offsets::from);
            if let Ok(response) = executor.follow_output(positions).await
                && self.send_as_stored(progress.insert(response.into_inner())).await?
            {
                break;
            } else if tries > 2 {
                backoff.pause().await;
            }
        }
        *progress = None;
        Ok(())
    }

    /// Returns true if the executor has said that the output is complete, and false if the
    /// connection to it broke.
    async fn send_as_stored(&self, progress: &mut Streaming<pb::Offsets>) -> io::Result<bool> {
        loop {
            let stored: Offsets = match progress.message().await {
                Ok(Some(stored)) => stored.into(),
                ended => return Ok(ended.is_ok()),
            };
            let position = *self.position.borrow();
            if Stream::BOTH.iter().any(|&stream| stored[stream] > position[stream]) {
                self.send_stored().await?;
            }
        }
    }

    /// Sends all that is on disk after `position`.
    async fn send_stored(&self) -> io::Result<()> {
        loop {
            let dir = self.dir.clone();
            let from = *self.position.borrow();
            let with_times = self.with_times;
            let read = move || spool::read_pieces(dir.path(), from, with_times);
            for (stream, piece) in Stream::BOTH.into_iter().zip(READ_POOL.run(read).await?) {
                let Some(spool::Piece { offset, data, times }) = piece else { continue };
                let end = offset + data.len() as u64;
                let dropped = offset - from[stream];
                let data = data.into();
                let to_wire =
                    |spool::WriteTime { offset, time }| pb::WriteTime { offset, time_ms: time.0 };
                self.send_piece(pb::OutputPiece {
                    stream: stream.to_wire(),
                    offset,
                    data,
                    dropped,
                    times: times.into_iter().map(to_wire).collect(),
                })
                .await?;
                self.position.send_modify(|position| position[stream] = end);
            }
            if *self.position.borrow() == from {
                return Ok(());
            }
        }
    }

    async fn send_piece(&self, piece: pb::OutputPiece) -> io::Result<()> {
        let sent = self.replies.send(Reply::Message(encode(piece))).await;
        sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
