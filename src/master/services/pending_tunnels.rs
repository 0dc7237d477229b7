//! The tunnels that wait for their agent to dial back.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::sync::{mpsc, oneshot};
use tokio_stream::{Stream, wrappers::ReceiverStream};
use tonic::Status;
use uuid::Uuid;

use crate::rpc::{pb, tunnel::Reply};

/// By the tunnel's id, which is random, and is told only to the agent that may accept it.
#[derive(Default)]
pub struct PendingTunnels(Mutex<HashMap<String, oneshot::Sender<AgentCall>>>);

/// The two directions of the call with which an agent has accepted a tunnel.
pub struct AgentCall {
    /// The call ends when this is dropped.
    pub requests: mpsc::Sender<pb::TunnelFrame>,
    pub replies: Pin<Box<dyn Stream<Item = Reply> + Send>>,
}

/// An entry in `PendingTunnels`, which is removed when this is dropped.
pub struct PendingTunnel<'a> {
    pub id: String,
    pub accepted: oneshot::Receiver<AgentCall>,
    table: &'a PendingTunnels,
}

impl PendingTunnels {
    pub fn add(&self) -> PendingTunnel<'_> {
        let id = Uuid::new_v4().to_string();
        let (sender, accepted) = oneshot::channel();
        self.lock().insert(id.clone(), sender);
        PendingTunnel { id, accepted, table: self }
    }

    /// Gives the agent's replies to the tunnel's caller, and returns the caller's requests.
    pub fn accept(
        &self,
        id: &str,
        replies: impl Stream<Item = Reply> + Send + 'static,
    ) -> Result<ReceiverStream<pb::TunnelFrame>, Status> {
        let unexpected = || Status::not_found("nobody waits for that tunnel");
        let caller = self.lock().remove(id).ok_or_else(unexpected)?;
        let (requests, received) = mpsc::channel(1);
        caller
            .send(AgentCall { requests, replies: Box::pin(replies) })
            .map_err(|_| unexpected())?;
        Ok(ReceiverStream::new(received))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, oneshot::Sender<AgentCall>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for PendingTunnel<'_> {
    fn drop(&mut self) {
        self.table.lock().remove(&self.id);
    }
}
