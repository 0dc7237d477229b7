//! Serves a client without tunnels (version 0.1): `ReadOutput`, `WriteInput` and `Exec` each open
//! a tunnel on its behalf. A new kind of stream needs nothing here.

use prost::Message;
use tokio_stream::StreamExt;
use tonic::{Code, Request, Response, Status, Streaming};

use super::{
    Answer, Master, Sender,
    tunnel::{Tunnel, authorize},
};
use crate::{
    master::access::Caller,
    rpc::{
        pb,
        transport::Replies,
        tunnel::{
            EXEC, FEED_INPUT, READ_OUTPUT, TASK_ENDED, WRONG_TASK_STATE, decode, encode, frame,
            last_frame,
        },
    },
};

pub async fn read_output(
    master: &Master,
    request: Request<pb::ReadOutputRequest>,
) -> Answer<Replies<pb::OutputPiece>> {
    let caller = Caller::of(&request)?;
    let pb::ReadOutputRequest { task, attempt, range } = request.into_inner();
    let target =
        pb::TunnelTarget { task, attempt, method: READ_OUTPUT.into(), must_be_running: false };
    let call = match authorize(master, &caller, target).await {
        // An attempt that has not started has no output.
        Err(status) if status.code() == WRONG_TASK_STATE => {
            return Ok(Response::new(Box::pin(tokio_stream::empty())));
        }
        call => call?,
    };
    let range = last_frame(encode(range.unwrap_or_default()));
    let opening = call.open(master.clone(), range, tokio_stream::empty());
    master.stream(caller.identity.uid(), |client| async move {
        copy_replies(opening.await?, &client, |_| false).await
    })
}

pub async fn write_input(
    master: &Master,
    request: Request<Streaming<pb::WriteInputRequest>>,
) -> Answer<Replies<pb::InputReceipt>> {
    let caller = Caller::of(&request)?;
    let mut requests = request.into_inner();
    let first = requests.message().await?.unwrap_or_default();
    let method = FEED_INPUT.into();
    let target = pb::TunnelTarget { task: first.task, attempt: 1, method, must_be_running: false };
    let call = authorize(master, &caller, target).await?;
    let to_frame = |request: pb::WriteInputRequest| pb::TunnelFrame {
        message: request.chunk.map(encode),
        is_last: false,
    };
    let rest = requests.map(move |request| request.map(to_frame));
    let opening = call.open(master.clone(), to_frame(first), rest);
    master.stream(caller.identity.uid(), |client| async move {
        let is_last = |receipt: &pb::InputReceipt| receipt.closed;
        match copy_replies(opening.await?, &client, is_last).await {
            Err(status) if status.code() == TASK_ENDED => {
                client.send(Ok(pb::InputReceipt { offset: 0, closed: true })).await.ok();
                Ok(())
            }
            result => result,
        }
    })
}

pub async fn exec(
    master: &Master,
    request: Request<Streaming<pb::ExecInput>>,
) -> Answer<Replies<pb::ExecOutput>> {
    let caller = Caller::of(&request)?;
    let mut inputs = request.into_inner();
    let first = inputs.message().await?.unwrap_or_default();
    let task = first.start.as_ref().and_then(|start| start.task);
    let target = pb::TunnelTarget { task, attempt: 0, method: EXEC.into(), must_be_running: true };
    let call = authorize(master, &caller, target).await?;
    let rest = inputs.map(|input| Ok(frame(encode(input?))));
    let opening = call.open(master.clone(), frame(encode(first)), rest);
    master.stream(caller.identity.uid(), |client| async move {
        let is_last = |output: &pb::ExecOutput| output.end.is_some();
        match copy_replies(opening.await?, &client, is_last).await {
            Err(status) if matches!(status.code(), TASK_ENDED | Code::Unimplemented) => {
                let end = pb::ExecEnd { error: status.message().to_owned(), ..Default::default() };
                client.send(Ok(pb::ExecOutput { end: Some(end), ..Default::default() })).await.ok();
                Ok(())
            }
            result => result,
        }
    })
}

async fn copy_replies<T: Message + Default>(
    mut tunnel: Tunnel,
    client: &Sender<T>,
    is_last: impl Fn(&T) -> bool,
) -> Result<(), Status> {
    while let Some(message) = tunnel.next_reply_for(client).await? {
        let reply = decode(message)?;
        let was_last = is_last(&reply);
        if client.send(Ok(reply)).await.is_err() || was_last {
            break;
        }
    }
    Ok(())
}
