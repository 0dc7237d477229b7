//! The gRPC services of a master that leads.

mod agents;
mod clients;
mod history;
mod identity;
mod images;
mod legacy_agents;
mod legacy_clients;
mod pending_tunnels;
mod reply_stream;
mod submission;
mod tunnel;
mod usage;
pub mod views;

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{sync::mpsc, task::spawn_blocking};
use tonic::Status;

use self::pending_tunnels::PendingTunnels;
use super::{
    authority::Authority,
    engine::Handle,
    quota::Quota,
    store::{Store, StoreError},
};
use crate::model::{Job, JobId, Target};

type Answer<T> = Result<tonic::Response<T>, Status>;
type Sender<T> = mpsc::Sender<Result<T, Status>>;

/// What the services share.
#[derive(Clone)]
pub(super) struct Master {
    pub engine: Handle,
    /// Queries have a connection of their own, so that they never hold up the engine.
    pub reader: Arc<Mutex<Store>>,
    pub streams: Arc<Quota<u32>>,
    pub tunnels: Arc<PendingTunnels>,
    /// `None` without `--listen`.
    pub authority: Option<Arc<Authority>>,
    pub certificate_lifetime: Duration,
}

impl Master {
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Status> {
        let reader = self.reader.clone();
        let answer = spawn_blocking(move || {
            query(&mut reader.lock().unwrap_or_else(PoisonError::into_inner))
        });
        Ok(answer.await.map_err(|error| Status::unavailable(error.to_string()))??)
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
