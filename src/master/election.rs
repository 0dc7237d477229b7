//! A master on etcd: it stands by, leads while it holds the lease, and stands by again.

use std::{io, path::Path, pin::Pin, sync::Arc};

use tokio::{sync::watch, task::spawn_blocking};

use super::{
    Config, MasterError,
    authority::Authority,
    leader_session::LeaderSession,
    listener::{LeaderState, Role, Standby},
    store::{
        Store, StoreError,
        etcd::{self, Etcd, EtcdError, Leadership},
    },
};
use crate::{model::Queues, rpc::Backoff};

pub(super) struct Election<'a> {
    pub config: &'a Config,
    pub etcd: Etcd,
    pub index: &'a Path,
    /// Where other masters reach this one.
    pub address: Option<String>,
    pub post: &'a watch::Sender<LeaderState>,
    pub queues: &'a watch::Receiver<Arc<Queues>>,
}

impl Election<'_> {
    pub async fn run(&self, stop: Pin<&mut impl Future<Output = ()>>) -> Result<(), MasterError> {
        let ended = self.stand_by_and_lead(stop).await;
        // It may have been stopped in the middle of an election that it had won.
        self.etcd.revoke_lease().await;
        ended
    }

    async fn stand_by_and_lead(
        &self,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<(), MasterError> {
        loop {
            let mut store = Store::open_index(self.index)?;
            let leadership = tokio::select! {
                elected = self.until_elected(&mut store) => elected?,
                () = &mut stop => return Ok(()),
            };
            let store = store.leading(leadership);
            let (config, queues) = (self.config.clone(), self.queues.borrow().clone());
            let term = spawn_blocking(move || LeaderSession::begin(store, &config, queues)).await;
            let mut has_stopped = false;
            let stopping = async {
                stop.as_mut().await;
                has_stopped = true;
            };
            let served = match term.map_err(io::Error::from)? {
                Ok(term) => {
                    tracing::info!("this master leads");
                    term.serve(self.post, self.queues, stopping).await
                }
                Err(error) => Err(error),
            };
            self.post.send_modify(|post| post.role = Role::Standby(Standby::Electing));
            // The next leader need not wait for the lease to run out.
            self.etcd.revoke_lease().await;
            match served {
                Err(MasterError::Store(StoreError::Etcd(error))) => {
                    tracing::warn!("this master no longer leads: {error}")
                }
                other => return other,
            }
            if has_stopped {
                return Ok(());
            }
        }
    }

    async fn until_elected(&self, index: &mut Store) -> Result<Leadership, MasterError> {
        let mut backoff = Backoff::default();
        loop {
            let mut was_in_touch = false;
            let tell = |index: &mut Store, seat: Option<etcd::LeaderRecord>| {
                was_in_touch = true;
                self.announce(
                    index,
                    seat.map_or(Standby::Electing, |seat| Standby::Following(seat.address)),
                );
            };
            match etcd::stand_by(&self.etcd, index, self.address.clone(), tell).await {
                Ok(leadership) => return Ok(leadership),
                // The next try shows whether it is one member that has gone, or all.
                Err(EtcdError::Unavailable(why)) if was_in_touch => tracing::debug!("{why}"),
                Err(EtcdError::Unavailable(why) | EtcdError::Denied(why)) => {
                    self.announce(index, Standby::CutOff(why))
                }
                Err(error @ (EtcdError::NoSuchRevision | EtcdError::Deposed)) => {
                    tracing::info!("{error}")
                }
                Err(error) => return Err(StoreError::Etcd(error).into()),
            }
            backoff.pause().await;
        }
    }

    fn announce(&self, index: &mut Store, standby: Standby) {
        let (LeaderState { role, authority: known }, stored) =
            (self.post.borrow().clone(), index.authority().ok().flatten());
        let newer =
            stored.filter(|stored| known.as_ref().is_none_or(|known| known.record != *stored));
        let is_news = match (&role, &standby) {
            // The cause varies from member to member, but the remedy does not.
            (Role::Standby(Standby::CutOff(before)), Standby::CutOff(now)) => {
                remedy_in(before) != remedy_in(now)
            }
            (Role::Standby(before), _) => *before != standby,
            (Role::Leading(_), _) => true,
        };
        if is_news {
            tracing::info!("this master does not lead: {standby}");
        }
        if is_news || newer.is_some() {
            let authority = newer.and_then(|record| Authority::new(record).ok()).or(known);
            self.post.send_replace(LeaderState { role: Role::Standby(standby), authority });
        }
    }
}

fn remedy_in(message: &str) -> Option<&str> {
    message.split_once("help:").map(|(_, remedy)| remedy)
}
