//! Opens the SQLite file, and commits changes to it and to etcd.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{Connection, Transaction, params};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    entry::{self, AUTHORITY, Entry, Key, MAX_RECORD_BYTES},
    error::{StoreError, explain},
    etcd::{Checkpoint, Leadership},
    rows, schema, snapshot,
    sql::records,
};
use crate::{
    master::{certificate_authority::AuthorityRecord, cluster::Change},
    model::Time,
};

/// In a copy of etcd, the key of the moment in etcd's history that the copy is of.
pub(super) const CHECKPOINT: &str = "mark";
/// Keeps each round of expiry short.
const JOBS_EXPIRED_AT_ONCE: u32 = 200;
/// What a job's record may grow by after its submission, with its messages and dependencies.
const STATUS_ALLOWANCE_BYTES: usize = 128 << 10;

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// Short, because the engine waits for it. The next commit tries again.
const LOG_WIPE_LOCK_TIMEOUT: Duration = Duration::from_millis(50);

/// One connection. The engine's is the only one that writes.
pub struct Store {
    pub(super) connection: Connection,
    pub(super) path: PathBuf,
    /// If set, changes go to etcd first.
    leadership: Option<Leadership>,
    /// SQLite's log may still hold a registry login that was deleted, also by an earlier master.
    must_wipe_log: bool,
}

