//! Which file of the master's folder holds the cluster, or its copy.

use std::path::{Path, PathBuf};

use super::{
    Store, StoreError,
    etcd::{self, Etcd, EtcdError},
    paths::{ETCD_COPY, MOVED_STORE, OWN_STORE},
};

fn misplaced(dir: &Path, why: &'static str) -> StoreError {
    StoreError::Misplaced { dir: dir.to_owned(), why }
}

/// The file to open. It refuses a directory of the other kind, so that a forgotten `--etcd` does not
/// begin a new cluster and leave the jobs behind.
pub fn store_path(dir: &Path, uses_etcd: bool) -> Result<PathBuf, StoreError> {
    let own = dir.join(OWN_STORE);
    let index = dir.join(ETCD_COPY);
    if !uses_etcd && index.exists() {
        Err(misplaced(
            dir,
            "belongs to a master on etcd\n  help: give --etcd, or another --state-dir",
        ))
    } else if uses_etcd && own.exists() && has_been_used(&mut Store::open(&own)?)? {
        let why = "has a cluster of its own\n  help: move it to etcd with `berth migrate`, or give another --state-dir";
        Err(misplaced(dir, why))
    } else {
        Ok(if uses_etcd { index } else { own })
    }
}

fn has_been_used(store: &mut Store) -> Result<bool, StoreError> {
    Ok(store.load()?.head.last_job > 0 || store.authority()?.is_some())
}

pub fn check_movable(dir: &Path) -> Result<(), StoreError> {
    let why = "has no cluster to move\n  help: give its master's --state-dir";
    [OWN_STORE, MOVED_STORE]
        .iter()
        .any(|name| dir.join(name).exists())
        .then_some(())
        .ok_or(misplaced(dir, why))
}

/// Says how many entries it moved. The old file is kept, under a name that no master opens.
pub async fn move_to_etcd(dir: &Path, etcd: &Etcd) -> Result<usize, EtcdError> {
    let own = dir.join(OWN_STORE);
    if !own.exists() {
        return Ok(0);
    }
    let count = etcd::migrate(etcd, &mut Store::open(&own)?).await?;
    // The file marks the directory as that of a master on etcd.
    Store::open_index(&dir.join(ETCD_COPY))?;
    fs_err::rename(own, dir.join(MOVED_STORE))
        .map_err(|error| EtcdError::Refused(error.to_string()))?;
    Ok(count)
}
