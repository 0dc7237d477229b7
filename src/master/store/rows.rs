//! Entries as rows of SQLite's tables.

use rusqlite::{Connection, params};

use super::{
    entry::{Entry, Key},
    sql::{execute, key},
};

/// Whether applying the entry would delete or overwrite a registry login.
pub fn erases_login(db: &Connection, entry: &Entry) -> rusqlite::Result<bool> {
    let (sql, job) = match entry {
        (Key::Secrets(job), _) => (
            "SELECT 1 FROM secrets WHERE job = ? AND iif(json_valid(record), record ->> 'login', NULL) IS NOT NULL",
            job,
        ),
        (Key::LegacySpec(job), None) => (
            "SELECT 1 FROM specs WHERE job = ? AND iif(json_valid(record), record ->> '$.task.image.login', NULL) IS NOT NULL",
            job,
        ),
        _ => return Ok(false),
    };
    db.prepare_cached(sql)?.exists([key(*job)])
}

pub fn apply(db: &Connection, (at, value): &Entry) -> rusqlite::Result<()> {
    match (at, value) {
        (Key::Format, _) => Ok(()),
        (Key::Head, Some(value)) => execute(db, "REPLACE INTO head VALUES (0, ?)", [value]),
        (Key::Head, None) => execute(db, "DELETE FROM head", []),
        (Key::Expired, value) => execute(db, "UPDATE expired SET seq = coalesce(?, 0)", [value]),
        (Key::Job(id), Some(value)) => {
            // A copy of etcd also takes the flat records of the earlier format.
            let sql = "REPLACE INTO jobs VALUES (
                ?1, ?2 ->> 'request_id', ?2 ->> '$.user.name',
                coalesce(?2 ->> '$.status.state', ?2 ->> 'state'),
                coalesce(?2 ->> '$.status.ended', ?2 ->> 'ended'), ?2
            )";
            execute(db, sql, params![key(*id), value])
        }
        (Key::Job(id), None) => [
            "DELETE FROM events WHERE job = ?",
            "DELETE FROM tasks WHERE job = ?",
            "DELETE FROM specs WHERE job = ?",
            "DELETE FROM secrets WHERE job = ?",
            "DELETE FROM jobs WHERE id = ?",
        ]
        .into_iter()
        .try_for_each(|sql| execute(db, sql, [key(*id)])),
        (Key::LegacySpec(job), Some(value)) => {
            execute(db, "REPLACE INTO specs VALUES (?, ?)", params![key(*job), value])
        }
        (Key::LegacySpec(job), None) => execute(db, "DELETE FROM specs WHERE job = ?", [key(*job)]),
        (Key::Secrets(job), Some(value)) => {
            execute(db, "REPLACE INTO secrets VALUES (?, ?)", params![key(*job), value])
        }
        (Key::Secrets(job), None) => execute(db, "DELETE FROM secrets WHERE job = ?", [key(*job)]),
        (Key::Environment(digest), Some(value)) => {
            execute(db, "REPLACE INTO environments VALUES (?, ?)", [digest, value])
        }
        (Key::Environment(digest), None) => {
            execute(db, "DELETE FROM environments WHERE digest = ?", [digest])
        }
        (Key::Task(id), Some(value)) => execute(
            db,
            "REPLACE INTO tasks VALUES (?, ?, ?)",
            params![key(id.job), id.index, value],
        ),
        (Key::Event(job, seq), Some(value)) => execute(
            db,
            "REPLACE INTO events VALUES (?, ?, ?)",
            params![key(*seq), key(*job), value],
        ),
        // Tasks and events are deleted only with their job.
        (Key::Task(_) | Key::Event(..), None) => Ok(()),
        (Key::Agent(name), Some(value)) => {
            execute(db, "REPLACE INTO agents VALUES (?, ?)", [name, value])
        }
        (Key::Agent(name), None) => execute(db, "DELETE FROM agents WHERE name = ?", [name]),
        (Key::RemovedAgent(id), Some(_)) => {
            execute(db, "REPLACE INTO removed_agents VALUES (?)", [id])
        }
        (Key::RemovedAgent(id), None) => {
            execute(db, "DELETE FROM removed_agents WHERE id = ?", [id])
        }
        (Key::Other(name), Some(value)) => {
            execute(db, "REPLACE INTO others VALUES (?, ?)", [name, value])
        }
        (Key::Other(name), None) => execute(db, "DELETE FROM others WHERE key = ?", [name]),
    }
}

/// Each entry, as its key in etcd and its value.
pub const EXPORT: &str = "
    SELECT 'job/' || id || '/', record FROM jobs
    UNION ALL SELECT 'job/' || job || '/spec', record FROM specs
    UNION ALL SELECT 'job/' || job || '/secrets', record FROM secrets
    UNION ALL SELECT 'environment/' || digest, record FROM environments
    UNION ALL SELECT 'job/' || job || '/task/' || idx, record FROM tasks
    UNION ALL SELECT 'job/' || job || '/event/' || seq, record FROM events
    UNION ALL SELECT 'agent/' || name, record FROM agents
    UNION ALL SELECT 'removed/' || id, 'true' FROM removed_agents
    UNION ALL SELECT key, record FROM others
    UNION ALL SELECT 'expired', CAST(seq AS TEXT) FROM expired";

pub const CLEAR: &str = "
    DELETE FROM head; DELETE FROM jobs; DELETE FROM specs; DELETE FROM tasks; DELETE FROM events;
    DELETE FROM secrets; DELETE FROM environments;
    DELETE FROM agents; DELETE FROM removed_agents; DELETE FROM others; UPDATE expired SET seq = 0;";
