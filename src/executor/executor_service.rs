//! `ExecutorService`: what only the agent may call, for updates, kills and the output's progress.

use std::{sync::Arc, time::Duration};

use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{
    output_capture::OutputCapture, status_updates::StatusUpdates, task_service::TaskHandlers,
};
use crate::{
    model::{Kill, wire::decode_duration},
    rpc::{
        pb::{
            self, executor_order::Kind, executor_service_server::ExecutorService,
            task_service_server::TaskService,
        },
        transport::Replies,
    },
};

#[derive(Clone)]
pub struct ExecutorHandlers {
    pub updates: Arc<StatusUpdates>,
    pub output: Arc<OutputCapture>,
    pub kills: mpsc::UnboundedSender<Kill>,
    pub time_limit: watch::Sender<Duration>,
    /// For the two methods that both services have.
    pub task: TaskHandlers,
}

type Sender<T> = mpsc::Sender<Result<T, Status>>;

#[tonic::async_trait]
impl ExecutorService for ExecutorHandlers {
    type AttachStream = Replies<pb::Update>;
    type FollowOutputStream = Replies<pb::Offsets>;
    type FeedInputStream = Replies<pb::InputReceipt>;
    type ExecStream = Replies<pb::ExecOutput>;

    async fn attach(
        &self,
        request: Request<Streaming<pb::ExecutorOrder>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let handlers = self.clone();
        let (agent, replies) = mpsc::channel(4);
        handlers.updates.on_agent_attached();
        tokio::spawn(async move {
            tokio::select! {
                _ = handlers.send_updates(&agent) => {}
                () = handlers.receive_orders(request.into_inner()) => {}
            }
            handlers.updates.on_agent_detached();
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(replies))))
    }

    async fn follow_output(
        &self,
        request: Request<Streaming<pb::Offsets>>,
    ) -> Result<Response<Self::FollowOutputStream>, Status> {
        let handlers = self.clone();
        let (agent, replies) = mpsc::channel(1);
        tokio::spawn(async move {
            tokio::select! {
                _ = handlers.send_output_progress(&agent) => {}
                () = handlers.receive_reader_positions(request.into_inner()) => {}
            }
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(replies))))
    }

    async fn feed_input(
        &self,
        request: Request<Streaming<pb::InputChunk>>,
    ) -> Result<Response<Self::FeedInputStream>, Status> {
        self.task.feed_input(request).await
    }

    async fn exec(
        &self,
        request: Request<Streaming<pb::ExecInput>>,
    ) -> Result<Response<Self::ExecStream>, Status> {
        self.task.exec(request).await
    }
}

impl ExecutorHandlers {
    /// Sends every update so far, and then each new one, until the agent leaves.
    async fn send_updates(&self, agent: &Sender<pb::Update>) -> Option<()> {
        for index in 0.. {
            let update = self.updates.wait_for_update(index).await?;
            agent.send(Ok(update.into())).await.ok()?;
        }
        None
    }

    async fn receive_orders(&self, mut orders: Streaming<pb::ExecutorOrder>) {
        while let Ok(Some(order)) = orders.message().await {
            match order.kind {
                Some(Kind::Kill(kill)) => drop(self.kills.send((&kill).into())),
                Some(Kind::SetTimeLimit(set)) => {
                    self.time_limit.send_replace(decode_duration(set.time_limit_ms));
                }
                Some(Kind::Acknowledge(acknowledge)) => match acknowledge.uuid.parse() {
                    Ok(uuid) => self.updates.on_acknowledgement(uuid),
                    Err(error) => tracing::warn!("ignoring an acknowledgement: {error}"),
                },
                None => tracing::warn!("ignoring an order from a newer agent"),
            }
        }
    }

    /// Returns once the output is complete, or the agent has left.
    async fn send_output_progress(&self, agent: &Sender<pb::Offsets>) -> Option<()> {
        let mut progress = self.output.progress();
        loop {
            // Waiting for room first means that a slow agent gets only the latest offsets.
            let permit = agent.reserve().await.ok()?;
            let latest = *progress.borrow_and_update();
            permit.send(Ok(latest.stored.into()));
            if latest.is_complete {
                return None;
            }
            progress.changed().await.ok()?;
        }
    }

    async fn receive_reader_positions(&self, mut positions: Streaming<pb::Offsets>) {
        let reader = self.output.backpressure.add_reader();
        while let Ok(Some(position)) = positions.message().await {
            reader.set_position(position.into());
        }
    }
}
