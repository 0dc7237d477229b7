//! Unpacks one layer's tar archive on top of the layers below it, and applies its whiteouts.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{
        self, AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid,
        XattrFlags,
    },
    io::Errno,
};
use tar::{Entry, EntryType};

use super::{
    Rootfs,
    error::{invalid, with_context},
    layer_stream::{BUFFER_BYTES, LayerStream, Position},
    rootfs::{create, names_in, path_of, remove},
    sparse::Sparse,
};
use crate::model::OsText;

/// An entry's disk usage is estimated as a whole number of these blocks, and at least one.
const BLOCK_BYTES: u64 = 4096;
/// The entry `.wh.NAME` deletes `NAME` from the lower layers.
const WHITEOUT_PREFIX: &[u8] = b".wh.";
/// This entry deletes everything that the lower layers have in its directory.
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";
/// The prefixes of the extended attributes that are unpacked. Others, such as `trusted.overlay.*`
/// and SELinux labels, belong to overlayfs or to the host.
const KEPT_ATTRIBUTES: [&[u8]; 3] = [b"user.", b"security.capability", b"system.posix_acl_"];

pub struct Unpacker<'a> {
    /// An overlay of the layers below, into which entries are unpacked.
    pub merged: Rootfs,
    /// The overlay's upper directory, which has what this layer has added so far.
    pub upper: Rootfs,
    /// Called with a number of bytes before they are written. It fails if there is no room.
    pub reserve: &'a mut dyn FnMut(u64) -> io::Result<()>,
}

impl Unpacker<'_> {
    pub fn apply(&mut self, blob: impl Read) -> io::Result<()> {
        let position = Position::default();
        let mut archive = tar::Archive::new(LayerStream::new(blob, &position)?);
        // Entries of one directory usually come together, so the last one's parent stays open.
        let mut open_parent: Option<Parent> = None;
        let mut buffer = vec![0; BUFFER_BYTES];
        for entry in archive.entries()? {
            let mut entry = entry?;
            position.enter_content();
            let path = normalize_path(&entry.path()?);
            let sparse = Sparse::read(&mut entry).map_err(with_context(printable_path(&path)))?;
            let real_name = sparse.as_ref().and_then(|sparse| sparse.name.as_deref());
            let path = real_name.map_or(path, normalize_path);
            // Each part of a sparse file may begin and end within a block.
            let parts = sparse.as_ref().map_or(0, |sparse| sparse.parts().len() as u64);
            let blocks = entry.size().div_ceil(BLOCK_BYTES).max(1) + 2 * parts;
            (self.reserve)(blocks.saturating_mul(BLOCK_BYTES))?;
            if let Some((dir, name)) = path.parent().zip(path.file_name())
                && entry.header().entry_type() != EntryType::XGlobalHeader
            {
                let parent = self
                    .switch_parent(open_parent, dir)
                    .map_err(with_context(printable_path(&path)))?;
                self.unpack_entry(&parent, name, &mut entry, sparse.as_ref(), &mut buffer)
                    .map_err(with_context(printable_path(&path)))?;
                open_parent = Some(parent);
            }
            io::copy(&mut entry, &mut io::sink())?;
            position.leave_content();
        }
        open_parent.map_or(Ok(()), Parent::leave)
    }

    /// Returns `current` if that is `dir`. Otherwise leaves it, and opens or creates `dir`.
    fn switch_parent(&mut self, current: Option<Parent>, dir: &Path) -> io::Result<Parent> {
        if let Some(current) = current {
            if current.path == dir {
                return Ok(current);
            }
            current.leave()?;
        }
        if !self.merged.is_dir(dir) {
            (self.reserve)(dir.components().count() as u64 * BLOCK_BYTES)?;
        }
        Parent::enter(&self.merged, dir)
    }

    fn unpack_entry(
        &mut self,
        parent: &Parent,
        name: &OsStr,
        entry: &mut Entry<'_, impl Read>,
        sparse: Option<&Sparse>,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let dir = parent.dir.as_fd();
        let kind = entry.header().entry_type();
        if name.as_bytes() == OPAQUE_WHITEOUT {
            return self.remove_inherited(&parent.path, names_in(dir)?);
        } else if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            return match hidden {
                b"" | b"." | b".." => Err(invalid("it is a whiteout of nothing")),
                _ => self.remove_inherited(&parent.path, vec![OsStr::from_bytes(hidden).into()]),
            };
        }
        // A directory merges with an existing one. Anything else replaces what is there.
        let merges = kind.is_dir() && is_dir(dir, name);
        if !merges {
            remove(dir, name)?;
        }
        match kind {
            EntryType::Directory if merges => clear_attributes(&path_of(dir).join(name))?,
            EntryType::Directory => fs::mkdirat(dir, name, Mode::from(0o700))?,
            EntryType::Symlink => fs::symlinkat(link_target(entry)?, dir, name)?,
            EntryType::Fifo => fs::mknodat(dir, name, FileType::Fifo, Mode::empty(), 0)?,
            // A hard link shares its target's metadata.
            EntryType::Link => {
                return self.hard_link(&normalize_path(&link_target(entry)?), dir, name);
            }
            // Device nodes are skipped: a task has only those that Berth gives it.
            EntryType::Char | EntryType::Block => return Ok(()),
            _ if let Some(sparse) = sparse => sparse.write(entry, &mut create(dir, name)?)?,
            _ => {
                let mut file = create(dir, name)?;
                while let length @ 1.. = entry.read(buffer)? {
                    io::Write::write_all(&mut file, &buffer[..length])?;
                }
            }
        }
        set_metadata(dir, name, entry)
    }

    fn hard_link(&mut self, target: &Path, dir: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
        let target_dir = target.parent().ok_or(Errno::ISDIR)?;
        let target_name = target.file_name().ok_or(Errno::ISDIR)?;
        let target_dir = self.merged.open(target_dir, OFlags::PATH | OFlags::DIRECTORY)?;
        if !self.is_in_this_layer(target) {
            // overlayfs first copies the target up from its layer, which takes space.
            let stat = fs::statat(&target_dir, target_name, AtFlags::SYMLINK_NOFOLLOW)?;
            (self.reserve)(stat.st_size.unsigned_abs())?;
        }
        Ok(fs::linkat(target_dir, target_name, dir, name, AtFlags::empty())?)
    }

    fn is_in_this_layer(&self, path: &Path) -> bool {
        self.upper.resolve(path, OFlags::PATH | OFlags::NOFOLLOW, ResolveFlags::NO_SYMLINKS).is_ok()
    }

    /// Removes what the lower layers have at `names` in `dir`. What this layer has added stays,
    /// since a whiteout applies only to lower layers, wherever in the archive it comes.
    fn remove_inherited(&self, dir: &Path, names: Vec<OsString>) -> io::Result<()> {
        // Each directory to visit, with the names to remove there. `None` means all of them.
        let mut unvisited = vec![(dir.to_owned(), Some(names))];
        while let Some((path, names)) = unvisited.pop() {
            let parent = Parent::enter(&self.merged, &path)?;
            let dir = parent.dir.as_fd();
            for name in names.map_or_else(|| names_in(dir), Ok)? {
                let child = path.join(&name);
                if !self.is_in_this_layer(&child) {
                    remove(dir, &name)?;
                } else if is_dir(dir, &name) {
                    unvisited.push((child, None));
                }
            }
            parent.leave()?;
        }
        Ok(())
    }
}

