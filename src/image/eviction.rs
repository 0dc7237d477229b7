//! Keeps the cache within its size, and says what it holds.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::{
    Cache,
    cache::{
        LAYERS, NAMES, RESOLUTIONS, Record, SCRATCH, SYNCED, bytes_of_whole, delete, read_json,
    },
};
use crate::os::{disk, if_present};

/// A job that still starts tasks after this long asks the registry once more.
const RESOLUTION_LIFETIME: Duration = Duration::from_hours(24);

pub struct Listed {
    pub record: Record,
    pub bytes: u64,
    pub used: SystemTime,
    pub is_in_use: bool,
}

impl Cache {
    fn entries(&self, folder: &str) -> io::Result<Vec<PathBuf>> {
        let entries = if_present(fs_err::read_dir(self.dir.join(folder)))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.path())).collect()
    }

    pub fn bytes(&self) -> io::Result<u64> {
        Ok(self.entries(LAYERS)?.iter().filter_map(|layer| bytes_of_whole(layer)).sum())
    }

    pub fn list(&self) -> io::Result<Vec<Listed>> {
        Ok(self.entries(NAMES)?.iter().filter_map(|path| self.describe(path)).collect())
    }

    fn describe(&self, path: &Path) -> Option<Listed> {
        let record: Record = read_json(path)?;
        let layers: Vec<PathBuf> = record.layers.iter().map(|id| self.layer_path(id)).collect();
        Some(Listed {
            bytes: layers.iter().map(|layer| bytes_of_whole(layer)).sum::<Option<u64>>()?,
            used: modified(layers.last().map_or(path, PathBuf::as_path))?,
            is_in_use: layers.last().is_some_and(|top| seize(top).is_none()),
            record,
        })
    }

    /// Removes rubbish, and what is past the cache's size or in the way on a full disk.
    pub fn tidy(&self) -> io::Result<()> {
        self.remove_old_resolutions()?;
        self.evict_to(self.max_bytes)?;
        self.evict_until(|| disk::has_room_for_old_output(&self.dir)).map(drop)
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

    /// Unused layers make way, if need be.
    pub(super) fn ensure_room(&self, bytes: u64) -> io::Result<()> {
        const FULL: &str = "the disk that holds the host's images is full\n  \
         help: free some space there, or give the agent another --image-dir";
        let has_room = || disk::has_room_for_image(&self.dir, bytes);
        if !has_room() && !self.evict_until(has_room)? {
            return Err(io::Error::new(io::ErrorKind::StorageFull, FULL));
        }
        Ok(())
    }

    /// Says whether there was enough to remove.
    fn evict_until(&self, has_room: impl Fn() -> bool) -> io::Result<bool> {
        self.delete_rubbish()?;
        while !has_room() && self.evict_to(self.bytes()?.saturating_sub(1))? > 0 {
            self.delete_rubbish()?;
        }
        Ok(has_room())
    }

    /// Throws away unused layers, the longest unused first, and gives the bytes that this will free.
    pub fn evict_to(&self, most_bytes: u64) -> io::Result<u64> {
        let mut layers: Vec<_> = self
            .entries(LAYERS)?
            .into_iter()
            .map(|path| (modified(&path), bytes_of_whole(&path), path))
            .collect();
        layers.sort_unstable();
        let (total, mut freed) = (layers.iter().filter_map(|layer| layer.1).sum::<u64>(), 0);
        for (_, bytes, path) in layers {
            if (bytes.is_none() || total - freed > most_bytes || most_bytes == 0)
                && let Some(_lock) = seize(&path)
                // Otherwise it has been filled or taken away meanwhile.
                && bytes_of_whole(&path) == bytes
                && self.throw_away(&path).is_ok()
            {
                freed += bytes.unwrap_or(0);
            }
        }
        let has_layers =
            |record: Record| record.layers.iter().all(|id| self.layer_path(id).exists());
        for path in
            self.entries(NAMES)?.iter().filter(|path| !read_json(path).is_some_and(has_layers))
        {
            // Another process may be doing the same.
            std::fs::remove_file(path).ok();
        }
        Ok(freed)
    }

    pub fn delete_rubbish(&self) -> io::Result<()> {
        self.entries(SCRATCH)?
            .iter()
            .try_for_each(|path| seize(path).map_or(Ok(()), |_lock| delete(path)))
    }

    /// Lets new layers outlast a reboot. No launch waits for this.
    pub fn sync(&self) -> io::Result<()> {
        let is_new =
            |layer: &PathBuf| !layer.join(SYNCED).exists() && bytes_of_whole(layer).is_some();
        let open = |layer: PathBuf| File::open(layer).ok();
        // By descriptor, so that a layer which is made anew meanwhile is not marked.
        let layers: Vec<File> =
            self.entries(LAYERS)?.into_iter().filter(is_new).filter_map(open).take(256).collect();
        layers.first().map_or(Ok(()), rustix::fs::syncfs)?;
        for layer in layers {
            // It fails if the layer has been deleted, which is as good.
            super::root::create(std::os::fd::AsFd::as_fd(&layer), SYNCED.as_ref()).ok();
        }
        Ok(())
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}

/// `None` if it is in use, or gone.
fn seize(path: &Path) -> Option<File> {
    use std::os::unix::fs::MetadataExt;
    let file = File::open(path).ok().filter(|file| file.try_lock().is_ok())?;
    (file.metadata().ok()?.ino() == path.metadata().ok()?.ino()).then_some(file)
}
