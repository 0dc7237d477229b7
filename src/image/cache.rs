//! The cache of unpacked layers, which any number of processes may add to and use at once.
//!
//! ```text
//! layers/ID/      a shared lock on it means "in use"; its mtime is that of its last use
//!   ID.lock       locked while the layer is downloaded; there is one for each source
//!   lock          locked while the layer is unpacked
//!   files/        the layer's files, as an upper directory of overlayfs
//!   whole.json    written last, and marks the layer as complete
//!   synced        the layer has reached the disk; without this it is trusted only until a reboot
//!   readers/      an empty file for each user who may use it, and each repository that has sent it
//! names/ID.json   what a reference resolved to when one user last pulled it
//! resolutions/ID  what a reference resolves to for one job; locked while the registry is asked
//! scratch/NAME/   a layer being unpacked, or a task's changes; garbage once nobody has it locked
//! ```
//!
//! A layer's ID is a hash of its own digest and of those below it, since it is unpacked on top of
//! them.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::{Defaults, digest::sha256, overlay::UPPER};
use crate::{
    model::{Digest, ImageSource, Time, User},
    os::{boot_id, disk},
};

pub(super) const LAYERS: &str = "layers";
pub(super) const NAMES: &str = "names";
pub(super) const RESOLUTIONS: &str = "resolutions";
pub(super) const SCRATCH: &str = "scratch";
pub(super) const SYNCED: &str = "synced";
const COMPLETION_FILE: &str = "whole.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cache {
    pub dir: PathBuf,
    /// Above this size, layers that are not in use are evicted.
    pub max_bytes: u64,
}

/// An image that one user has pulled, as it is stored in `names/`.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub source: ImageSource,
    pub user: User,
    pub digest: Digest,
    /// The layers' IDs, with the base layer first.
    pub layers: Vec<Digest>,
    pub defaults: Defaults,
}

/// The content of `whole.json`.
#[derive(Serialize, Deserialize)]
struct Completion {
    bytes: u64,
    boot_id: String,
}

/// An image in the cache. Its layers cannot be evicted until this is dropped.
pub struct PinnedImage {
    pub defaults: Defaults,
    pub layers: Vec<PathBuf>,
    _locks: Vec<Layer>,
}

impl Cache {
    /// Makes the cache's directories. Only root may enter them, because layers contain setuid files
    /// and other users' secrets.
    pub fn prepare(&self) -> io::Result<()> {
        disk::make_private_dir(&self.dir).map_err(|error| {
            io::Error::other(format!(
                "cannot keep images in {}: {error}\n  help: remove it, or give another --image-dir",
                self.dir.display()
            ))
        })?;
        for name in [LAYERS, NAMES, RESOLUTIONS, SCRATCH] {
            disk::make_private_dir(&self.dir.join(name))?;
        }
        Ok(())
    }

    fn record_path(&self, source: &ImageSource, uid: u32) -> PathBuf {
        self.dir.join(NAMES).join(sha256(format!("{uid} {source}")).hex()).with_extension("json")
    }

    /// Replaces the record for that reference and user, atomically.
    pub(super) fn save_record(&self, record: &Record) -> io::Result<()> {
        let scratch = self.scratch()?;
        let temp_file = scratch.path.join("record");
        fs_err::write(&temp_file, serde_json::to_vec(record)?)?;
        fs_err::rename(temp_file, self.record_path(&record.source, record.user.uid))?;
        fs_err::remove_dir(&scratch.path)
    }

    pub(super) fn has_record_since(&self, source: &ImageSource, uid: u32, since: Time) -> bool {
        let written = self.record_path(source, uid).metadata().and_then(|file| file.modified());
        written.is_ok_and(|written| written > UNIX_EPOCH + since.since(Time(0)))
    }

    /// Returns the image if that user has pulled it before, and all its layers are still cached.
    pub fn find_image(&self, source: &ImageSource, uid: u32) -> Option<PinnedImage> {
        self.pin_image(read_json(&self.record_path(source, uid))?).ok()
    }

    pub(super) fn pin_image(&self, record: Record) -> io::Result<PinnedImage> {
        // Pinning sets a layer's time of last use. Go from the top down, so that a layer is always
        // evicted after those that are stacked on it.
        let top_first: Vec<Layer> =
            record.layers.iter().rev().map(|id| self.pin_layer(id)).collect::<Result<_, _>>()?;
        if top_first.iter().any(|layer| layer.bytes().is_none()) {
            return Err(io::Error::other("a layer is missing from the cache"));
        }
        let layers = top_first.iter().rev().map(Layer::files).collect();
        Ok(PinnedImage { defaults: record.defaults, layers, _locks: top_first })
    }

