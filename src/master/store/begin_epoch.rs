//! What a master does with the store when it begins to lead.

use std::fs::File;

use rustix::fs::{FallocateFlags, fallocate};

use super::{
    Store, StoreError,
    entry::{self, Key},
    etcd, snapshot, upgrade,
};
use crate::{master::cluster::Snapshot, model::Time};

/// Twice what SQLite lets its log grow to between checkpoints.
const LOG_RESERVE_BYTES: u64 = 8 << 20;

impl Store {
    /// Begins this master's term, and upgrades what an earlier version stored. Nothing is written to
    /// a store that cannot be read.
    pub fn begin_epoch(&mut self) -> Result<Snapshot, StoreError> {
        let mut snapshot = self.load()?;
        // The clock's value is used if it is greater, so that the epoch grows even after a restore
        // from a backup.
        let by_clock = Time::now().0.try_into().unwrap_or(0);
        snapshot.head.epoch = (snapshot.head.epoch + 1).max(by_clock);
        let old_jobs = upgrade::jobs_to_split(self, &snapshot.jobs)?;
        // The format is raised before any record of that format is written.
        let format = entry::put(Key::Format, &etcd::FORMAT)?;
        self.commit_entries(&[format, entry::put(Key::Head, &snapshot.head)?])?;
        upgrade::split_jobs(self, &old_jobs)?;
        upgrade::fill_ledger(self, &mut snapshot.ledger)?;
        self.reserve_log();
        Ok(snapshot)
    }

    /// Reads what is live, and none of the history.
    pub fn load(&mut self) -> Result<Snapshot, StoreError> {
        self.atomically(|db| snapshot::read(db))
    }

    /// SQLite writes commits to its log first, and reuses that file. With room set aside there,
    /// jobs can still end and be killed for a while after something else has filled the disk.
    fn reserve_log(&self) {
        if let Ok(log) = File::options().write(true).open(self.path.with_extension("db-wal")) {
            // If this fails, a full disk only has its effect sooner.
            fallocate(log, FallocateFlags::KEEP_SIZE, 0, LOG_RESERVE_BYTES).ok();
        }
    }
}
