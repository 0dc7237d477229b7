//! Moves a stopped master's cluster from SQLite to etcd, for `berth migrate`.

use std::path::Path;

use super::{
    error::MasterError,
    store::{
        self, StoreError,
        etcd::{self, Etcd},
    },
};
use crate::os::state_dir::{self, StateDir};

/// Returns the number of records moved, which is 0 if the cluster has been moved already.
pub async fn migrate_to_etcd(state_dir: &Path, etcd: etcd::Config) -> Result<usize, MasterError> {
    store::check_movable(&state_dir.join(state_dir::MASTER))?;
    let state_dir = StateDir::open(state_dir, state_dir::MASTER)?;
    let etcd = Etcd::new(etcd).map_err(StoreError::Etcd)?;
    Ok(store::move_to_etcd(&state_dir.path, &etcd).await.map_err(StoreError::Etcd)?)
}