impl Store {
    /// A store of an earlier format is upgraded only if it can be read, and is otherwise untouched.
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        Self::open_with(path, |db| snapshot::read(db).map(drop))
    }

    /// Opens a copy of etcd. It may be incomplete, and need not survive a power cut.
    pub fn open_index(path: &Path) -> Result<Self, StoreError> {
        let mut store = Self::open_with(path, |_| Ok(()))?;
        store.with(|db| db.execute_batch("PRAGMA synchronous = NORMAL"))?;
        Ok(store)
    }

    fn open_with(
        path: &Path,
        check_upgrade: fn(&Connection) -> rusqlite::Result<()>,
    ) -> Result<Self, StoreError> {
        let mut connection = Connection::open(path).map_err(|cause| explain(path, cause))?;
        connection.busy_timeout(LOCK_TIMEOUT).map_err(|cause| explain(path, cause))?;
        schema::prepare(&mut connection, path, check_upgrade)?;
        Ok(Self { connection, path: path.to_owned(), leadership: None, must_wipe_log: true })
    }

    pub fn leading(self, leadership: Leadership) -> Self {
        Self { leadership: Some(leadership), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn with<T>(
        &mut self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T, StoreError> {
        work(&mut self.connection).map_err(|cause| explain(&self.path, cause))
    }

    /// Reads see one moment, and writes happen all or not at all.
    pub(super) fn atomically<T>(
        &mut self,
        work: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>,
    ) -> Result<T, StoreError> {
        self.with(|connection| {
            let transaction = connection.transaction()?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        })
    }

    /// The changes are durable when this returns. Even with none, it fails once this master does
    /// not lead.
    pub fn commit(&mut self, changes: &[Change]) -> Result<(), StoreError> {
        self.commit_entries(&entry::entries(changes)?)
    }

    pub(super) fn commit_entries(&mut self, entries: &[Entry]) -> Result<(), StoreError> {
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
                let checkpoint = leadership.checkpoint.clone();
                // etcd has the changes and our copy does not, so this master cannot go on leading.
                self.write(entries, Some(&checkpoint)).map_err(|e| StoreError::Etcd(e.into()))
            }
        }
    }

    /// Whether etcd, if it is used, has room for a new job with this user and spec.
    pub fn check_fits(&self, job: &impl Serialize) -> Result<(), StoreError> {
        match &self.leadership {
            Some(leadership) if !leadership.has_room_for_jobs() => Err(StoreError::EtcdFull),
            Some(_) => self.check_size(serde_json::to_vec(job)?.len() + STATUS_ALLOWANCE_BYTES),
            None => Ok(()),
        }
    }

    pub(super) fn has_room_for(&self, bytes: usize) -> bool {
        self.leadership.as_ref().is_none_or(|leadership| leadership.has_room_for(bytes as u64))
    }

    fn check_size(&self, bytes: usize) -> Result<(), StoreError> {
        let fits = self.leadership.is_none() || bytes <= MAX_RECORD_BYTES;
        if fits { Ok(()) } else { Err(StoreError::TooLarge(bytes)) }
    }

    /// Writes to SQLite alone.
    pub(super) fn write(
        &mut self,
        entries: &[Entry],
        checkpoint: Option<&Checkpoint>,
    ) -> Result<(), StoreError> {
        let key = Key::Other(CHECKPOINT.into());
        let checkpoint = checkpoint.map(|checkpoint| entry::put(key, checkpoint)).transpose()?;
        self.must_wipe_log |= self.atomically(|db| {
            let mut has_erased_login = false;
            for entry in entries.iter().chain(&checkpoint) {
                has_erased_login |= rows::erases_login(db, entry)?;
                rows::apply(db, entry)?;
            }
            Ok(has_erased_login)
        })?;
        if self.must_wipe_log && self.wipe_log() == Ok(true) {
            self.must_wipe_log = false;
        }
        Ok(())
    }

    /// Returns false if a reader was in the way.
    fn wipe_log(&self) -> rusqlite::Result<bool> {
        let db = &self.connection;
        db.busy_timeout(LOG_WIPE_LOCK_TIMEOUT)?;
        let is_busy = db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |r| r.get::<_, bool>(0));
        db.busy_timeout(LOCK_TIMEOUT)?;
        Ok(!is_busy?)
    }

    pub(super) fn clear(&mut self) -> Result<(), StoreError> {
        self.atomically(|db| db.execute_batch(rows::CLEAR))
    }

    pub(super) fn other<T: DeserializeOwned>(
        &mut self,
        key: &str,
    ) -> Result<Option<T>, StoreError> {
        self.with(|db| Ok(records(db, "SELECT record FROM others WHERE key = ?", [key])?.pop()))
    }

    pub(super) fn checkpoint(&mut self) -> Result<Option<Checkpoint>, StoreError> {
        self.other(CHECKPOINT)
    }

    pub(super) fn head_text(&mut self) -> Result<String, StoreError> {
        self.with(|db| db.query_row("SELECT record FROM head", [], |row| row.get(0)))
    }

    /// Writes a consistent copy of the store at `path` to the empty file `copy`. That opens as a store of
    /// its own, also if this is a copy of etcd.
    pub fn back_up(path: &Path, copy: &Path) -> Result<(), StoreError> {
        Self::open(path)?.with(|db| db.execute("VACUUM INTO ?", [copy.to_string_lossy()]))?;
        let plain = Connection::open(copy)
            .and_then(|db| db.execute("DELETE FROM others WHERE key = ?", [CHECKPOINT]));
        plain.map(drop).map_err(|cause| explain(copy, cause))
    }

    pub fn authority(&mut self) -> Result<Option<AuthorityRecord>, StoreError> {
        self.other(AUTHORITY)
    }

    pub fn set_authority(&mut self, record: &AuthorityRecord) -> Result<(), StoreError> {
        self.commit_entries(&[entry::put(Key::Other(AUTHORITY.into()), record)?])
    }

    /// Removes some of the jobs that ended before `cutoff`, with their history, and says how many.
    /// The audit log expires in the same way.
    pub fn expire(&mut self, cutoff: Time) -> Result<usize, StoreError> {
        // Each job, with the greatest `seq` that will have expired once it is gone.
        let sql = "SELECT json_array(id, max(
                (SELECT seq FROM expired), coalesce((SELECT max(seq) FROM events WHERE job = id), 0)
            )) FROM jobs WHERE ended < ? ORDER BY ended LIMIT ?";
        let oldest: Vec<(u64, u64)> =
            self.with(|db| records(db, sql, params![cutoff.0, JOBS_EXPIRED_AT_ONCE]))?;
        let mut entries: Vec<Entry> =
            oldest.iter().map(|&(job, _)| (Key::Job(job), None)).collect();
        if let Some(seq) = oldest.iter().map(|(_, seq)| seq).max() {
            entries.push((Key::Expired, Some(seq.to_string())));
        }
        let sql = "SELECT json_quote(key) FROM others WHERE key > ? AND key < ? LIMIT ?";
        let range =
            params![entry::audit_key(Time(0)), entry::audit_key(cutoff), JOBS_EXPIRED_AT_ONCE];
        let old_audit: Vec<String> = self.with(|db| records(db, sql, range))?;
        entries.extend(old_audit.into_iter().map(|key| (Key::Other(key), None)));
        self.commit_entries(&entries)?;
        Ok(oldest.len())
    }
}
