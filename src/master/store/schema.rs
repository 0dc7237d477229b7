//! The store's tables, and the way from each earlier format to today's.

use rusqlite::config::DbConfig;

use super::{
    Head, Store, StoreError,
    entry::{self, Key},
    rows,
};

/// Entry N takes the store from format N to N + 1. A released entry is never edited.
const MIGRATIONS: [&str; 2] = [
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
];

pub(super) fn prepare(store: &mut Store) -> Result<(), StoreError> {
    let keep_untouched = DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
    let known = MIGRATIONS.len() as u32;
    let found: u32 = store.with(|db| {
        db.set_db_config(keep_untouched, true)?;
        db.pragma_query_value(None, "user_version", |row| row.get(0))
    })?;
    if found > known {
        return Err(StoreError::Newer { path: store.path.clone(), found, known });
    }
    store.with(|db| {
        db.set_db_config(keep_untouched, false)?;
        db.set_prepared_statement_cache_capacity(32);
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;",
        )
    })?;
    if found < known {
        let head = entry::put(Key::Head, &Head::new())?;
        store.atomically(|db| {
            MIGRATIONS[found as usize..].iter().try_for_each(|step| db.execute_batch(step))?;
            if found == 0 {
                rows::apply(db, &head)?;
            }
            db.pragma_update(None, "user_version", known)
        })?;
    }
    Ok(())
}
