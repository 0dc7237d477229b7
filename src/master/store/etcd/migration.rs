//! Moves a stored cluster from SQLite to etcd.

use std::collections::BTreeMap;

use super::{
    Etcd, EtcdError, Leadership,
    metadata_keys::{FORMAT, FORMAT_KEY},
    standby::check_format,
};
use crate::master::{
    cluster::Head,
    store::{
        Store,
        entry::{Key, MAX_RECORD_BYTES},
        error::explain,
        rows::EXPORT,
        sql::records,
    },
};

const ENTRIES_AT_ONCE: usize = 1000;
/// These are deleted first, since an earlier try may have left keys there.
const FOLDERS: [&str; 7] =
    ["job/", "environment/", "ledger/", "agent/", "removed/", "token/", "credential/"];

/// Says how many entries it moved. The head goes last, and until then no master will start there.
pub async fn migrate(etcd: &Etcd, store: &mut Store) -> Result<usize, EtcdError> {
    store.load()?;
    let head = store.head_text()?;
    check_sizes(store)?;
    let taken = |found: Option<Head>| {
        let jobs =
            found.map_or("a running master".into(), |head| format!("{} job(s)", head.last_job));
        EtcdError::Refused(format!(
            "etcd has a cluster under {} already, with {jobs}\n  help: choose another --etcd-prefix, \
             or if nobody needs that cluster, stop its masters and delete its keys",
            etcd.config.prefix
        ))
    };
    check_format(etcd).await?;
    let mut leadership = Leadership::campaign(etcd, None).await?.ok_or_else(|| taken(None))?;
    let moved = match etcd.get(&Key::Head.to_string(), 0).await {
        Ok(None) => copy(&mut leadership, store, head).await,
        // An earlier try got this far.
        Ok(Some(found)) if found == head => Ok(0),
        Ok(Some(found)) => Err(taken(serde_json::from_str(&found).ok())),
        Err(error) => Err(error),
    };
    etcd.revoke_lease().await;
    moved
}

fn check_sizes(store: &mut Store) -> Result<(), EtcdError> {
    let sql = format!(
        "WITH entries (key, value) AS ({EXPORT}) SELECT json_quote(key) FROM entries WHERE octet_length(value) > ?"
    );
    match store.with(|db| records::<String>(db, &sql, [MAX_RECORD_BYTES as i64]))?.first() {
        None => Ok(()),
        Some(key) => Err(EtcdError::Refused(format!(
            "the record {key} is too large for etcd\n  help: let that job end, and run the master \
             with a --keep-jobs that removes it"
        ))),
    }
}

async fn copy(
    leadership: &mut Leadership,
    store: &Store,
    head: String,
) -> Result<usize, EtcdError> {
    let mut batch: BTreeMap<_, _> = FOLDERS.map(|folder| (folder.to_owned(), None)).into();
    batch.insert(FORMAT_KEY.to_owned(), Some(FORMAT.to_string()));
    leadership.write(batch).await?;
    let failed = |cause| explain(&store.path, cause);
    let mut query = store.connection.prepare(EXPORT).map_err(failed)?;
    let mut rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).map_err(failed)?;
    let mut count = 0;
    loop {
        let batch: rusqlite::Result<BTreeMap<String, Option<String>>> =
            rows.by_ref().take(ENTRIES_AT_ONCE).collect();
        let batch = batch.map_err(failed)?;
        if batch.is_empty() {
            return leadership
                .write([(Key::Head.to_string(), Some(head))].into())
                .await
                .map(|()| count + 1);
        }
        count += batch.len();
        leadership.write(batch).await?;
    }
}
