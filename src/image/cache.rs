//! Unpacked layers, which any number of processes may add to and use at once.
//!
//! ```text
//! layers/ID/      a shared lock on it means that it is in use; its time is that of its last use
//!   ID.lock       held by whoever fetches it from one source
//!   lock          held by whoever unpacks it
//!   files/        an upper directory of overlayfs
//!   whole.json    written last
//!   synced        it has reached the disk; without this it is trusted only until a reboot
//!   readers/      a mark for each user who may have it, and each repository that has sent it
//! names/ID.json   what a reference meant when one user last pulled it
//! resolutions/ID  what a reference means for one job; locked by whoever asks the registry
//! scratch/NAME/   a layer being made, a task's own changes, or rubbish; its owner locks it
//! ```
//!
//! A layer's ID is a digest of its own and those below it, since it is unpacked on top of them.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::{Defaults, digest_of, overlay::UPPER};
use crate::{
    model::{Digest, ImageSource, Time, User},
    os::{boot_id, disk},
};

pub(super) const LAYERS: &str = "layers";
pub(super) const NAMES: &str = "names";
pub(super) const RESOLUTIONS: &str = "resolutions";
pub(super) const SCRATCH: &str = "scratch";
pub(super) const SYNCED: &str = "synced";
const WHOLE: &str = "whole.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cache {
    pub dir: PathBuf,
    /// Past this, layers that are not in use are removed.
    pub max_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub source: ImageSource,
    pub user: User,
    pub digest: Digest,
    /// The base first.
    pub layers: Vec<Digest>,
    pub defaults: Defaults,
}

#[derive(Serialize, Deserialize)]
struct Whole {
    bytes: u64,
    boot_id: String,
}

/// An image whose layers stay for as long as this does.
pub struct PinnedImage {
    pub defaults: Defaults,
    pub layers: Vec<PathBuf>,
    _locks: Vec<Layer>,
}

impl Cache {
    /// Only root may enter, because layers hold setuid files and other people's secrets.
    pub fn prepare(&self) -> io::Result<()> {
        disk::make_private_dir(&self.dir).map_err(|error| {
            let (dir, help) = (self.dir.display(), "remove it, or give another --image-dir");
            io::Error::other(format!("cannot keep images in {dir}: {error}\n  help: {help}"))
        })?;
        let private = |name| disk::make_private_dir(&self.dir.join(name));
        [LAYERS, NAMES, RESOLUTIONS, SCRATCH].into_iter().try_for_each(private)
    }

    fn record_path(&self, source: &ImageSource, uid: u32) -> PathBuf {
        self.dir.join(NAMES).join(digest_of(format!("{uid} {source}")).hex()).with_extension("json")
    }

    pub(super) fn remember(&self, record: &Record) -> io::Result<()> {
        let scratch = self.scratch()?;
        let draft = scratch.path.join("record");
        fs_err::write(&draft, serde_json::to_vec(record)?)?;
        fs_err::rename(draft, self.record_path(&record.source, record.user.uid))?;
        fs_err::remove_dir(&scratch.path)
    }

    pub(super) fn has_record_since(&self, source: &ImageSource, uid: u32, since: Time) -> bool {
        let written = self.record_path(source, uid).metadata().and_then(|file| file.modified());
        written.is_ok_and(|written| written > UNIX_EPOCH + since.since(Time(0)))
    }

    /// If that user has pulled it, and all its layers are still here.
    pub fn recall(&self, source: &ImageSource, uid: u32) -> Option<PinnedImage> {
        self.hold_image(read_json(&self.record_path(source, uid))?).ok()
    }

    pub(super) fn hold_image(
        &self,
        Record { layers, defaults, .. }: Record,
    ) -> io::Result<PinnedImage> {
        // From the top down, so that a layer is always newer than those that need it.
        let locks: Vec<Layer> =
            layers.iter().rev().map(|id| self.hold(id)).collect::<Result<_, _>>()?;
        match locks.iter().all(|layer| layer.bytes().is_some()) {
            true => Ok(PinnedImage {
                defaults,
                layers: locks.iter().rev().map(Layer::files).collect(),
                _locks: locks,
            }),
            false => Err(io::Error::other("a layer is missing from the cache")),
        }
    }

