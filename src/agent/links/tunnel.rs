//! Answers the master's relays: an attempt's output and input, `exec`, and the list of images.

use std::{io, sync::Arc};

use tokio::{
    sync::{mpsc, watch},
    task::spawn_blocking,
};
use tokio_stream::{
    StreamExt,
    wrappers::{ReceiverStream, WatchStream},
};
use tonic::{Status, Streaming, transport::Channel};

use crate::{
    agent::{images, links, storage::Storage},
    image::Cache,
    model::{AttemptId, Offsets, OutputRange, Relay, RelayKind, Stream},
    rpc::{
        Backoff, WireEnum,
        pb::{
            self, agent_service_client::AgentServiceClient, relay_exec_request::Kind as ExecKind,
            relay_input_request::Kind as InputKind, relay_output_request::Kind as OutputKind,
        },
    },
    spool::{self, OpenDir},
};

type Master = AgentServiceClient<Channel>;

/// A relay breaks whenever its reader leaves. One that stays asks again, from where it was.
pub async fn serve(
    Relay { id, kind }: Relay,
    mut master: Master,
    storage: Arc<Storage>,
    cache: Cache,
) {
    let result = match kind {
        RelayKind::Output(attempt, range) => {
            relay_output(id, attempt, range, master, &storage).await
        }
        RelayKind::Input(attempt) => relay_input(id, attempt, master, &storage).await,
        RelayKind::Exec(attempt) => relay_exec(id, attempt, master, &storage).await,
        RelayKind::Images { prunes } => {
            let cache = Some(images::describe(cache, prunes).await);
            master.relay_images(pb::RelayImagesRequest { relay_id: id, cache }).await.map(drop)
        }
    };
    if let Err(status) = result {
        tracing::debug!("a relay broke: {status}");
    }
}

async fn relay_output(
    id: String,
    attempt: AttemptId,
    range: OutputRange,
    mut master: Master,
    storage: &Storage,
) -> Result<(), Status> {
    let dir = storage.find(attempt);
    let position = watch::Sender::new(range.from);
    let (pieces, stream) = mpsc::channel(1);
    let messages = tokio_stream::once(OutputKind::RelayId(id)).chain(ReceiverStream::new(stream));
    let call =
        master.relay_output(messages.map(|kind| pb::RelayOutputRequest { kind: Some(kind) }));
    let produce = async {
        match send_output(dir, range, &position, &pieces).await {
            // A stream without an end has the reader try again.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {}
            sent => {
                let error = sent.err().map(|error| error.to_string()).unwrap_or_default();
                pieces.send(OutputKind::End(pb::OutputEnd { error })).await.ok();
            }
        }
        drop(pieces);
        std::future::pending().await
    };
    tokio::select! {
        answer = call => answer?,
        never = produce => never,
    };
    // The master has answered, so it is the reader that has left, and not a daemon that has died.
    position.send_replace(Offsets::END);
    Ok(())
}

async fn send_output(
    dir: io::Result<Option<OpenDir>>,
    range: OutputRange,
    position: &watch::Sender<Offsets>,
    pieces: &mpsc::Sender<OutputKind>,
) -> io::Result<()> {
    // The lock keeps the directory from expiring while we read it.
    let dir = dir?.filter(|dir| dir.file().try_lock_shared().is_ok());
    let dir = dir.ok_or_else(|| io::Error::other("it has expired, or made way on a full disk"))?;
    let mut reader = Reader { dir: Arc::new(dir), position, pieces };
    if let Some(lines) = range.tail_lines {
        reader.skip_to_last(lines).await?;
    }
    let mut backoff = Backoff::default();
    for tries in 0.. {
        let executor =
            if range.follow { links::executor::connect(&reader.dir).await } else { None };
        let Some(mut executor) = executor else { break };
        let positions = WatchStream::new(reader.position.subscribe());
        let holds = positions.filter(move |_| range.hold).map(pb::Offsets::from);
        if let Ok(progress) = executor.follow_output(holds).await
            && reader.follow(progress.into_inner()).await?
        {
            break;
        } else if tries > 2 {
            backoff.pause().await;
        }
    }
    reader.catch_up().await
}

struct Reader<'a> {
    dir: Arc<OpenDir>,
    position: &'a watch::Sender<Offsets>,
    pieces: &'a mpsc::Sender<OutputKind>,
}

