//! The master's store: one SQLite file, which is either the cluster itself or a copy of what etcd has.
//!
//! Each row's `record` is JSON and is the truth. The other columns only serve queries.

mod entry;
mod error;
pub mod etcd;
mod files;
mod queries;
mod rows;
mod schema;
mod sql;

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{Connection, Transaction, params};
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Serialize, de::DeserializeOwned};

use self::{
    entry::{AUTHORITY, CREDENTIALS, Entry, Key, TOKENS},
    error::explain,
    etcd::{Checkpoint, Leadership, MAX_RECORD_BYTES},
    sql::{key, others, record, records, tasks_of},
};
pub use self::{
    error::StoreError,
    files::{check_movable, move_to_etcd, store_path},
    queries::{JobDetail, JobFilter},
};
use super::{
    authority::AuthorityRecord,
    cluster::{Change, Credentials, Head, Snapshot, StoredJob},
};
use crate::model::{Job, Time};

/// The moment of etcd's history that a copy is of.
const MARK: &str = "mark";
/// Twice what SQLite lets its log grow to between checkpoints.
const LOG_RESERVE_BYTES: u64 = 8 << 20;
/// Keeps each round of expiry short.
const JOBS_EXPIRED_AT_ONCE: u32 = 200;

const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// One connection. The engine's is the only one that writes.
pub struct Store {
    connection: Connection,
    path: PathBuf,
    /// If set, changes go to etcd first.
    leadership: Option<Leadership>,
    /// SQLite's log may hold a registry's credentials that have been deleted, also by the last master.
    must_wipe_log: bool,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        let connection = Connection::open(path).map_err(|cause| explain(path, cause))?;
        let mut store =
            Self { connection, path: path.to_owned(), leadership: None, must_wipe_log: true };
        store.with(|connection| connection.busy_timeout(LOCK_PATIENCE))?;
        schema::prepare(&mut store)?;
        Ok(store)
    }

    /// For a copy of etcd, which can fetch again what a power cut takes from it.
    pub fn open_index(path: &Path) -> Result<Self, StoreError> {
        let mut store = Self::open(path)?;
        store.with(|db| db.execute_batch("PRAGMA synchronous = NORMAL")).map(|()| store)
    }

    pub fn leading(self, leadership: Leadership) -> Self {
        Self { leadership: Some(leadership), ..self }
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

    /// Stored when it returns. Even with no changes, it fails once this master does not lead.
    pub fn commit(&mut self, changes: &[Change]) -> Result<(), StoreError> {
        self.commit_entries(&entry::entries(changes)?)
    }

    fn commit_entries(&mut self, entries: &[Entry]) -> Result<(), StoreError> {
        let largest = entries.iter().filter_map(|(_, value)| Some(value.as_ref()?.len())).max();
        self.check_size(largest.unwrap_or(0))?;
        match &mut self.leadership {
            None if entries.is_empty() => Ok(()),
            None => self.write(entries, None),
            Some(leadership) if entries.is_empty() => {
                leadership.check_lease().map_err(StoreError::Etcd)
            }
            Some(leadership) => {
                leadership.commit(entries).map_err(StoreError::Etcd)?;
                let mark = leadership.mark.clone();
                self.write(entries, Some(&mark)).map_err(|error| StoreError::Etcd(error.into()))
            }
        }
    }

    /// Whether a job that is described so could be stored, with what else its record holds.
    pub fn check_fits(&self, description: &impl Serialize) -> Result<(), StoreError> {
        match &self.leadership {
            Some(leadership) if !leadership.has_room_for_jobs() => Err(StoreError::EtcdFull),
            Some(_) => self.check_size(serde_json::to_vec(description)?.len() + (128 << 10)),
            None => Ok(()),
        }
    }

    fn check_size(&self, bytes: usize) -> Result<(), StoreError> {
        let fits = self.leadership.is_none() || bytes <= MAX_RECORD_BYTES;
        fits.then_some(()).ok_or(StoreError::TooLarge(bytes))
    }

    fn write(&mut self, entries: &[Entry], mark: Option<&Checkpoint>) -> Result<(), StoreError> {
        let mark = mark.map(|mark| entry::put(Key::Other(MARK.into()), mark)).transpose()?;
        self.must_wipe_log |= self.atomically(|db| {
            let erases = rows::erase_credentials(db, entries)?;
            entries
                .iter()
                .chain(&mark)
                .try_for_each(|entry| rows::apply(db, entry))
                .map(|()| erases)
        })?;
        self.must_wipe_log = self.must_wipe_log && self.wipe_log() != Ok(true);
        Ok(())
    }

    /// It waits only briefly for readers, and says whether it is done.
    fn wipe_log(&self) -> rusqlite::Result<bool> {
        self.connection.busy_timeout(Duration::from_millis(50))?;
        let is_busy = self
            .connection
            .query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
        self.connection.busy_timeout(LOCK_PATIENCE)?;
        Ok(!is_busy?)
    }

    fn clear(&mut self) -> Result<(), StoreError> {
        self.atomically(|db| db.execute_batch(rows::CLEAR))
    }

    fn other<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, StoreError> {
        self.with(|db| Ok(records(db, "SELECT record FROM others WHERE key = ?", [key])?.pop()))
    }

    fn mark(&mut self) -> Result<Option<Checkpoint>, StoreError> {
        self.other(MARK)
    }

    fn head_text(&mut self) -> Result<String, StoreError> {
        self.with(|db| db.query_row("SELECT record FROM head", [], |row| row.get(0)))
    }

    pub fn authority(&mut self) -> Result<Option<AuthorityRecord>, StoreError> {
        self.other(AUTHORITY)
    }

    pub fn set_authority(&mut self, record: &AuthorityRecord) -> Result<(), StoreError> {
        self.commit_entries(&[entry::put(Key::Other(AUTHORITY.into()), record)?])
    }

    /// Begins this master's term. Nothing is written to a store that cannot be read.
    pub fn begin_epoch(&mut self) -> Result<Snapshot, StoreError> {
        let mut snapshot = self.load()?;
        // By the clock if that is more, so that it grows even after a restore from a backup.
        snapshot.head.epoch = (snapshot.head.epoch + 1).max(Time::now().0.try_into().unwrap_or(0));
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
                Ok(StoredJob { spec, tasks: tasks_of(db, job.id)?, job })
            };
            let live = records(db, "SELECT record FROM jobs WHERE ended IS NULL", [])?;
            let mut removed = db.prepare("SELECT id FROM removed_agents")?;
            Ok(Snapshot {
                head: record(db, "SELECT record FROM head", [])?,
                agents: records(db, "SELECT record FROM agents", [])?,
                removed_agents: removed
                    .query_map([], |row| row.get(0))?
                    .collect::<Result<_, _>>()?,
                credentials: Credentials {
                    tokens: others(db, TOKENS)?,
                    certificates: others(db, CREDENTIALS)?,
                },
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
        let sql = "SELECT json_array(id, max(
                (SELECT seq FROM expired), coalesce((SELECT max(seq) FROM events WHERE job = id), 0)
            )) FROM jobs WHERE ended < ? ORDER BY ended LIMIT ?";
        let oldest: Vec<(u64, u64)> =
            self.with(|db| records(db, sql, params![cutoff.0, JOBS_EXPIRED_AT_ONCE]))?;
        let mark = oldest
            .iter()
            .map(|(_, seq)| seq)
            .max()
            .map(|seq| (Key::Expired, Some(seq.to_string())));
        let entries: Vec<Entry> =
            oldest.iter().map(|&(job, _)| (Key::Job(job), None)).chain(mark).collect();
        self.commit_entries(&entries).map(|()| oldest.len())
    }
}

#[cfg(test)]
mod tests;
