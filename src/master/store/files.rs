//! Which file of the master's folder holds the cluster, or its copy.

use std::path::{Path, PathBuf};

use super::{
    Store, StoreError,
    etcd::{self, Etcd, EtcdError},
};

const OWN: &str = "berth.db";
const INDEX: &str = "etcd-index.db";
const MOVED: &str = "berth.db.before-etcd";

fn misplaced(dir: &Path, why: &'static str) -> StoreError {
    StoreError::Misplaced { dir: dir.to_owned(), why }
}

/// So that a forgotten flag does not begin a new cluster, and leave the jobs behind.
pub fn store_path(dir: &Path, uses_etcd: bool) -> Result<PathBuf, StoreError> {
    let (own, index) = (dir.join(OWN), dir.join(INDEX));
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

pub(super) fn remedy_for_damage(path: &Path) -> &'static str {
    match path.ends_with(INDEX) {
        true => "delete it, and the master will copy the cluster from etcd again",
        false => "restore it from a backup",
    }
}

pub fn check_movable(dir: &Path) -> Result<(), StoreError> {
    let why = "has no cluster to move\n  help: give its master's --state-dir";
    [OWN, MOVED].iter().any(|name| dir.join(name).exists()).then_some(()).ok_or(misplaced(dir, why))
}

/// Says how many entries it moved. The old file is kept, under a name that no master opens.
pub async fn move_to_etcd(dir: &Path, etcd: &Etcd) -> Result<usize, EtcdError> {
    let own = dir.join(OWN);
    if !own.exists() {
        return Ok(0);
    }
    let count = etcd::migrate(etcd, &mut Store::open(&own)?).await?;
    Store::open(&dir.join(INDEX))?;
    fs_err::rename(own, dir.join(MOVED)).map_err(|error| EtcdError::Refused(error.to_string()))?;
    Ok(count)
}