impl Reader<'_> {
    async fn skip_to_last(&mut self, lines: u64) -> io::Result<()> {
        for stream in Stream::BOTH {
            let dir = self.dir.clone();
            let find = move || spool::start_of_last_lines(dir.path(), stream, lines);
            let start = spawn_blocking(find).await??;
            self.position.send_modify(|position| position[stream] = position[stream].max(start));
            let offset = self.position.borrow()[stream];
            let mark = pb::OutputPiece { stream: stream.to_wire(), offset, ..Default::default() };
            self.pieces.send(OutputKind::Piece(mark)).await.map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Says whether the executor called the output complete, rather than breaking off.
    async fn follow(&mut self, mut progress: Streaming<pb::Offsets>) -> io::Result<bool> {
        loop {
            let stored: Offsets = match progress.message().await {
                Ok(Some(stored)) => stored.into(),
                ended => return Ok(ended.is_ok()),
            };
            let position = *self.position.borrow();
            if Stream::BOTH.iter().any(|&stream| stored[stream] > position[stream]) {
                self.catch_up().await?;
            }
        }
    }

    async fn catch_up(&mut self) -> io::Result<()> {
        loop {
            let (dir, from) = (self.dir.clone(), *self.position.borrow());
            let read = move || spool::read_pieces(dir.path(), from);
            for (stream, piece) in Stream::BOTH.into_iter().zip(spawn_blocking(read).await??) {
                let Some(spool::Piece { offset, data }) = piece else { continue };
                let end = offset + data.len() as u64;
                let (dropped, data) = (offset - from[stream], data.into());
                let piece = pb::OutputPiece { stream: stream.to_wire(), offset, data, dropped };
                self.pieces.send(OutputKind::Piece(piece)).await.map_err(io::Error::other)?;
                self.position.send_modify(|position| position[stream] = end);
            }
            if *self.position.borrow() == from {
                return Ok(());
            }
        }
    }
}

async fn relay_input(
    id: String,
    attempt: AttemptId,
    mut master: Master,
    storage: &Storage,
) -> Result<(), Status> {
    let (receipts, stream) = mpsc::channel(1);
    let messages = tokio_stream::once(InputKind::RelayId(id))
        .chain(ReceiverStream::new(stream).map(InputKind::Receipt))
        .map(|kind| pb::RelayInputRequest { kind: Some(kind) });
    let mut chunks = master.relay_input(messages).await?.into_inner();
    let dir = storage.find(attempt)?;
    let executor = match &dir {
        Some(dir) => links::executor::connect(dir).await,
        None => None,
    };
    let Some(mut executor) = executor else {
        receipts.send(pb::InputReceipt { offset: 0, closed: true }).await.ok();
        while chunks.message().await?.is_some() {}
        return Ok(());
    };
    let mut answers = executor.feed_input(chunks.map_while(Result::ok)).await?.into_inner();
    while let Some(receipt) = answers.message().await?
        && receipts.send(receipt).await.is_ok()
    {}
    Ok(())
}

async fn relay_exec(
    id: String,
    attempt: AttemptId,
    mut master: Master,
    storage: &Storage,
) -> Result<(), Status> {
    let (outputs, stream) = mpsc::channel(1);
    let messages = tokio_stream::once(ExecKind::RelayId(id))
        .chain(ReceiverStream::new(stream).map(ExecKind::Output))
        .map(|kind| pb::RelayExecRequest { kind: Some(kind) });
    let mut call = master.relay_exec(messages).await?.into_inner();
    let (feed, inputs) = mpsc::channel(1);
    // The call is kept until the master ends it, since dropping it would lose the last output.
    let listen = async {
        while let Ok(Some(input)) = call.message().await {
            feed.send(input).await.ok();
        }
    };
    let carry = async {
        let gone = || Status::not_found("the task has ended");
        let dir = storage.find(attempt)?.ok_or_else(gone)?;
        let mut executor = links::executor::connect(&dir).await.ok_or_else(gone)?;
        let mut answers = executor.exec(ReceiverStream::new(inputs)).await?.into_inner();
        while let Some(output) = answers.message().await.map_err(|_| gone())?
            && outputs.send(output).await.is_ok()
        {}
        Ok::<(), Status>(())
    };
    let answer = async {
        if let Err(status) = carry.await {
            let error = match status.code() {
                tonic::Code::Unimplemented => {
                    "the task was started by an older Berth, which has no exec"
                }
                _ => status.message(),
            };
            let end = Some(pb::ExecEnd { error: error.to_owned(), ..Default::default() });
            outputs.send(pb::ExecOutput { end, ..Default::default() }).await.ok();
        }
        outputs.closed().await;
    };
    tokio::select! {
        () = answer => {}
        () = listen => {}
    }
    Ok(())
}
