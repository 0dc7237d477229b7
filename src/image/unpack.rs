//! Applies one layer's archive to the tree of the layers below it.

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
    Root, about, invalid,
    root::{create, names_in, path_of, remove},
    sparse::Sparse,
    stream::{BUFFER_BYTES, Position, Stream},
};
use crate::model::OsText;

/// Each entry counts as a whole number of these, and as at least one.
const BLOCK_BYTES: u64 = 4096;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Others are the host's business, or overlayfs's.
const KEPT_ATTRIBUTES: [&[u8]; 3] = [b"user.", b"security.capability", b"system.posix_acl_"];

pub struct Unpacker<'a> {
    /// An overlay of the layers below.
    pub tree: Root,
    /// Its upper directory, which has what this layer has made so far.
    pub own: Root,
    /// Is told of all bytes before they are written, and may refuse them.
    pub charge: &'a mut dyn FnMut(u64) -> io::Result<()>,
}

impl Unpacker<'_> {
    pub fn apply(&mut self, blob: impl Read) -> io::Result<()> {
        let position = Position::default();
        let mut archive = tar::Archive::new(Stream::new(blob, &position)?);
        let (mut parent, mut buffer): (Option<Parent>, _) = (None, vec![0; BUFFER_BYTES]);
        for entry in archive.entries()? {
            let mut entry = entry?;
            position.enter_content();
            let path = confined(&entry.path()?);
            let sparse = Sparse::read(&mut entry).map_err(about(shown(&path)))?;
            let real_name = sparse.as_ref().and_then(|sparse| sparse.name.as_deref());
            let path = real_name.map_or(path, confined);
            // Each part of a sparse file may begin and end within a block.
            let parts = sparse.as_ref().map_or(0, |sparse| sparse.parts().len() as u64);
            let blocks = entry.size().div_ceil(BLOCK_BYTES).max(1) + 2 * parts;
            (self.charge)(blocks.saturating_mul(BLOCK_BYTES))?;
            if let Some((dir, name)) = path.parent().zip(path.file_name())
                && entry.header().entry_type() != EntryType::XGlobalHeader
            {
                let mut place = || {
                    parent.take_if(|parent| parent.path != dir).map_or(Ok(()), Parent::leave)?;
                    let parent = match &mut parent {
                        Some(parent) => parent,
                        none => {
                            if !self.tree.is_dir(dir) {
                                (self.charge)(dir.components().count() as u64 * BLOCK_BYTES)?;
                            }
                            none.insert(Parent::enter(&self.tree, dir)?)
                        }
                    };
                    self.place(parent, name, &mut entry, sparse.as_ref(), &mut buffer)
                };
                place().map_err(about(shown(&path)))?;
            }
            io::copy(&mut entry, &mut io::sink())?;
            position.leave_content();
        }
        parent.map_or(Ok(()), Parent::leave)
    }

    fn place(
        &mut self,
        parent: &Parent,
        name: &OsStr,
        entry: &mut Entry<'_, impl Read>,
        sparse: Option<&Sparse>,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let (dir, kind) = (parent.dir.as_fd(), entry.header().entry_type());
        if name.as_bytes() == OPAQUE {
            return self.remove_inherited(&parent.path, names_in(dir)?);
        } else if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT) {
            return match hidden {
                b"" | b"." | b".." => Err(invalid("it is a whiteout of nothing")),
                _ => self.remove_inherited(&parent.path, vec![OsStr::from_bytes(hidden).into()]),
            };
        }
        let stays = kind.is_dir() && is_dir(dir, name);
        if !stays {
            remove(dir, name)?;
        }
        let target = || {
            Ok::<_, io::Error>(
                entry.link_name()?.ok_or_else(|| invalid("it is a link to nothing"))?.into_owned(),
            )
        };
        match kind {
            EntryType::Directory if stays => clear_attributes(&path_of(dir).join(name))?,
            EntryType::Directory => fs::mkdirat(dir, name, Mode::from(0o700))?,
            EntryType::Symlink => fs::symlinkat(target()?, dir, name)?,
            EntryType::Fifo => fs::mknodat(dir, name, FileType::Fifo, Mode::empty(), 0)?,
            EntryType::Link => {
                let target = confined(&target()?);
                let (its_dir, its_name) =
                    target.parent().zip(target.file_name()).ok_or(Errno::ISDIR)?;
                let its_dir = self.tree.open(its_dir, OFlags::PATH | OFlags::DIRECTORY)?;
                if !self.is_own(&target) {
                    // overlayfs first copies it from the layer below.
                    let stat = fs::statat(&its_dir, its_name, AtFlags::SYMLINK_NOFOLLOW)?;
                    (self.charge)(stat.st_size.unsigned_abs())?;
                }
                return Ok(fs::linkat(its_dir, its_name, dir, name, AtFlags::empty())?);
            }
            // A task's devices are Berth's to give.
            EntryType::Char | EntryType::Block => return Ok(()),
            _ if let Some(sparse) = sparse => sparse.write(entry, &mut create(dir, name)?)?,
            _ => {
                let mut file = create(dir, name)?;
                while let length @ 1.. = entry.read(buffer)? {
                    io::Write::write_all(&mut file, &buffer[..length])?;
                }
            }
        }
        describe(dir, name, entry)
    }

    fn is_own(&self, path: &Path) -> bool {
        self.own.resolve(path, OFlags::PATH | OFlags::NOFOLLOW, ResolveFlags::NO_SYMLINKS).is_ok()
    }

    /// A whiteout hides only what lower layers have, wherever in its archive it comes.
    fn remove_inherited(&self, dir: &Path, names: Vec<OsString>) -> io::Result<()> {
        let mut left = vec![(dir.to_owned(), Some(names))];
        while let Some((path, names)) = left.pop() {
            let parent = Parent::enter(&self.tree, &path)?;
            let dir = parent.dir.as_fd();
            for name in names.map_or_else(|| names_in(dir), Ok)? {
                let child = path.join(&name);
                if !self.is_own(&child) {
                    remove(dir, &name)?;
                } else if is_dir(dir, &name) {
                    left.push((child, None));
                }
            }
            parent.leave()?;
        }
        Ok(())
    }
}

