//! Leader election on etcd. A master leads while it holds the lease, and stands by otherwise.

use std::{io, path::PathBuf, pin::Pin, sync::Arc, time::Duration};

use tokio::{
    runtime::Handle,
    sync::{oneshot, watch},
    task::spawn_blocking,
    time::timeout,
};

use super::{
    certificate_authority::Authority,
    config::Config,
    error::MasterError,
    leader_session::LeaderSession,
    leader_state::{LeaderState, Role, Standby},
    queue_file::QueueFile,
    store::{
        Store, StoreError,
        etcd::{self, Etcd, EtcdError, LeaderRecord, Leadership, Outage, OutageKind},
    },
};
use crate::rpc::Backoff;

/// A queue file on a dead mount must not keep a master from leading.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Election {
    pub config: Config,
    pub etcd: Etcd,
    /// The path of this master's SQLite copy of what etcd holds.
    pub index: PathBuf,
    /// Where other masters reach this one.
    pub address: Option<String>,
    pub state: watch::Sender<LeaderState>,
    pub queues: Arc<QueueFile>,
}

impl Election {
    pub async fn run(
        self: Arc<Self>,
        stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<(), MasterError> {
        let result = self.stand_by_and_lead(stop).await;
        // The master may have been stopped in the middle of an election that it had won.
        self.etcd.revoke_lease().await;
        result
    }

    async fn stand_by_and_lead(
        self: &Arc<Self>,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<(), MasterError> {
        loop {
            let Some(store) = self.stand_by(stop.as_mut()).await? else { return Ok(()) };
            let mut was_stopped = false;
            let record_stop = async {
                stop.as_mut().await;
                was_stopped = true;
            };
            let result = self.lead(store, record_stop).await;
            self.state.send_modify(|state| state.role = Role::Standby(Standby::Electing));
            // The next leader then need not wait for the lease to run out.
            self.etcd.revoke_lease().await;
            match result {
                Err(MasterError::Store(StoreError::Etcd(error))) => {
                    tracing::warn!("this master no longer leads: {error}")
                }
                other => return other,
            }
            if was_stopped {
                return Ok(());
            }
        }
    }

    /// Returns the store once this master is elected, or `None` if `stop` comes first.
    ///
    /// A standby copies every change from etcd to SQLite. That has a thread of its own, so that a
    /// slow disk does not stall the connections that the standby forwards to the leader.
    async fn stand_by(
        self: &Arc<Self>,
        stop: impl Future<Output = ()>,
    ) -> Result<Option<Store>, MasterError> {
        let election = self.clone();
        let (cancel, cancelled) = oneshot::channel::<()>();
        let mut thread = spawn_blocking(move || {
            let mut store = Store::open_index(&election.index)?;
            let elected = Handle::current().block_on(async {
                tokio::select! {
                    elected = election.until_elected(&mut store) => elected.map(Some),
                    _ = cancelled => Ok(None),
                }
            })?;
            Ok(elected.map(|leadership| store.leading(leadership)))
        });
        tokio::select! {
            elected = &mut thread => elected.map_err(io::Error::from)?,
            () = stop => {
                // The thread must have ended before its lease is revoked, or it could take another.
                drop(cancel);
                thread.await.ok();
                Ok(None)
            }
        }
    }

    async fn lead(&self, store: Store, stop: impl Future<Output = ()>) -> Result<(), MasterError> {
        // `berth queues reload` has reached only the last leader.
        if self.config.queue_file.is_some()
            && let Ok(Err(error)) = timeout(RELOAD_TIMEOUT, self.queues.reload()).await
        {
            tracing::error!("keeping the queues as they were: {error}");
        }
        let config = self.config.clone();
        let queues = self.queues.clone();
        let session = spawn_blocking(move || LeaderSession::begin(store, &config, queues));
        let session = session.await.map_err(io::Error::from)??;
        tracing::info!("this master leads");
        session.serve(&self.state, stop).await
    }

    async fn until_elected(&self, index: &mut Store) -> Result<Leadership, MasterError> {
        let mut backoff = Backoff::default();
        loop {
            let mut has_reached_etcd = false;
            let on_leader = |index: &mut Store, leader: Option<LeaderRecord>| {
                has_reached_etcd = true;
                let standby = match leader {
                    Some(leader) => Standby::Following { leader_address: leader.address },
                    None => Standby::Electing,
                };
                self.publish(index, standby);
            };
            match etcd::stand_by(&self.etcd, index, self.address.clone(), on_leader).await {
                Ok(leadership) => return Ok(leadership),
                // The next try shows whether one member of etcd has failed, or all.
                Err(EtcdError::Unavailable(outage)) if has_reached_etcd => {
                    tracing::debug!("{outage}")
                }
                Err(EtcdError::Unavailable(outage)) => {
                    self.publish(index, Standby::EtcdUnavailable(outage))
                }
                Err(EtcdError::Denied(message)) => {
                    let outage = Outage { kind: OutageKind::Denied, message };
                    self.publish(index, Standby::EtcdUnavailable(outage))
                }
                Err(error @ (EtcdError::NoSuchRevision | EtcdError::Deposed)) => {
                    tracing::info!("{error}")
                }
                Err(error) => return Err(StoreError::Etcd(error).into()),
            }
            backoff.pause().await;
        }
    }

    /// Publishes `standby` and the stored certificate authority, but only if one of them has
    /// changed, because publishing closes every connection.
    fn publish(&self, index: &mut Store, standby: Standby) {
        let LeaderState { role, authority } = self.state.borrow().clone();
        let has_changed = match &role {
            Role::Standby(before) => !before.is_equivalent_to(&standby),
            Role::Leading(_) => true,
        };
        if has_changed {
            tracing::info!("this master does not lead: {standby}");
        }
        let known_record = authority.as_ref().map(|authority| &authority.record);
        let stored_record = index.authority().ok().flatten();
        let new_record = stored_record.filter(|stored| Some(stored) != known_record);
        if has_changed || new_record.is_some() {
            let authority = new_record.and_then(|record| Authority::new(record).ok()).or(authority);
            self.state.send_replace(LeaderState { role: Role::Standby(standby), authority });
        }
    }
}
