//! Serves a master without tunnels (version 0.1), which asks for one of four relays. Each becomes
//! the call that a tunnel would carry. A new kind of stream needs nothing here.

use bytes::Bytes;
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::{Stream, StreamExt, once, wrappers::ReceiverStream};
use tonic::{Code, Status, Streaming, transport::Channel};

use super::services::{Call, Services};
use crate::{
    model::AttemptId,
    rpc::{
        pb::{
            self, agent_service_client::AgentServiceClient, master_message::Kind,
            relay_exec_request::Kind as Exec, relay_input_request::Kind as Input,
            relay_output_request::Kind as Output,
        },
        tunnel::{
            DESCRIBE_IMAGES, EXEC, FEED_INPUT, READ_OUTPUT, Reply, TASK_ENDED, UNREADABLE_OUTPUT,
            decode, encode,
        },
    },
};

pub struct Relay {
    id: String,
    attempt: Option<AttemptId>,
    method: &'static str,
    only_request: Option<Bytes>,
}

impl Relay {
    /// `None` if `message` is no valid request for a relay.
    pub fn requested_by(message: &pb::MasterMessage) -> Option<Self> {
        let (id, attempt, method, only_request) = match message.kind.as_ref()? {
            Kind::OpenOutput(open) => {
                let range = encode(open.range.unwrap_or_default());
                (&open.relay_id, Some(&open.attempt_id), READ_OUTPUT, Some(range))
            }
            Kind::OpenInput(open) => (&open.relay_id, Some(&open.attempt_id), FEED_INPUT, None),
            Kind::OpenExec(open) => (&open.relay_id, Some(&open.attempt_id), EXEC, None),
            Kind::AskImages(ask) => {
                let query = encode(pb::DescribeImagesRequest { prune: ask.prune });
                (&ask.relay_id, None, DESCRIBE_IMAGES, Some(query))
            }
            _ => return None,
        };
        let attempt = attempt.map(|id| id.parse()).transpose().ok()?;
        Some(Self { id: id.clone(), attempt, method, only_request })
    }

    pub async fn serve(self, master: AgentServiceClient<Channel>, services: Services) {
        let (request_sender, requests) = mpsc::channel(1);
        let (reply_sender, replies) = mpsc::channel(1);
        let method = self.method.to_owned();
        let call = Call { attempt: self.attempt, method, caller_uid: None, requests };
        let connection = self.call_master(master, request_sender, ReceiverStream::new(replies));
        services.serve(call, reply_sender, connection).await;
    }

    async fn call_master(
        self,
        mut master: AgentServiceClient<Channel>,
        requests: mpsc::Sender<Bytes>,
        mut replies: impl Stream<Item = Reply> + Send + Unpin + 'static,
    ) -> Result<(), Status> {
        if let Some(request) = self.only_request {
            requests.send(request).await.ok();
        }
        match self.method {
            READ_OUTPUT => {
                let kinds = once(Output::RelayId(self.id)).chain(replies.filter_map(as_output));
                let messages = kinds.map(|kind| pb::RelayOutputRequest { kind: Some(kind) });
                master.relay_output(messages).await.map(drop)
            }
            FEED_INPUT => {
                let kinds = once(Input::RelayId(self.id)).chain(replies.filter_map(as_input));
                let messages = kinds.map(|kind| pb::RelayInputRequest { kind: Some(kind) });
                copy_requests(master.relay_input(messages).await?.into_inner(), requests).await
            }
            EXEC => {
                let kinds = once(Exec::RelayId(self.id)).chain(replies.filter_map(as_exec));
                let messages = kinds.map(|kind| pb::RelayExecRequest { kind: Some(kind) });
                copy_requests(master.relay_exec(messages).await?.into_inner(), requests).await
            }
            _ => {
                let Some(Reply::Message(cache)) = replies.next().await else { return Ok(()) };
                let answer =
                    pb::RelayImagesRequest { relay_id: self.id, cache: Some(decode(cache)?) };
                master.relay_images(answer).await.map(drop)
            }
        }
    }
}

async fn copy_requests(
    mut messages: Streaming<impl Message>,
    requests: mpsc::Sender<Bytes>,
) -> Result<(), Status> {
    while let Some(message) = messages.message().await? {
        requests.send(encode(message)).await.ok();
    }
    Ok(())
}

fn as_output(reply: Reply) -> Option<Output> {
    match reply {
        Reply::Message(piece) => decode(piece).ok().map(Output::Piece),
        Reply::End(Ok(())) => Some(Output::End(pb::OutputEnd::default())),
        // A relay without an end makes the reader try again.
        Reply::End(Err(status)) if status.code() == Code::Unavailable => None,
        Reply::End(Err(status)) => {
            // The master puts these words in front itself.
            let error = status.message().trim_start_matches(UNREADABLE_OUTPUT).to_owned();
            Some(Output::End(pb::OutputEnd { error }))
        }
    }
}

fn as_input(reply: Reply) -> Option<Input> {
    match reply {
        Reply::Message(receipt) => decode(receipt).ok().map(Input::Receipt),
        Reply::End(Err(status)) if status.code() == TASK_ENDED => {
            Some(Input::Receipt(pb::InputReceipt { offset: 0, closed: true }))
        }
        Reply::End(_) => None,
    }
}

fn as_exec(reply: Reply) -> Option<Exec> {
    match reply {
        Reply::Message(output) => decode(output).ok().map(Exec::Output),
        Reply::End(Ok(())) => None,
        Reply::End(Err(status)) => {
            let end = pb::ExecEnd { error: status.message().to_owned(), ..Default::default() };
            Some(Exec::Output(pb::ExecOutput { end: Some(end), ..Default::default() }))
        }
    }
}