/// A directory that entries are being put in, which must not change its time.
struct Parent {
    path: PathBuf,
    dir: OwnedFd,
    modified: Timespec,
}

impl Parent {
    fn enter(tree: &Root, path: &Path) -> io::Result<Self> {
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

/// In this order, since a change of owner clears setuid bits and capabilities.
fn describe(dir: BorrowedFd<'_>, name: &OsStr, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
    let header = entry.header();
    let id = |id: u64| {
        u32::try_from(id)
            .ok()
            .filter(|&id| id != u32::MAX)
            .ok_or_else(|| invalid("its owner's id is too large"))
    };
    let (uid, gid) = (Uid::from_raw(id(header.uid()?)?), Gid::from_raw(id(header.gid()?)?));
    fs::chownat(dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if !header.entry_type().is_symlink() {
        fs::chmodat(dir, name, Mode::from(header.mode()? & 0o7777), AtFlags::empty())?;
    }
    let time = Timespec { tv_sec: header.mtime()?.try_into().unwrap_or_default(), tv_nsec: 0 };
    // Our reader cannot parse a value with a newline in it, and that attribute is left out.
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        if let Some(key) =
            extension.key_bytes().strip_prefix(b"SCHILY.xattr.").filter(|key| is_kept(key))
        {
            match fs::lsetxattr(
                path_of(dir).join(name),
                key,
                extension.value_bytes(),
                XattrFlags::empty(),
            ) {
                // Not on this file system, or not on that kind of file.
                Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
                Err(error) => return Err(error.into()),
            }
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
    let mut kept = names[..length].split(|&byte| byte == 0).filter(|name| is_kept(name));
    Ok(kept.try_for_each(|name| fs::lremovexattr(path, name))?)
}

fn is_dir(parent: BorrowedFd<'_>, name: &OsStr) -> bool {
    let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
    stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory)
}

fn shown(path: &Path) -> OsText {
    OsText(path.as_os_str().as_bytes().into())
}

/// Absolute, and with no `.` or `..` left.
pub fn confined(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::from("/"), |mut path, part| {
        match part {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => drop(path.pop()),
            _ => {}
        }
        path
    })
}
