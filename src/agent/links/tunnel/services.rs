//! Routes the call in a tunnel to the service that has its method.

use std::{io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Status, client::Grpc};

use super::{legacy_executor, output};
use crate::{
    agent::{image_cache::ImageCache, links, storage::Storage},
    model::AttemptId,
    rpc::{
        pb,
        transport::ShutdownGuard,
        tunnel::{
            CALLER_UID, DESCRIBE_IMAGES, PassthroughCodec, READ_OUTPUT, Reply, TASK_ENDED, decode,
            encode, task_method_name,
        },
    },
    spool::OpenDir,
};

#[derive(Clone)]
pub struct Services {
    pub storage: Arc<Storage>,
    pub cache: ImageCache,
}

/// A call that the master has authorized.
pub struct Call {
    pub attempt: Option<AttemptId>,
    pub method: String,
    pub caller_uid: Option<u32>,
    pub requests: mpsc::Receiver<Bytes>,
}

impl Services {
    /// Serves `call` for as long as `connection` runs. That future carries requests and replies
    /// to and from the master, and returns `Ok` if the master has ended the tunnel.
    pub async fn serve(
        &self,
        call: Call,
        replies: mpsc::Sender<Reply>,
        connection: impl Future<Output = Result<(), Status>>,
    ) {
        let mut subscription = output::Subscription::default();
        let reply = async {
            let result = self.route(call, &replies, &mut subscription).await;
            replies.send(Reply::End(result)).await.ok();
            drop(replies);
            // Dropping the connection now would lose the replies that it has yet to send.
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            result = connection => result,
            never = reply => never,
        };
        match result {
            // The caller has left for good, so the task need not wait for it to read any more.
            Ok(()) => subscription.release().await,
            // A reader of output comes back after this, and the executor waits for it.
            Err(status) => tracing::debug!("a tunnel broke: {status}"),
        }
    }

    async fn route(
        &self,
        mut call: Call,
        replies: &mpsc::Sender<Reply>,
        subscription: &mut output::Subscription,
    ) -> Result<(), Status> {
        match call.method.as_str() {
            READ_OUTPUT => {
                let range: pb::OutputRange = first_request(&mut call.requests).await?;
                let dir = self.open_attempt_dir(call.attempt).await;
                output::send(dir, range.into(), subscription, replies).await
            }
            DESCRIBE_IMAGES => {
                let pb::DescribeImagesRequest { prune } = first_request(&mut call.requests).await?;
                let cache = self.cache.describe(prune).await;
                replies.send(Reply::Message(encode(cache))).await.ok();
                Ok(())
            }
            // Dropping the call tells the executor that the client has left.
            _ => tokio::select! {
                result = self.call_executor(call, replies) => result,
                () = replies.closed() => Ok(()),
            },
        }
    }

    async fn call_executor(&self, call: Call, replies: &mpsc::Sender<Reply>) -> Result<(), Status> {
        let Call { attempt, method, caller_uid, requests } = call;
        let unknown = || Status::unimplemented(format!("this agent does not serve {method}"));
        let name = task_method_name(&method).ok_or_else(unknown)?;
        let path = legacy_executor::path_of(&method).parse().map_err(|_| unknown())?;
        let mut request = Request::new(ReceiverStream::new(requests));
        if let Some(uid) = caller_uid {
            request.metadata_mut().insert(CALLER_UID, uid.into());
        }

        let dir = self.open_attempt_dir(attempt).await;
        let dir = dir.map_err(|error| Status::unavailable(error.to_string()))?;
        let dir = dir.ok_or_else(task_ended)?;
        let connection = links::executor::dial_with(&dir, ShutdownGuard::dial).await;
        let (channel, _guard) = connection.ok_or_else(task_ended)?;
        let mut executor = Grpc::new(channel);
        executor.ready().await.map_err(|_| task_ended())?;
        let response = executor.streaming(request, path, PassthroughCodec).await;
        let mut messages = response.map_err(|status| explain(status, name))?.into_inner();
        while let Some(message) =
            messages.message().await.map_err(|status| explain(status, name))?
        {
            replies.send(Reply::Message(message)).await.ok();
        }
        Ok(())
    }

    /// `None` if the attempt is unknown here, or has expired.
    async fn open_attempt_dir(&self, attempt: Option<AttemptId>) -> io::Result<Option<OpenDir>> {
        let Some(attempt) = attempt else { return Ok(None) };
        let storage = self.storage.clone();
        output::READ_POOL.run(move || storage.find(attempt)).await
    }
}

async fn first_request<T: Message + Default>(
    requests: &mut mpsc::Receiver<Bytes>,
) -> Result<T, Status> {
    let request = requests.recv().await;
    decode(request.ok_or_else(|| Status::invalid_argument("the call has no request"))?)
}

/// Words the two failures of a call to an executor that have no useful message of their own.
fn explain(status: Status, method_name: &str) -> Status {
    // Only an error of the connection has a source, and that breaks only when the executor exits.
    if std::error::Error::source(&status).is_some() {
        task_ended()
    } else if status.code() == Code::Unimplemented {
        let name = method_name.to_lowercase();
        Status::unimplemented(format!(
            "the task was started by an older Berth, which has no {name}\n  \
             help: submit the job again, now that its agent has been upgraded"
        ))
    } else {
        status
    }
}

fn task_ended() -> Status {
    Status::new(TASK_ENDED, "the task has ended")
}
