//! The store's tables, and the way from each earlier format to today's.

use std::path::Path;

use rusqlite::{Connection, config::DbConfig};

use super::{
    entry::{self, Key},
    error::{StoreError, explain},
    rows,
};
use crate::master::cluster::Head;

/// Entry N takes the store from format N to N + 1. A released entry is never edited.
/// `upgrade.rs` rewrites the records, since it must do so in etcd too.
const MIGRATIONS: [&str; 3] = [
    "
    CREATE TABLE head (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY, request_id TEXT, user TEXT NOT NULL, state TEXT NOT NULL,
        ended INTEGER, record TEXT NOT NULL
    );
    CREATE INDEX jobs_by_end ON jobs (ended);
    CREATE INDEX jobs_by_request ON jobs (request_id);
    CREATE TABLE specs (job INTEGER PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE tasks (job INTEGER, idx INTEGER, record TEXT NOT NULL, PRIMARY KEY (job, idx))
        WITHOUT ROWID;
    CREATE TABLE events (seq INTEGER PRIMARY KEY, job INTEGER NOT NULL, record TEXT NOT NULL);
    CREATE INDEX events_by_job ON events (job);
    CREATE TABLE expired (seq INTEGER NOT NULL);
    INSERT INTO expired VALUES (0);
    CREATE TABLE agents (name TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE removed_agents (id TEXT PRIMARY KEY);
",
    "CREATE TABLE others (key TEXT PRIMARY KEY, record TEXT NOT NULL);",
    // A standby of format 2 skipped the keys in etcd that it did not know. Spoiling its checkpoint
    // makes it copy everything again.
    "
    UPDATE others SET record = json_set(record, '$.seat', '') WHERE key = 'mark';
    CREATE TABLE secrets (job INTEGER PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE environments (digest TEXT PRIMARY KEY, record TEXT NOT NULL);
",
];

/// Brings the tables to today's format. If `check_upgrade` then fails, the file is left as it was.
pub fn prepare(
    db: &mut Connection,
    path: &Path,
    check_upgrade: fn(&Connection) -> rusqlite::Result<()>,
) -> Result<(), StoreError> {
    let failed = |cause| explain(path, cause);
    // Without this, closing the connection would write to the file of a newer version.
    let keep_untouched = DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
    db.set_db_config(keep_untouched, true).map_err(failed)?;
    let known = MIGRATIONS.len() as u32;
    let found: u32 = db.pragma_query_value(None, "user_version", |r| r.get(0)).map_err(failed)?;
    if found > known {
        return Err(StoreError::Newer { path: path.to_owned(), found, known });
    }
    db.set_db_config(keep_untouched, false).map_err(failed)?;
    db.set_prepared_statement_cache_capacity(48);
    let settings =
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;";
    db.execute_batch(settings).map_err(failed)?;
    if found == known {
        return Ok(());
    }
    let new_head = entry::put(Key::Head, &Head::new())?;
    let mut migrate = || {
        let transaction = db.transaction()?;
        for step in &MIGRATIONS[found as usize..] {
            transaction.execute_batch(step)?;
        }
        if found == 0 {
            rows::apply(&transaction, &new_head)?;
        }
        check_upgrade(&transaction)?;
        transaction.pragma_update(None, "user_version", known)?;
        transaction.commit()
    };
    migrate().map_err(failed)
}
