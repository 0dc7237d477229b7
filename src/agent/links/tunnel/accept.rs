//! Answers `OpenTunnel` by calling `AcceptTunnel` on the master.

use tokio::sync::mpsc;
use tokio_stream::{StreamExt, once, wrappers::ReceiverStream};
use tonic::transport::Channel;

use super::services::{Call, Services};
use crate::{
    model::OpenTunnel,
    rpc::{
        pb::{self, accept_tunnel_request::Kind, agent_service_client::AgentServiceClient},
        tunnel::Reply,
    },
};

/// `master` must not be the session's connection, on which a flood would delay heartbeats.
pub async fn accept(open: OpenTunnel, mut master: AgentServiceClient<Channel>, services: Services) {
    let OpenTunnel { id, attempt, method, caller_uid, only_request } = open;
    let (request_sender, requests) = mpsc::channel(1);
    let (reply_sender, replies) = mpsc::channel(1);
    let connection = async move {
        // Taken when the last request has come, which ends the call's requests.
        let mut request_sender = Some(request_sender);
        if let Some(request) = only_request
            && let Some(sender) = request_sender.take()
        {
            sender.send(request.into()).await.ok();
        }
        let first = pb::AcceptTunnelRequest { kind: Some(Kind::TunnelId(id)) };
        let messages = once(first).chain(ReceiverStream::new(replies).map(Reply::into_wire));
        let mut frames = master.accept_tunnel(messages).await?.into_inner();
        while let Some(frame) = frames.message().await? {
            if let Some((sender, request)) = request_sender.as_ref().zip(frame.message) {
                sender.send(request).await.ok();
            }
            if frame.is_last {
                request_sender = None;
            }
        }
        Ok(())
    };
    services.serve(Call { attempt, method, caller_uid, requests }, reply_sender, connection).await;
}