    pub(super) fn layer_path(&self, id: &Digest) -> PathBuf {
        self.dir.join(LAYERS).join(id.hex())
    }

    /// Locks the layer's directory against eviction, and creates it empty if it is missing.
    pub(super) fn pin_layer(&self, id: &Digest) -> io::Result<Layer> {
        let path = self.layer_path(id);
        let lock = make_and_lock(&path)?;
        lock.set_modified(SystemTime::now())?;
        Ok(Layer { path, _lock: lock })
    }

    pub fn scratch(&self) -> io::Result<Scratch> {
        let path = self.dir.join(SCRATCH).join(uuid::Uuid::new_v4().to_string());
        Ok(Scratch { _lock: make_and_lock(&path)?, path })
    }

    /// Moves `path` into `scratch/` in one atomic step. It is deleted later, as garbage.
    pub(super) fn discard(&self, path: &Path) -> io::Result<()> {
        fs_err::rename(path, self.dir.join(SCRATCH).join(uuid::Uuid::new_v4().to_string()))
    }
}

/// Takes a shared lock on the directory, which it creates if necessary. Starts again if the
/// directory is evicted before it is locked.
fn make_and_lock(path: &Path) -> io::Result<File> {
    loop {
        let dir = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                DirBuilder::new().recursive(true).mode(0o700).create(path)?;
                continue;
            }
            opened => opened?,
        };
        dir.lock_shared()?;
        let inode = dir.metadata()?.ino();
        if path.metadata().is_ok_and(|now| now.ino() == inode) {
            return Ok(dir);
        }
    }
}

/// A pinned layer's directory. The layer itself may not have been unpacked yet.
pub(super) struct Layer {
    path: PathBuf,
    _lock: File,
}

impl Layer {
    pub fn files(&self) -> PathBuf {
        self.path.join(UPPER)
    }

    /// The unpacked size. `None` unless the layer is complete.
    pub fn bytes(&self) -> Option<u64> {
        complete_layer_bytes(&self.path)
    }

    /// Opens the file to lock while downloading the layer from `source`. Each source has its own,
    /// so a slow one does not delay a pull from another.
    pub fn open_download_lock(&self, source: &str) -> io::Result<File> {
        File::create(self.path.join(sha256(source).hex()).with_extension("lock"))
    }

    /// Waits until no other process is unpacking this layer. Dropping the file releases the lock.
    pub fn lock_for_unpacking(&self) -> io::Result<File> {
        let lock = File::create(self.path.join("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    /// Moves the files that were unpacked in `scratch` into place, and marks the layer complete.
    pub fn commit(&self, cache: &Cache, scratch: &Scratch, bytes: u64) -> io::Result<()> {
        for name in [COMPLETION_FILE, SYNCED, UPPER] {
            let stale = self.path.join(name);
            if stale.exists() {
                cache.discard(&stale)?;
            }
        }
        fs_err::rename(scratch.path.join(UPPER), self.files())?;
        fs_err::write(
            self.path.join(COMPLETION_FILE),
            serde_json::to_vec(&Completion { bytes, boot_id: boot_id()? })?,
        )
    }

    fn reader_marker(&self, reader: &str) -> PathBuf {
        self.path.join("readers").join(sha256(reader).hex())
    }

    pub fn has_reader(&self, reader: &str) -> bool {
        self.reader_marker(reader).exists()
    }

    pub fn add_reader(&self, reader: &str) -> io::Result<()> {
        fs_err::create_dir_all(self.path.join("readers"))?;
        fs_err::write(self.reader_marker(reader), "")
    }
}

/// The size of the layer in that directory. `None` if it is incomplete, or was not synced before
/// the last reboot.
pub(super) fn complete_layer_bytes(layer: &Path) -> Option<u64> {
    let completion: Completion = read_json(&layer.join(COMPLETION_FILE))?;
    let is_intact = layer.join(SYNCED).exists() || boot_id().ok()? == completion.boot_id.trim();
    is_intact.then_some(completion.bytes)
}

/// A file that cannot be read counts as missing, so its image is pulled again.
pub(super) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

/// A temporary directory in the cache. It becomes garbage when this is dropped.
pub struct Scratch {
    pub path: PathBuf,
    _lock: File,
}
