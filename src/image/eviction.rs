//! Lists the cache, evicts the least recently used layers, and deletes garbage.

use std::{
    fs::File,
    io,
    os::fd::AsFd,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::{
    Cache,
    cache::{LAYERS, NAMES, RESOLUTIONS, Record, SCRATCH, SYNCED, complete_layer_bytes, read_json},
};
use crate::os::{disk, if_present};

/// After this long a job's resolution is deleted, and its next task asks the registry again. The
/// age is by the file's mtime, since it must outlast any process.
const RESOLUTION_LIFETIME: Duration = Duration::from_hours(24);

/// One cached image, for `berth images`.
pub struct Listed {
    pub record: Record,
    pub bytes: u64,
    pub used: SystemTime,
    pub is_in_use: bool,
}

impl Cache {
    fn entries(&self, dir: &str) -> io::Result<Vec<PathBuf>> {
        let entries = if_present(fs_err::read_dir(self.dir.join(dir)))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.path())).collect()
    }

    pub fn bytes(&self) -> io::Result<u64> {
        Ok(self.entries(LAYERS)?.iter().filter_map(|layer| complete_layer_bytes(layer)).sum())
    }

    pub fn list(&self) -> io::Result<Vec<Listed>> {
        Ok(self.entries(NAMES)?.iter().filter_map(|path| self.describe(path)).collect())
    }

    fn describe(&self, path: &Path) -> Option<Listed> {
        let record: Record = read_json(path)?;
        let layers: Vec<PathBuf> = record.layers.iter().map(|id| self.layer_path(id)).collect();
        Some(Listed {
            bytes: layers.iter().map(|layer| complete_layer_bytes(layer)).sum::<Option<u64>>()?,
            used: modified(layers.last().map_or(path, PathBuf::as_path))?,
            is_in_use: layers.last().is_some_and(|top| try_lock_exclusive(top).is_none()),
            record,
        })
    }

    /// Deletes garbage. Evicts unused layers while the cache is too large or the disk is nearly
    /// full.
    pub fn collect_garbage(&self) -> io::Result<()> {
        self.remove_old_resolutions()?;
        self.evict_to(self.max_bytes)?;
        self.evict_until(|| disk::has_room_for_old_output(&self.dir))?;
        Ok(())
    }

    fn remove_old_resolutions(&self) -> io::Result<()> {
        for path in self.entries(RESOLUTIONS)? {
            let age = modified(&path).and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age > RESOLUTION_LIFETIME) {
                if_present(fs_err::remove_file(path))?;
            }
        }
        Ok(())
    }

    /// Fails unless the disk has room for `bytes` more, after evicting unused layers if necessary.
    pub(super) fn ensure_room(&self, bytes: u64) -> io::Result<()> {
        const FULL: &str = "the disk that holds the host's images is full\n  \
         help: free some space there, or give the agent another --image-dir";
        let has_room = || disk::has_room_for_file(&self.dir, bytes);
        if !has_room() && !self.evict_until(has_room)? {
            return Err(io::Error::new(io::ErrorKind::StorageFull, FULL));
        }
        Ok(())
    }

    /// Evicts one layer after another until `has_room`. Returns false if there are too few.
    fn evict_until(&self, has_room: impl Fn() -> bool) -> io::Result<bool> {
        self.delete_garbage()?;
        while !has_room() && self.evict_to(self.bytes()?.saturating_sub(1))? > 0 {
            self.delete_garbage()?;
        }
        Ok(has_room())
    }

    /// Evicts unused layers, the least recently used first, until at most `max_bytes` are left.
    /// Returns the bytes that will be free once the garbage is deleted.
    pub fn evict_to(&self, max_bytes: u64) -> io::Result<u64> {
        let mut layers: Vec<_> = self
            .entries(LAYERS)?
            .into_iter()
            .map(|path| (modified(&path), complete_layer_bytes(&path), path))
            .collect();
        layers.sort_unstable();
        let total: u64 = layers.iter().filter_map(|(_, bytes, _)| *bytes).sum();
        let mut freed = 0;
        for (_, bytes, path) in layers {
            let is_incomplete = bytes.is_none();
            if !is_incomplete && total - freed <= max_bytes && max_bytes != 0 {
                continue;
            }
            let Some(_lock) = try_lock_exclusive(&path) else { continue };
            // Another process may have completed or evicted the layer before we locked it.
            if complete_layer_bytes(&path) == bytes && self.discard(&path).is_ok() {
                freed += bytes.unwrap_or(0);
            }
        }
        self.remove_dangling_records()?;
        Ok(freed)
    }

    /// Removes each record that cannot be read, or whose layers are not all there.
    fn remove_dangling_records(&self) -> io::Result<()> {
        let has_layers =
            |record: Record| record.layers.iter().all(|id| self.layer_path(id).exists());
        for path in self.entries(NAMES)? {
            if !read_json(&path).is_some_and(has_layers) {
                // Another process may have removed it already.
                std::fs::remove_file(path).ok();
            }
        }
        Ok(())
    }

    /// Deletes each directory in `scratch/` that no process has locked.
    pub fn delete_garbage(&self) -> io::Result<()> {
        for path in self.entries(SCRATCH)? {
            if let Some(_lock) = try_lock_exclusive(&path)
                && let Err(error) = disk::remove_tree(&path)
            {
                tracing::warn!("cannot remove {}: {error}", path.display());
            }
        }
        Ok(())
    }

    /// Flushes new layers to disk and marks them, so they are trusted after a reboot. No launch
    /// waits for this.
    pub fn sync(&self) -> io::Result<()> {
        let is_new =
            |layer: &PathBuf| !layer.join(SYNCED).exists() && complete_layer_bytes(layer).is_some();
        let open = |layer: PathBuf| File::open(layer).ok();
        // The mark goes through a descriptor, so it misses a layer that is replaced during the
        // sync.
        let layers: Vec<File> =
            self.entries(LAYERS)?.into_iter().filter(is_new).filter_map(open).take(256).collect();
        if let Some(any_layer) = layers.first() {
            rustix::fs::syncfs(any_layer)?;
        }
        for layer in layers {
            // This fails if the layer has been deleted, and then no mark is needed.
            super::rootfs::create(layer.as_fd(), SYNCED.as_ref()).ok();
        }
        Ok(())
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}

/// Takes an exclusive lock on a layer or scratch directory. `None` if it is in use, or gone.
fn try_lock_exclusive(path: &Path) -> Option<File> {
    let file = File::open(path).ok()?;
    file.try_lock().ok()?;
    let is_still_there = file.metadata().ok()?.ino() == path.metadata().ok()?.ino();
    is_still_there.then_some(file)
}
