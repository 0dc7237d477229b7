//! Reaches a master without tunnels (version 0.1), by its own calls for output, input and `exec`.
//! A new kind of stream needs nothing here.

use bytes::Bytes;
use prost::Message;
use tokio_stream::{Stream, StreamExt, once};
use tonic::{Code, Response, Status, Streaming};

use crate::{
    cli::client::Client,
    rpc::{
        pb,
        transport::Replies,
        tunnel::{EXEC, FEED_INPUT, READ_OUTPUT, decode, encode},
    },
};

/// `None` if such a master has no call for the target's method.
pub async fn call(
    mut client: Client,
    target: pb::TunnelTarget,
    first: Bytes,
    rest: impl Stream<Item = Bytes> + Send + 'static,
) -> Result<Option<Replies<Bytes>>, Status> {
    let pb::TunnelTarget { task, attempt, method, .. } = target;
    let replies = match method.as_str() {
        READ_OUTPUT => {
            let request = pb::ReadOutputRequest { task, attempt, range: Some(decode(first)?) };
            encode_replies(client.read_output(request).await?)
        }
        FEED_INPUT => {
            let chunks = once(first).chain(rest).map(|chunk| decode(chunk).ok());
            let requests = chunks.map(move |chunk| pb::WriteInputRequest { task, chunk });
            encode_replies(client.write_input(requests).await?)
        }
        EXEC => {
            let mut first: pb::ExecInput = decode(first)?;
            first.start.get_or_insert_default().task = task;
            let rest = rest.map_while(|input| decode(input).ok());
            encode_replies(client.exec(once(first).chain(rest)).await?)
        }
        _ => return Ok(None),
    };
    Ok(Some(replies))
}

/// Tells a master that has denied a tunnel to this caller from one that has no tunnels. Only the
/// second denies a tunnel to nowhere as well.
pub async fn explain(mut client: Client, denial: Status) -> Status {
    match client.tunnel(once(pb::TunnelRequest::default())).await {
        Err(status)
            if status.code() == Code::PermissionDenied
                && client.get_job(pb::GetJobRequest::default()).await.is_err_and(is_not_found) =>
        {
            Status::unimplemented(
                "the master is an older Berth, which cannot do that\n  help: upgrade the master",
            )
        }
        _ => denial,
    }
}

/// No job has the id 0, and only a caller who may use the master at all is told so.
fn is_not_found(status: Status) -> bool {
    status.code() == Code::NotFound
}

fn encode_replies<T: Message + 'static>(response: Response<Streaming<T>>) -> Replies<Bytes> {
    Box::pin(response.into_inner().map(|reply| reply.map(encode)))
}
