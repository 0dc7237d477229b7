//! The executor's gRPC service.

use std::{io, sync::Arc};

use tokio::{net::UnixListener, sync::mpsc};
use tokio_stream::{
    StreamExt,
    wrappers::{ReceiverStream, UnixListenerStream},
};
use tonic::{Request, Response, Status, Streaming};

use super::{guests::Guests, input::Input, output::Output, updates::Updates};
use crate::{
    model::Kill,
    rpc::{
        introspection_routes,
        pb::{
            self,
            executor_order::Kind,
            executor_service_server::{self, ExecutorService, ExecutorServiceServer},
        },
        transport::{self, Replies},
    },
};

#[derive(Clone)]
pub struct Service {
    pub updates: Arc<Updates>,
    pub output: Arc<Output>,
    pub input: Input,
    pub guests: Arc<Guests>,
    pub kill: mpsc::UnboundedSender<Kill>,
}

type Sender<T> = mpsc::Sender<Result<T, Status>>;

impl Service {
    /// Serves in the background for as long as the executor lives.
    pub async fn serve(self, listener: std::os::unix::net::UnixListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let connections =
            transport::accepted(UnixListenerStream::new(UnixListener::from_std(listener)?))
                .map(io::Result::Ok);
        let routes = introspection_routes(&[executor_service_server::SERVICE_NAME]).await;
        let routes = routes.add_service(ExecutorServiceServer::new(self));
        tokio::spawn(transport::server().serve_with_incoming(routes, connections));
        Ok(())
    }

    async fn send_updates(&self, agent: &Sender<pb::Update>) -> Option<()> {
        let mut state = self.updates.subscribe();
        for sent in 0.. {
            let next = state.wait_for(|s| s.updates.len() > sent).await.ok()?.updates[sent].clone();
            agent.send(Ok(next.into())).await.ok()?;
        }
        None
    }

    async fn obey(&self, mut orders: Streaming<pb::ExecutorOrder>) {
        while let Ok(Some(order)) = orders.message().await {
            match order.kind {
                Some(Kind::Kill(kill)) => drop(self.kill.send((&kill).into())),
                Some(Kind::Acknowledge(acknowledge)) => match acknowledge.uuid.parse() {
                    Ok(uuid) => self.updates.acknowledge(uuid),
                    Err(error) => tracing::warn!("ignoring an acknowledgement: {error}"),
                },
                None => tracing::warn!("ignoring an order from a newer agent"),
            }
        }
    }

    async fn report_progress(&self, reader: &Sender<pb::Offsets>) -> Option<()> {
        let mut progress = self.output.progress();
        loop {
            let slot = reader.reserve().await.ok()?;
            let now = *progress.borrow_and_update();
            slot.send(Ok(now.stored.into()));
            if now.is_complete {
                return None;
            }
            progress.changed().await.ok()?;
        }
    }

    async fn hold_output(&self, mut positions: Streaming<pb::Offsets>) {
        let hold = self.output.holds.hold();
        while let Ok(Some(position)) = positions.message().await {
            hold.move_to(position.into());
        }
    }
}

#[tonic::async_trait]
impl ExecutorService for Service {
    type AttachStream = Replies<pb::Update>;
    type FollowOutputStream = Replies<pb::Offsets>;
    type FeedInputStream = Replies<pb::InputReceipt>;
    type ExecStream = Replies<pb::ExecOutput>;

    async fn attach(
        &self,
        request: Request<Streaming<pb::ExecutorOrder>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let (service, (agent, replies)) = (self.clone(), mpsc::channel(4));
        service.updates.agent_attached();
        tokio::spawn(async move {
            tokio::select! {
                _ = service.send_updates(&agent) => {}
                () = service.obey(request.into_inner()) => {}
            }
            service.updates.agent_left();
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(replies))))
    }

    async fn follow_output(
        &self,
        request: Request<Streaming<pb::Offsets>>,
    ) -> Result<Response<Self::FollowOutputStream>, Status> {
        let (service, (reader, replies)) = (self.clone(), mpsc::channel(1));
        tokio::spawn(async move {
            tokio::select! {
                _ = service.report_progress(&reader) => {}
                () = service.hold_output(request.into_inner()) => {}
            }
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(replies))))
    }

    async fn feed_input(
        &self,
        request: Request<Streaming<pb::InputChunk>>,
    ) -> Result<Response<Self::FeedInputStream>, Status> {
        let input = self.input.clone();
        let receipts = request.into_inner().then(move |chunk| {
            let input = input.clone();
            async move { input.feed(chunk?).await }
        });
        Ok(Response::new(Box::pin(receipts)))
    }

    async fn exec(
        &self,
        request: Request<Streaming<pb::ExecInput>>,
    ) -> Result<Response<Self::ExecStream>, Status> {
        let (guests, (caller, replies)) = (self.guests.clone(), mpsc::channel(1));
        tokio::spawn(async move { guests.serve(request.into_inner(), caller).await });
        Ok(Response::new(Box::pin(ReceiverStream::new(replies))))
    }
}
