//! Entries as rows of SQLite's tables.

use rusqlite::{Connection, params};

use super::{
    entry::{Entry, Key},
    sql::{key, run},
};

/// Whether applying the entry would delete a registry login.
pub fn erases_login(db: &Connection, entry: &Entry) -> rusqlite::Result<bool> {
    let (sql, job) = match entry {
        (Key::Secrets(job), None) => {
            ("SELECT 1 FROM secrets WHERE job = ? AND record ->> 'login' IS NOT NULL", job)
        }
        (Key::LegacySpec(job), None) => (
            "SELECT 1 FROM specs WHERE job = ? AND record ->> '$.task.image.login' IS NOT NULL",
            job,
        ),
        _ => return Ok(false),
    };
    db.prepare_cached(sql)?.exists([key(*job)])
}

pub fn apply(db: &Connection, (at, value): &Entry) -> rusqlite::Result<()> {
    match (at, value) {
        (Key::Format, _) => Ok(()),
        (Key::Head, Some(value)) => run(db, "REPLACE INTO head VALUES (0, ?)", [value]),
        (Key::Head, None) => run(db, "DELETE FROM head", []),
        (Key::Expired, value) => run(db, "UPDATE expired SET seq = coalesce(?, 0)", [value]),
        (Key::Job(id), Some(value)) => {
            // A copy of etcd also takes the flat records of the earlier format.
            let sql = "REPLACE INTO jobs VALUES (
                ?1, ?2 ->> 'request_id', ?2 ->> '$.user.name',
                coalesce(?2 ->> '$.status.state', ?2 ->> 'state'),
                coalesce(?2 ->> '$.status.ended', ?2 ->> 'ended'), ?2
            )";
            run(db, sql, params![key(*id), value])
        }
        (Key::Job(id), None) => [
            "DELETE FROM events WHERE job = ?",
            "DELETE FROM tasks WHERE job = ?",
            "DELETE FROM specs WHERE job = ?",
            "DELETE FROM secrets WHERE job = ?",
            "DELETE FROM jobs WHERE id = ?",
        ]
        .into_iter()
        .try_for_each(|sql| run(db, sql, [key(*id)])),
        (Key::LegacySpec(job), Some(value)) => {
            run(db, "REPLACE INTO specs VALUES (?, ?)", params![key(*job), value])
        }
        (Key::LegacySpec(job), None) => run(db, "DELETE FROM specs WHERE job = ?", [key(*job)]),
        (Key::Secrets(job), Some(value)) => {
            run(db, "REPLACE INTO secrets VALUES (?, ?)", params![key(*job), value])
        }
        (Key::Secrets(job), None) => run(db, "DELETE FROM secrets WHERE job = ?", [key(*job)]),
        (Key::Environment(digest), Some(value)) => {
            run(db, "REPLACE INTO environments VALUES (?, ?)", [digest, value])
        }
        (Key::Environment(digest), None) => {
            run(db, "DELETE FROM environments WHERE digest = ?", [digest])
        }
        (Key::Task(id), Some(value)) => {
            run(db, "REPLACE INTO tasks VALUES (?, ?, ?)", params![key(id.job), id.index, value])
        }
        (Key::Event(job, seq), Some(value)) => {
            run(db, "REPLACE INTO events VALUES (?, ?, ?)", params![key(*seq), key(*job), value])
        }
        // Tasks and events are deleted only with their job.
        (Key::Task(_) | Key::Event(..), None) => Ok(()),
        (Key::Agent(name), Some(value)) => {
            run(db, "REPLACE INTO agents VALUES (?, ?)", [name, value])
        }
        (Key::Agent(name), None) => run(db, "DELETE FROM agents WHERE name = ?", [name]),
        (Key::RemovedAgent(id), Some(_)) => run(db, "REPLACE INTO removed_agents VALUES (?)", [id]),
        (Key::RemovedAgent(id), None) => run(db, "DELETE FROM removed_agents WHERE id = ?", [id]),
        (Key::Other(name), Some(value)) => {
            run(db, "REPLACE INTO others VALUES (?, ?)", [name, value])
        }
        (Key::Other(name), None) => run(db, "DELETE FROM others WHERE key = ?", [name]),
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
