//! Calls a method of `TaskService` or `OutputService` on an attempt's host, through the master.

use std::marker::PhantomData;

use bytes::Bytes;
use prost::Message;
use tokio::{sync::mpsc, task::JoinSet};
use tokio_stream::{Stream, StreamExt, once, wrappers::ReceiverStream};
use tonic::{Code, Status};

use super::legacy_master;
use crate::{
    cli::client::Client,
    model::TaskId,
    rpc::{
        pb,
        transport::Replies,
        tunnel::{decode, encode, frame, last_frame},
    },
};

pub struct Tunnel {
    client: Client,
    target: pb::TunnelTarget,
}

/// The replies to a call. Dropping this cancels the call.
pub struct TunnelReplies<T> {
    messages: Replies<Bytes>,
    _request_copier: JoinSet<()>,
    reply_type: PhantomData<T>,
}

impl Tunnel {
    /// To an attempt that has started, and may have ended.
    pub fn to_attempt(client: Client, task: TaskId, attempt: u32, method: &str) -> Self {
        let task = Some(task.into());
        let method = method.to_owned();
        Self { client, target: pb::TunnelTarget { task, attempt, method, must_be_running: false } }
    }

    /// To the task's latest attempt, which must be running.
    pub fn to_running_task(client: Client, task: TaskId, method: &str) -> Self {
        let task = Some(task.into());
        let method = method.to_owned();
        Self {
            client,
            target: pb::TunnelTarget { task, attempt: 0, method, must_be_running: true },
        }
    }

    /// For a method that takes one request.
    pub async fn call<T>(self, request: impl Message) -> Result<TunnelReplies<T>, Status> {
        self.open(last_frame(encode(request)), tokio_stream::empty()).await
    }

    /// For a method that takes a stream of requests.
    pub async fn call_streaming<R: Message + 'static, T>(
        self,
        first: R,
        rest: impl Stream<Item = R> + Send + Unpin + 'static,
    ) -> Result<TunnelReplies<T>, Status> {
        self.open(frame(encode(first)), rest.map(encode)).await
    }

    /// `rest` is not read until the master has accepted the tunnel, so none of it is lost if the
    /// call must be made again in the old way.
    async fn open<T>(
        mut self,
        first: pb::TunnelFrame,
        rest: impl Stream<Item = Bytes> + Send + Unpin + 'static,
    ) -> Result<TunnelReplies<T>, Status> {
        let (sender, frames) = mpsc::channel(1);
        let opening =
            pb::TunnelRequest { target: Some(self.target.clone()), frame: Some(first.clone()) };
        let following = ReceiverStream::new(frames)
            .map(|frame| pb::TunnelRequest { target: None, frame: Some(frame) });
        let mut request_copier = JoinSet::new();
        let messages: Replies<Bytes> =
            match self.client.tunnel(once(opening).chain(following)).await {
                Ok(response) => {
                    if !first.is_last {
                        request_copier.spawn(copy_requests(rest, sender));
                    }
                    Box::pin(response.into_inner().map(|reply| Ok(reply?.message)))
                }
                // A master denies any call that it does not know. If it has denied the caller and not
                // the call, it gives the same answer again.
                Err(denial) if denial.code() == Code::PermissionDenied => {
                    let first = first.message.unwrap_or_default();
                    let call = legacy_master::call(self.client.clone(), self.target, first, rest);
                    match call.await? {
                        Some(messages) => messages,
                        None => return Err(legacy_master::explain(self.client, denial).await),
                    }
                }
                Err(status) => return Err(status),
            };
        Ok(TunnelReplies { messages, _request_copier: request_copier, reply_type: PhantomData })
    }
}

async fn copy_requests(
    mut requests: impl Stream<Item = Bytes> + Unpin,
    master: mpsc::Sender<pb::TunnelFrame>,
) {
    while let Some(request) = requests.next().await {
        if master.send(frame(request)).await.is_err() {
            return;
        }
    }
    master.send(pb::TunnelFrame { message: None, is_last: true }).await.ok();
}

impl<T: Message + Default> TunnelReplies<T> {
    /// `None` once the call has ended with OK.
    pub async fn message(&mut self) -> Result<Option<T>, Status> {
        self.messages.next().await.transpose()?.map(decode).transpose()
    }
}
