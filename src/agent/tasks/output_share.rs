//! Keeps one user from filling the disk: their stored output may take no more than is still free.
//! Past that their own oldest output goes, and then their tasks' new output is dropped.
//!
//! This blocks.

use std::{
    collections::BTreeMap,
    io, mem,
    path::{Path, PathBuf},
};

use crate::{
    agent::storage::{AttemptDir, AttemptRecord, Storage},
    model::AttemptId,
    os::{disk, if_present},
    spool,
};

#[derive(Default)]
pub struct OutputShares {
    /// Those of the ended attempts, which no longer change.
    sizes: BTreeMap<AttemptId, Option<Stored>>,
    /// While at least this much is free, nobody can be over their share.
    safe_free_bytes: Option<u64>,
}

#[derive(Clone, Copy)]
struct Stored {
    uid: u32,
    bytes: u64,
}

impl OutputShares {
    /// `remove` is given the ended attempts of a user who is over, and says whether it removed one.
    pub fn enforce(
        &mut self,
        storage: &Storage,
        mut remove: impl FnMut(&Path) -> bool,
    ) -> io::Result<()> {
        let mut free = disk::free_bytes(storage.root())?;
        if self.safe_free_bytes.is_some_and(|safe| free > safe) {
            return Ok(());
        }
        let measure = |kind, id| Some((storage.dir(kind, id), measure(&storage.dir(kind, id))?));
        let live = storage.attempts_in(AttemptDir::Live)?.into_iter();
        let live: Vec<(PathBuf, Stored)> =
            live.filter_map(|id| measure(AttemptDir::Live, id)).collect();
        let known = mem::take(&mut self.sizes);
        for id in storage.attempts_in(AttemptDir::Ended)? {
            let size =
                known.get(&id).copied().unwrap_or_else(|| Some(measure(AttemptDir::Ended, id)?.1));
            self.sizes.insert(id, size);
        }
        let mut totals: BTreeMap<u32, u64> = BTreeMap::new();
        for Stored { uid, bytes } in
            live.iter().map(|(_, stored)| stored).chain(self.sizes.values().flatten())
        {
            *totals.entry(*uid).or_default() += bytes;
        }

        let ended = self
            .sizes
            .iter()
            .filter_map(|(id, stored)| Some((storage.dir(AttemptDir::Ended, *id), (*stored)?)));
        let mut surplus: Vec<_> = ended.filter(|(_, stored)| totals[&stored.uid] > free).collect();
        surplus.sort_by_cached_key(|(dir, _)| dir.metadata().and_then(|dir| dir.modified()).ok());
        for (dir, Stored { uid, bytes }) in surplus {
            if totals[&uid] > free && remove(&dir) {
                totals.entry(uid).and_modify(|total| *total -= bytes);
                free += bytes;
            }
        }
        for (dir, Stored { uid, .. }) in &live {
            let mark = dir.join(spool::OVER_SHARE);
            // The attempt may have ended meanwhile.
            if_present(if totals[uid] > free {
                std::fs::write(mark, "")
            } else {
                std::fs::remove_file(mark)
            })?;
        }
        // Each byte that a user adds is also one less that is free.
        let largest = totals.into_values().max().unwrap_or(0);
        self.safe_free_bytes = (largest <= free).then(|| free.midpoint(largest));
        Ok(())
    }
}

/// `None` for an attempt whose user is not known.
fn measure(dir: &Path) -> Option<Stored> {
    let record: AttemptRecord =
        serde_json::from_slice(&std::fs::read(dir.join(spool::RECORD)).ok()?).ok()?;
    let sizes =
        std::fs::read_dir(dir).ok()?.flatten().filter_map(|file| Some(file.metadata().ok()?.len()));
    Some(Stored { uid: record.report.user.uid, bytes: sizes.sum() })
}