/// An open directory whose entries are being changed. `leave` restores its modification time.
struct Parent {
    path: PathBuf,
    dir: OwnedFd,
    modified: Timespec,
}

impl Parent {
    fn enter(tree: &Rootfs, path: &Path) -> io::Result<Self> {
        let dir = tree.make_dirs(path)?;
        let stat = fs::fstat(&dir)?;
        Ok(Self {
            path: path.to_owned(),
            dir,
            modified: Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ },
        })
    }

    fn leave(self) -> io::Result<()> {
        Ok(fs::futimens(
            self.dir,
            &Timestamps { last_access: self.modified, last_modification: self.modified },
        )?)
    }
}

fn link_target(entry: &Entry<'_, impl Read>) -> io::Result<PathBuf> {
    let target = entry.link_name()?.ok_or_else(|| invalid("it is a link to nothing"))?;
    Ok(target.into_owned())
}

/// Sets the owner, the mode, extended attributes and times. The owner comes first, because changing
/// it clears setuid bits and file capabilities.
fn set_metadata(
    dir: BorrowedFd<'_>,
    name: &OsStr,
    entry: &mut Entry<'_, impl Read>,
) -> io::Result<()> {
    let header = entry.header();
    // To `chown`, an id of `u32::MAX` means "leave it unchanged".
    let valid_id = |id: u64| match u32::try_from(id) {
        Ok(id) if id != u32::MAX => Ok(id),
        _ => Err(invalid("its owner's id is too large")),
    };
    let uid = Uid::from_raw(valid_id(header.uid()?)?);
    let gid = Gid::from_raw(valid_id(header.gid()?)?);
    fs::chownat(dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if !header.entry_type().is_symlink() {
        fs::chmodat(dir, name, Mode::from(header.mode()? & 0o7777), AtFlags::empty())?;
    }
    let time = Timespec { tv_sec: header.mtime()?.try_into().unwrap_or_default(), tv_nsec: 0 };
    // The tar reader cannot parse a value with a newline in it, so such an attribute is skipped.
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let Some(key) = extension.key_bytes().strip_prefix(b"SCHILY.xattr.") else { continue };
        if !is_kept(key) {
            continue;
        }
        let path = path_of(dir).join(name);
        match fs::lsetxattr(path, key, extension.value_bytes(), XattrFlags::empty()) {
            // The file system, or that kind of file, may not support the attribute.
            Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn is_kept(attribute: &[u8]) -> bool {
    KEPT_ATTRIBUTES.iter().any(|prefix| attribute.starts_with(prefix))
}

fn clear_attributes(path: &Path) -> io::Result<()> {
    let mut names = vec![0; fs::llistxattr_query(path).unwrap_or(0)];
    let length = fs::llistxattr(path, &mut names[..]).unwrap_or(0);
    for name in names[..length].split(|&byte| byte == 0).filter(|name| is_kept(name)) {
        fs::lremovexattr(path, name)?;
    }
    Ok(())
}

fn is_dir(parent: BorrowedFd<'_>, name: &OsStr) -> bool {
    let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
    stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory)
}

fn printable_path(path: &Path) -> OsText {
    OsText(path.as_os_str().as_bytes().into())
}

/// Makes an archive's path absolute, and resolves `.` and `..` as text. `..` stops at the root.
pub fn normalize_path(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => normalized.push(name),
            Component::ParentDir => {
                normalized.pop();
            }
            _ => {}
        }
    }
    normalized
}