    pub(super) fn layer_path(&self, id: &Digest) -> PathBuf {
        self.dir.join(LAYERS).join(id.hex())
    }

    /// The layer's place, whether it is filled or not.
    pub(super) fn hold(&self, id: &Digest) -> io::Result<Layer> {
        let path = self.layer_path(id);
        let lock = make_and_lock(&path)?;
        lock.set_modified(SystemTime::now())?;
        Ok(Layer { path, _lock: lock })
    }

    pub fn scratch(&self) -> io::Result<Scratch> {
        let path = self.dir.join(SCRATCH).join(uuid::Uuid::new_v4().to_string());
        Ok(Scratch { _lock: make_and_lock(&path)?, path })
    }

    /// Takes it away in one step. It is deleted with the rest of the rubbish.
    pub(super) fn throw_away(&self, path: &Path) -> io::Result<()> {
        fs_err::rename(path, self.dir.join(SCRATCH).join(uuid::Uuid::new_v4().to_string()))
    }
}

/// Tries again if the directory is taken away before it is locked.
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

pub(super) struct Layer {
    path: PathBuf,
    _lock: File,
}

impl Layer {
    pub fn files(&self) -> PathBuf {
        self.path.join(UPPER)
    }

    pub fn bytes(&self) -> Option<u64> {
        bytes_of_whole(&self.path)
    }

    /// To be locked by whoever fetches it from there. A slow source thus holds up no other.
    pub fn turn_to_fetch(&self, source: &str) -> io::Result<File> {
        File::create(self.path.join(digest_of(source).hex()).with_extension("lock"))
    }

    pub fn wait_for_turn_to_unpack(&self) -> io::Result<File> {
        let turn = File::create(self.path.join("lock"))?;
        turn.lock().map(|()| turn)
    }

    /// Makes what is in `scratch` this layer.
    pub fn fill(&self, cache: &Cache, scratch: &Scratch, bytes: u64) -> io::Result<()> {
        for stale in [WHOLE, SYNCED, UPPER]
            .map(|name| self.path.join(name))
            .iter()
            .filter(|path| path.exists())
        {
            cache.throw_away(stale)?;
        }
        fs_err::rename(scratch.path.join(UPPER), self.files())?;
        fs_err::write(
            self.path.join(WHOLE),
            serde_json::to_vec(&Whole { bytes, boot_id: boot_id()? })?,
        )
    }

    fn mark(&self, reader: &str) -> PathBuf {
        self.path.join("readers").join(digest_of(reader).hex())
    }

    pub fn has_reader(&self, reader: &str) -> bool {
        self.mark(reader).exists()
    }

    pub fn add_reader(&self, reader: &str) -> io::Result<()> {
        fs_err::create_dir_all(self.path.join("readers"))?;
        fs_err::write(self.mark(reader), "")
    }
}

/// `None` unless the layer in that directory can be used.
pub(super) fn bytes_of_whole(layer: &Path) -> Option<u64> {
    let whole: Whole = read_json(&layer.join(WHOLE))?;
    (layer.join(SYNCED).exists() || boot_id().ok()? == whole.boot_id.trim()).then_some(whole.bytes)
}

/// What cannot be read is as good as missing, and is pulled again.
pub(super) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

/// A directory that is rubbish once this is dropped.
pub struct Scratch {
    pub path: PathBuf,
    _lock: File,
}

/// By `rm`, which copes with a tree of any depth.
pub(super) fn delete(path: &Path) -> io::Result<()> {
    let mut rm = Command::new("rm");
    let output =
        rm.args(["-rf", "--one-file-system", "--"]).arg(path).stdin(Stdio::null()).output()?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(String::from_utf8_lossy(&output.stderr).into_owned()))
}
