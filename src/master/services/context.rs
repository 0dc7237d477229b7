//! The state that all gRPC services share, and helpers for their handlers.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{sync::mpsc, task::spawn_blocking};
use tonic::{Request, Status};

use super::{estimates::EstimateCache, pending_tunnels::PendingTunnels};
use crate::{
    master::access::Caller,
    master::queue_file::QueueFile,
    master::{
        certificate_authority::Authority,
        engine::Handle,
        store::{Store, StoreError},
    },
    model::{Job, JobId, Target},
    os::hook::Hook,
    rpc::caller_limits::CallerLimit,
};

/// What a handler returns.
pub type Answer<T> = Result<tonic::Response<T>, Status>;
/// Sends the responses of a streaming call.
pub type Sender<T> = mpsc::Sender<Result<T, Status>>;

/// Implements every gRPC service. It exists only while this master leads.
#[derive(Clone)]
pub struct Master {
    pub engine: Handle,
    /// Queries have an SQLite connection of their own, so that they never hold up the engine.
    pub reader: Arc<Mutex<Store>>,
    /// Limits each user's open streams, by uid.
    pub streams: Arc<CallerLimit<u32>>,
    pub tunnels: Arc<PendingTunnels>,
    pub estimates: Arc<EstimateCache>,
    /// `None` without `--listen`.
    pub authority: Option<Arc<Authority>>,
    pub certificate_lifetime: Duration,
    pub keep_jobs: Duration,
    pub trusts_agents: bool,
    pub queue_file: Arc<QueueFile>,
    pub notify_hook: Option<Hook>,
}

impl Master {
    /// Runs a query on a blocking thread.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Status> {
        let reader = self.reader.clone();
        let result = spawn_blocking(move || {
            query(&mut reader.lock().unwrap_or_else(PoisonError::into_inner))
        });
        Ok(result.await.map_err(|error| Status::unavailable(error.to_string()))??)
    }

    /// Returns the caller's name, if they may manage agents and reservations.
    pub fn top_admin<T>(
        &self,
        request: &Request<T>,
    ) -> impl Future<Output = Result<String, Status>> + use<T> {
        let (caller, queues) = (Caller::of(request), self.queue_file.queues());
        async move { caller?.must_be_top_admin(&queues).await }
    }

    pub async fn job(&self, id: JobId) -> Result<Job, Status> {
        self.read(move |store| store.job(id))
            .await?
            .ok_or_else(|| no_such(Target { job: id, index: None }))
    }
}

pub fn no_such(target: Target) -> Status {
    Status::not_found(format!("there is no {target}"))
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Full(_) | StoreError::EtcdFull | StoreError::TooLarge(_) => {
                Self::resource_exhausted(error.to_string())
            }
            _ => Self::internal(error.to_string()),
        }
    }
}
