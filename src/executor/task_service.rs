//! `TaskService`: all that a client can call on an executor, through a tunnel.
//!
//! A new kind of stream is a method in `tunnel.proto`, its handler here, and a command that calls
//! it with `cli::attach::tunnel`. The master lets only the job's owner and root through, and the
//! metadata `rpc::tunnel::CALLER_UID` says which of them it is.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Response, Status, Streaming};

use super::{
    exec_process::Init, exec_sessions::ExecSessions, port_forwards::PortForwards,
    stdin_writer::StdinWriter, steps::Steps,
};
use crate::{
    containerizer::Order,
    rpc::{
        pb::{self, task_service_server::TaskService},
        transport::Replies,
    },
};

#[derive(Clone)]
pub struct TaskHandlers {
    pub init: Arc<Init>,
    stdin: StdinWriter,
    exec_sessions: Arc<ExecSessions>,
    steps: Steps,
    port_forwards: Arc<PortForwards>,
}

impl TaskHandlers {
    pub fn new(stdin: StdinWriter) -> Self {
        Self {
            init: Arc::default(),
            stdin,
            exec_sessions: Arc::new(ExecSessions::new()),
            steps: Steps::default(),
            port_forwards: Arc::new(PortForwards::new()),
        }
    }

    /// Waits for the commands of `berth exec`, and for the ranks of steps.
    pub async fn until_commands_ended(&self) {
        tokio::join!(self.exec_sessions.until_all_ended(), self.steps.until_all_ended());
    }
}

#[tonic::async_trait]
impl TaskService for TaskHandlers {
    type FeedInputStream = Replies<pb::InputReceipt>;
    type ExecStream = Replies<pb::ExecOutput>;
    type StepStream = Replies<pb::StepReply>;
    type ForwardStream = Replies<pb::ForwardReply>;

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

    async fn signal(
        &self,
        request: Request<pb::SignalRequest>,
    ) -> Result<Response<pb::SignalResponse>, Status> {
        let pb::SignalRequest { signal, to_all, to_steps } = request.into_inner();
        if nix::sys::signal::Signal::try_from(signal).is_err() {
            return Err(Status::invalid_argument(format!("there is no signal {signal}")));
        } else if to_steps {
            self.steps.signal(signal);
            return Ok(Response::new(pb::SignalResponse {}));
        }
        let order = Order::Signal { signal, to_everyone: to_all };
        match self.init.get().map(|init| init.send(&order, None)) {
            Some(Ok(())) => Ok(Response::new(pb::SignalResponse {})),
            _ => Err(Status::aborted("the task is not running")),
        }
    }

    async fn exec(
        &self,
        request: Request<Streaming<pb::ExecInput>>,
    ) -> Result<Response<Self::ExecStream>, Status> {
        let Self { init, exec_sessions, .. } = self.clone();
        Ok(stream_replies(|client| async move {
            exec_sessions.serve(&init, request.into_inner(), client).await;
            Ok(())
        }))
    }

    async fn step(
        &self,
        request: Request<Streaming<pb::StepRequest>>,
    ) -> Result<Response<Self::StepStream>, Status> {
        let Self { init, steps, .. } = self.clone();
        Ok(stream_replies(|client| async move {
            steps.serve(init, request.into_inner(), &client).await
        }))
    }

    async fn forward(
        &self,
        request: Request<Streaming<pb::ForwardRequest>>,
    ) -> Result<Response<Self::ForwardStream>, Status> {
        let Self { init, port_forwards, .. } = self.clone();
        Ok(stream_replies(|client| async move {
            tokio::select! {
                result = port_forwards.serve(&init, request.into_inner(), &client) => result,
                () = client.closed() => Ok(()),
            }
        }))
    }
}

/// Streams what `produce` sends, and then its error if it has one.
fn stream_replies<T, F>(
    produce: impl FnOnce(mpsc::Sender<Result<T, Status>>) -> F,
) -> Response<Replies<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (client, replies) = mpsc::channel(1);
    let work = produce(client.clone());
    tokio::spawn(async move {
        if let Err(status) = work.await {
            client.send(Err(status)).await.ok();
        }
    });
    Response::new(Box::pin(ReceiverStream::new(replies)))
}
