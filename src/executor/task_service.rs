//! `TaskService`: all that a client can call on an executor, through a tunnel.
//!
//! A new kind of stream is a method in `tunnel.proto`, its handler here, and a command that calls
//! it with `cli::attach::tunnel`. The master lets only the job's owner and root through, and the
//! metadata `rpc::tunnel::CALLER_UID` says which of them it is.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Response, Status, Streaming};

use super::{exec_sessions::ExecSessions, stdin_writer::StdinWriter};
use crate::rpc::{
    pb::{self, task_service_server::TaskService},
    transport::Replies,
};

#[derive(Clone)]
pub struct TaskHandlers {
    pub stdin: StdinWriter,
    pub exec_sessions: Arc<ExecSessions>,
}

#[tonic::async_trait]
impl TaskService for TaskHandlers {
    type FeedInputStream = Replies<pb::InputReceipt>;
    type ExecStream = Replies<pb::ExecOutput>;

    async fn feed_input(
        &self,
        request: Request<Streaming<pb::InputChunk>>,
    ) -> Result<Response<Self::FeedInputStream>, Status> {
        let stdin = self.stdin.clone();
        let receipts = request.into_inner().then(move |chunk| {
            let stdin = stdin.clone();
            async move { stdin.write(chunk?).await }
        });
        Ok(Response::new(Box::pin(receipts)))
    }

    async fn exec(
        &self,
        request: Request<Streaming<pb::ExecInput>>,
    ) -> Result<Response<Self::ExecStream>, Status> {
        let sessions = self.exec_sessions.clone();
        let (client, replies) = mpsc::channel(1);
        tokio::spawn(async move { sessions.serve(request.into_inner(), client).await });
        Ok(Response::new(Box::pin(ReceiverStream::new(replies))))
    }
}
