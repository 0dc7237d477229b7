//! The master's store: one SQLite file, `STATE-DIR/master/berth.db`.
//!
//! Each row's `record` is JSON and is the truth. The other columns only serve queries.

mod queries;
mod schema;

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{Connection, Params, Transaction, params, types::Type};
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Serialize, de::DeserializeOwned};

pub use self::queries::{JobDetail, JobFilter};
use super::cluster::{Change, Head, Snapshot, StoredJob};
use crate::model::{Job, Task, Time};

const FILE: &str = "berth.db";
/// Twice what SQLite lets its log grow to between checkpoints.
const LOG_RESERVE_BYTES: u64 = 8 << 20;
/// Keeps each round of expiry short.
const JOBS_EXPIRED_AT_ONCE: u32 = 200;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "{} has format {found}, and this version of Berth reads up to {known}\n  \
         help: install the newer version again", path.display()
    )]
    Newer { path: PathBuf, found: u32, known: u32 },
    #[error("the disk that holds {} is full\n  help: free some space there", .0.display())]
    Full(PathBuf),
    #[error("{} is damaged: {cause}\n  help: restore it from a backup", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("cannot use {}: {cause}", path.display())]
    Failed { path: PathBuf, cause: rusqlite::Error },
}

/// One connection. The engine's is the only one that writes.
pub struct Store {
    connection: Connection,
    path: PathBuf,
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        let path = dir.join(FILE);
        let connection = Connection::open(&path).map_err(|cause| explain(&path, cause))?;
        let mut store = Self { connection, path };
        store.with(|connection| connection.busy_timeout(Duration::from_secs(10)))?;
        schema::prepare(&mut store)?;
        Ok(store)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn with<T>(
        &mut self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T, StoreError> {
        work(&mut self.connection).map_err(|cause| explain(&self.path, cause))
    }

    /// Reads see one moment, and writes happen all or not at all.
    fn atomically<T>(
        &mut self,
        work: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>,
    ) -> Result<T, StoreError> {
        self.with(|connection| {
            let transaction = connection.transaction()?;
            let result = work(&transaction)?;
            transaction.commit().map(|()| result)
        })
    }

    /// On disk when it returns.
    pub fn commit(&mut self, changes: &[Change]) -> Result<(), StoreError> {
        if changes.is_empty() {
            return Ok(());
        }
        self.atomically(|db| changes.iter().try_for_each(|change| apply(db, change)))
    }

    /// Begins this master's term. Nothing is written to a store that cannot be read.
    pub fn begin_epoch(&mut self) -> Result<Snapshot, StoreError> {
        let mut snapshot = self.load()?;
        snapshot.head.epoch += 1;
        self.commit(&[Change::Head(snapshot.head.clone())])?;
        self.reserve_log();
        Ok(snapshot)
    }

    /// SQLite writes commits to its log first, and reuses that file. With room set aside there,
    /// jobs can still end and be killed for a while after something else has filled the disk.
    fn reserve_log(&self) {
        if let Ok(log) = File::options().write(true).open(self.path.with_extension("db-wal")) {
            // Without it, we only notice a full disk sooner.
            fallocate(log, FallocateFlags::KEEP_SIZE, 0, LOG_RESERVE_BYTES).ok();
        }
    }

    /// Reads what is live, and none of the history.
    pub fn load(&mut self) -> Result<Snapshot, StoreError> {
        let snapshot = self.atomically(|db| {
            let complete = |job: Job| {
                let id = [key(job.id)];
                let spec = record(db, "SELECT record FROM specs WHERE job = ?", id)?;
                Ok(StoredJob { spec, tasks: tasks_of(db, &job)?, job })
            };
            let live = records(db, "SELECT record FROM jobs WHERE ended IS NULL", [])?;
            let mut removed = db.prepare("SELECT id FROM removed_agents")?;
            Ok(Snapshot {
                head: record(db, "SELECT record FROM head", [])?,
                agents: records(db, "SELECT record FROM agents", [])?,
                removed_agents: removed
                    .query_map([], |row| row.get(0))?
                    .collect::<Result<_, _>>()?,
                jobs: live.into_iter().map(complete).collect::<rusqlite::Result<_>>()?,
            })
        })?;
        match snapshot
            .jobs
            .iter()
            .find(|stored| stored.tasks.len() != stored.job.task_count as usize)
        {
            Some(StoredJob { job, .. }) => {
                let cause = format!("tasks of job {} are missing", job.id);
                Err(StoreError::Damaged { path: self.path.clone(), cause })
            }
            None => Ok(snapshot),
        }
    }

    /// Removes some of the jobs that ended before `cutoff`, with their history, and says how many.
    pub fn expire(&mut self, cutoff: Time) -> Result<usize, StoreError> {
        self.atomically(|db| {
            let mut oldest = db.prepare_cached("SELECT id FROM jobs WHERE ended < ? ORDER BY ended LIMIT ?")?;
            let jobs = oldest.query_map(params![cutoff.0, JOBS_EXPIRED_AT_ONCE], |row| row.get(0))?;
            let jobs: Vec<i64> = jobs.collect::<Result<_, _>>()?;
 for job in &jobs {
                let mark = "UPDATE expired SET seq = max(seq, coalesce((SELECT max(seq) FROM events WHERE job = ?), 0))";
                run(db, mark, [job])?;
                run(db, "DELETE FROM events WHERE job = ?", [job])?;
                run(db, "DELETE FROM tasks WHERE job = ?", [job])?;
                run(db, "DELETE FROM jobs WHERE id = ?", [job])?;
            }
            Ok(jobs.len())
        })
    }
}

fn apply(db: &Connection, change: &Change) -> rusqlite::Result<()> {
    match change {
        Change::Head(head) => run(db, "REPLACE INTO head VALUES (0, ?)", [json(head)?]),
        Change::Job(job) => {
            let (request_id, ended) =
                (job.request_id.map(|id| id.to_string()), job.ended.map(|t| t.0));
            let row = params![
                key(job.id),
                request_id,
                job.user.name,
                job.state.to_string(),
                ended,
                json(job)?
            ];
            run(db, "REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)", row)?;
            if ended.is_some() {
                run(db, "DELETE FROM specs WHERE job = ?", [key(job.id)])?;
            }
            Ok(())
        }
        Change::Spec(job, spec) => {
            run(db, "REPLACE INTO specs VALUES (?, ?)", params![key(*job), json(spec)?])
        }
        Change::Task(task) => run(
            db,
            "REPLACE INTO tasks VALUES (?, ?, ?)",
            params![key(task.id.job), task.id.index, json(task)?],
        ),
        Change::Event(event) => run(
            db,
            "INSERT INTO events VALUES (?, ?, ?)",
            params![key(event.seq), key(event.job), json(event)?],
        ),
        Change::Agent(agent) => {
            run(db, "REPLACE INTO agents VALUES (?, ?)", params![agent.info.name, json(agent)?])
        }
        Change::AgentRemoved { name, id } => {
            run(db, "DELETE FROM agents WHERE name = ?", [name])?;
            run(db, "REPLACE INTO removed_agents VALUES (?)", [id])
        }
    }
}

/// SQLite's integers are signed. A larger number from a client then finds nothing.
fn key(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

fn json(record: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(record)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn run(db: &Connection, sql: &str, params: impl Params) -> rusqlite::Result<()> {
    db.prepare_cached(sql)?.execute(params).map(drop)
}

fn parse<T: DeserializeOwned>(row: &rusqlite::Row<'_>) -> rusqlite::Result<T> {
    serde_json::from_slice(row.get_ref(0)?.as_bytes()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}

fn records<T: DeserializeOwned>(
    db: &Connection,
    sql: &str,
    params: impl Params,
) -> rusqlite::Result<Vec<T>> {
    db.prepare_cached(sql)?.query_map(params, parse)?.collect()
}

fn record<T: DeserializeOwned>(
    db: &Connection,
    sql: &str,
    params: impl Params,
) -> rusqlite::Result<T> {
    records(db, sql, params)?.pop().ok_or(rusqlite::Error::QueryReturnedNoRows)
}

fn tasks_of(db: &Connection, job: &Job) -> rusqlite::Result<Vec<Task>> {
    records(db, "SELECT record FROM tasks WHERE job = ? ORDER BY idx", [key(job.id)])
}

fn explain(path: &Path, cause: rusqlite::Error) -> StoreError {
    use rusqlite::{Error, ErrorCode};
    let path = path.to_owned();
    match (cause.sqlite_error_code(), &cause) {
        (Some(ErrorCode::DiskFull), _) => StoreError::Full(path),
        (Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase), _)
        | (_, Error::FromSqlConversionFailure(..) | Error::QueryReturnedNoRows) => {
            StoreError::Damaged { path, cause: cause.to_string() }
        }
        _ => StoreError::Failed { path, cause },
    }
}
