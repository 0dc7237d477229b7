//! The agent's connection to one executor, for as long as that lives: orders down, updates up.

use std::{io, path::PathBuf, time::Duration};

use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::timeout,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, transport::Channel};

use crate::{
    agent::event::Event,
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

/// A broken stream nearly always means that the executor has exited, which the next connection
/// proves. So the link pauses only after this many tries.
const TRIES_WITHOUT_PAUSE: u64 = 3;

/// After a broken stream, how long to wait for the executor to exit before connecting again.
const EXIT_TIMEOUT: Duration = Duration::from_millis(100);

/// Connects to the executor that listens in `dir`. Returns `None` if it is gone.
pub async fn connect(dir: &OpenDir) -> Option<ExecutorServiceClient<Channel>> {
    dial_with(dir, transport::dial).await.map(ExecutorServiceClient::new)
}

/// Tries `dial` on the executor's socket until it succeeds. `None` if the executor is gone.
pub async fn dial_with<T, F>(dir: &OpenDir, dial: fn(PathBuf) -> F) -> Option<T>
where
    F: Future<Output = io::Result<T>>,
{
    let mut backoff = Backoff::default();
    for tries in 0.. {
        match dial(dir.socket()).await {
            Ok(connection) => return Some(connection),
            Err(error) if spool::proves_executor_gone(&error) => break,
            // An executor that is exiting resets the first connection, and refuses the second.
            Err(_) if tries == 0 => {}
            Err(_) => backoff.pause().await,
        }
    }
    None
}

/// Sends [`Event::ExecutorGone`] once the executor has stopped listening, and returns once it has
/// exited. Without an `exit_channel`, as for an earlier agent's executor, the exit cannot be awaited.
pub async fn run(
    attempt: AttemptId,
    dir: OpenDir,
    exit_channel: Option<containerizer::Channel>,
    orders: UnboundedReceiver<pb::ExecutorOrder>,
    events: UnboundedSender<Event>,
) {
    let mut link = Link { attempt, orders, sent_orders: Vec::new(), events };
    let mut backoff = Backoff::default();
    for tries in 0.. {
        let Some(executor) = connect(&dir).await else { break };
        link.attach(executor).await.ok();
        if let Some(channel) = &exit_channel
            && timeout(EXIT_TIMEOUT, until_exit(channel)).await.is_ok_and(|exit| exit.is_ok())
        {
            link.events.send(Event::ExecutorGone(attempt)).ok();
            return;
        }
        if tries >= TRIES_WITHOUT_PAUSE {
            backoff.pause().await;
        }
    }
    link.events.send(Event::ExecutorGone(attempt)).ok();
    if let Some(channel) = &exit_channel {
        until_exit(channel).await.ok();
    }
}

async fn until_exit(exit_channel: &containerizer::Channel) -> io::Result<()> {
    sys::async_fd(exit_channel)?.readable().await.map(drop)
}

struct Link {
    attempt: AttemptId,
    orders: UnboundedReceiver<pb::ExecutorOrder>,
    /// Sent again on each new stream, since the old one may have lost them.
    sent_orders: Vec<pb::ExecutorOrder>,
    events: UnboundedSender<Event>,
}

impl Link {
    /// Carries orders and updates until the stream ends.
    async fn attach(&mut self, mut executor: ExecutorServiceClient<Channel>) -> Result<(), Status> {
        let (outbox, stream) = unbounded_channel();
        for order in &self.sent_orders {
            outbox.send(order.clone()).ok();
        }
        let mut updates = executor.attach(UnboundedReceiverStream::new(stream)).await?.into_inner();
        loop {
            tokio::select! {
                Some(order) = self.orders.recv() => {
                    self.sent_orders.push(order.clone());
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
