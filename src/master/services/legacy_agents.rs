//! Reaches an agent without tunnels (version 0.1). It is asked for one of its four relays, and the
//! call with which it answers accepts the tunnel. A new kind of stream needs nothing here.

use prost::Message;
use tokio_stream::{Stream, StreamExt, once};
use tonic::{Status, Streaming};

use super::pending_tunnels::PendingTunnels;
use crate::{
    model::OpenTunnel,
    rpc::{
        pb::{
            self, master_message::Kind, relay_exec_request::Kind as Exec,
            relay_input_request::Kind as Input, relay_output_request::Kind as Output,
        },
        transport::Replies,
        tunnel::{
            DESCRIBE_IMAGES, EXEC, FEED_INPUT, READ_OUTPUT, Reply, UNREADABLE_OUTPUT, decode,
            encode,
        },
    },
};

/// What to send instead of `open`. If no relay carries its method, fails the tunnel instead.
pub fn request_relay(tunnels: &PendingTunnels, open: OpenTunnel) -> Option<pb::MasterMessage> {
    match relay_for(&open) {
        Ok(kind) => Some(pb::MasterMessage { kind: Some(kind) }),
        Err(status) => {
            tunnels.accept(&open.id, once(Reply::End(Err(status)))).ok();
            None
        }
    }
}

fn relay_for(open: &OpenTunnel) -> Result<Kind, Status> {
    let relay_id = open.id.clone();
    let attempt_id = open.attempt.map(|id| id.to_string()).unwrap_or_default();
    match (open.method.as_str(), open.only_request.as_deref()) {
        (READ_OUTPUT, Some(range)) => Ok(Kind::OpenOutput(pb::OpenOutput {
            relay_id,
            attempt_id,
            range: Some(decode(range)?),
        })),
        (FEED_INPUT, None) => Ok(Kind::OpenInput(pb::OpenInput { relay_id, attempt_id })),
        (EXEC, None) => Ok(Kind::OpenExec(pb::OpenExec { relay_id, attempt_id })),
        (DESCRIBE_IMAGES, Some(query)) => {
            let pb::DescribeImagesRequest { prune } = decode(query)?;
            Ok(Kind::AskImages(pb::AskImages { relay_id, prune }))
        }
        (method, _) => Err(Status::unimplemented(format!(
            "the task's agent is an older Berth, which has no {method}\n  help: upgrade that agent"
        ))),
    }
}

/// Returns once the reader has left, or has had all the output.
pub async fn relay_output(
    tunnels: &PendingTunnels,
    mut messages: Streaming<pb::RelayOutputRequest>,
) -> Result<(), Status> {
    let first = messages.message().await?.and_then(|message| message.kind);
    let Some(Output::RelayId(id)) = first else { return Err(no_relay_id()) };
    let replies = messages.map_while(Result::ok).filter_map(|message| match message.kind? {
        Output::RelayId(_) => None,
        Output::Piece(piece) => Some(Reply::Message(encode(piece))),
        Output::End(end) if end.error.is_empty() => Some(Reply::End(Ok(()))),
        Output::End(end) => {
            Some(Reply::End(Err(Status::not_found(format!("{UNREADABLE_OUTPUT}{}", end.error)))))
        }
    });
    let mut frames = tunnels.accept(&id, replies)?;
    while frames.next().await.is_some() {}
    Ok(())
}

pub async fn relay_input(
    tunnels: &PendingTunnels,
    mut messages: Streaming<pb::RelayInputRequest>,
) -> Result<Replies<pb::InputChunk>, Status> {
    let first = messages.message().await?.and_then(|message| message.kind);
    let Some(Input::RelayId(id)) = first else { return Err(no_relay_id()) };
    let replies = messages.map_while(Result::ok).filter_map(|message| match message.kind? {
        Input::RelayId(_) => None,
        Input::Receipt(receipt) => Some(Reply::Message(encode(receipt))),
    });
    Ok(decode_frames(tunnels.accept(&id, replies)?))
}

pub async fn relay_exec(
    tunnels: &PendingTunnels,
    mut messages: Streaming<pb::RelayExecRequest>,
) -> Result<Replies<pb::ExecInput>, Status> {
    let first = messages.message().await?.and_then(|message| message.kind);
    let Some(Exec::RelayId(id)) = first else { return Err(no_relay_id()) };
    let replies = messages.map_while(Result::ok).filter_map(|message| match message.kind? {
        Exec::RelayId(_) => None,
        Exec::Output(output) => Some(Reply::Message(encode(output))),
    });
    Ok(decode_frames(tunnels.accept(&id, replies)?))
}

pub fn relay_images(
    tunnels: &PendingTunnels,
    answer: pb::RelayImagesRequest,
) -> Result<(), Status> {
    let replies = [Reply::Message(encode(answer.cache.unwrap_or_default())), Reply::End(Ok(()))];
    tunnels.accept(&answer.relay_id, tokio_stream::iter(replies)).map(drop)
}

fn decode_frames<T: Message + Default + 'static>(
    frames: impl Stream<Item = pb::TunnelFrame> + Send + 'static,
) -> Replies<T> {
    Box::pin(frames.filter_map(|frame| frame.message).map(decode))
}

fn no_relay_id() -> Status {
    Status::invalid_argument("the first message must be the relay's id")
}
