//! The agent's connection to one executor, for as long as that lives.

use std::{io, path::PathBuf};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, transport::Channel};

use crate::agent::event::Event;
use crate::{
    containerizer,
    model::{AgentMessage, AttemptId},
    rpc::{
        Backoff, decode_update,
        pb::{self, executor_service_client::ExecutorServiceClient},
        transport,
    },
    spool::{self, OpenDir},
    sys,
};

/// `None` if the executor is gone.
pub async fn connect(dir: &OpenDir) -> Option<ExecutorServiceClient<Channel>> {
    dial(dir).await.map(ExecutorServiceClient::new)
}

/// `None` if the executor is gone.
pub async fn dial(dir: &OpenDir) -> Option<Channel> {
    let mut backoff = Backoff::default();
    for tries in 0.. {
        match transport::dial(dir.socket()).await {
            Ok(channel) => return Some(channel),
            Err(error) if spool::proves_executor_gone(&error) => break,
            // One that is exiting resets the first try, and refuses the second.
            Err(_) if tries == 0 => {}
            Err(_) => backoff.pause().await,
        }
    }
    None
}

pub async fn run(
    attempt: AttemptId,
    dir: PathBuf,
    tether: Option<containerizer::Channel>,
    orders: UnboundedReceiver<pb::ExecutorOrder>,
    events: UnboundedSender<Event>,
) {
    let mut link = Link { attempt, orders, given: Vec::new(), events };
    let mut backoff = Backoff::default();
    for tries in 0.. {
        match OpenDir::open(&dir) {
            Ok(dir) => match connect(&dir).await {
                // It ends only by breaking, and the next try tells us why.
                Some(executor) => drop(link.attach(executor).await),
                None => break,
            },
            Err(error) if error.kind() == io::ErrorKind::NotFound => break,
            Err(error) => tracing::warn!("cannot reach an executor: {error}"),
        }
        if tries > 2 {
            backoff.pause().await;
        }
    }
    link.events.send(Event::ExecutorGone(attempt)).ok();
    if let Some(Ok(tether)) = tether.map(sys::watch) {
        tether.readable().await.ok();
    }
}

struct Link {
    attempt: AttemptId,
    orders: UnboundedReceiver<pb::ExecutorOrder>,
    /// Given again on each new stream, since the old one may have lost them.
    given: Vec<pb::ExecutorOrder>,
    events: UnboundedSender<Event>,
}

impl Link {
    async fn attach(&mut self, mut executor: ExecutorServiceClient<Channel>) -> Result<(), Status> {
        let (outbox, stream) = unbounded_channel();
        self.given.iter().for_each(|order| drop(outbox.send(order.clone())));
        let mut updates = executor.attach(UnboundedReceiverStream::new(stream)).await?.into_inner();
        loop {
            tokio::select! {
                Some(order) = self.orders.recv() => {
                    self.given.push(order.clone());
                    outbox.send(order).ok();
                }
                update = updates.message() => match update?.map(decode_update) {
                    Some(Ok(AgentMessage::Update(update))) if update.attempt == self.attempt => {
                        self.events.send(Event::Update(update)).ok();
                    }
                    Some(_) => tracing::warn!("ignoring an update of {} that makes no sense", self.attempt),
                    None => return Ok(()),
                },
            }
        }
    }
}
