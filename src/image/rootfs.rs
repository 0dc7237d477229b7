//! Safe file operations in a tree whose content an image controls. The kernel resolves every path
//! with `RESOLVE_IN_ROOT`, so no symlink and no `..` can lead out of the tree.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, Mode, OFlags, ResolveFlags},
    io::Errno,
};

/// The most symlinks to follow in one path, as in the kernel.
const MAX_LINKS: u32 = 40;

pub struct Rootfs {
    dir: OwnedFd,
    /// `NO_XDEV`, unless paths may cross into mounts inside the tree.
    mounts: ResolveFlags,
}

impl AsFd for Rootfs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }
}

impl Rootfs {
    /// Opens the tree at `path`. A path that crosses a mount point inside it fails with EXDEV.
    pub fn at(path: &Path) -> io::Result<Self> {
        let dir =
            fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { dir, mounts: ResolveFlags::NO_XDEV })
    }

    /// The same tree, in which paths may cross mount points. Those can hold the host's files, so
    /// use it only with the rights of the task's user.
    pub fn with_mounts(&self) -> io::Result<Self> {
        Ok(Self { dir: self.dir.try_clone()?, mounts: ResolveFlags::empty() })
    }

    pub fn open(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        self.resolve(path, flags, self.mounts)
    }

    pub fn resolve(&self, path: &Path, flags: OFlags, how: ResolveFlags) -> io::Result<OwnedFd> {
        let how = how | ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        loop {
            match fs::openat2(&self.dir, path, flags | OFlags::CLOEXEC, Mode::empty(), how) {
                // The kernel asks for a retry if any rename or mount on the host raced with a `..`.
                Err(Errno::AGAIN) => {}
                opened => return Ok(opened?),
            }
        }
    }

    pub fn is_dir(&self, path: impl AsRef<Path>) -> bool {
        self.open(path.as_ref(), OFlags::PATH | OFlags::DIRECTORY).is_ok()
    }

    /// Opens a directory, after creating any that is missing on the way, like `mkdir -p`. For a
    /// dangling symlink it creates the target.
    pub fn make_dirs(&self, path: &Path) -> io::Result<OwnedFd> {
        let mut links_left = MAX_LINKS;
        self.make_dirs_within(path, &mut links_left)
    }

    fn make_dirs_within(&self, path: &Path, links_left: &mut u32) -> io::Result<OwnedFd> {
        let open = |path: &Path| self.open(path, OFlags::RDONLY | OFlags::DIRECTORY);
        let is_missing = |opened: &io::Result<OwnedFd>| {
            opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        let opened = open(path);
        if !is_missing(&opened) {
            return opened;
        }
        let mut walked = PathBuf::from("/");
        let mut parent = open(&walked)?;
        for part in path {
            let next = walked.join(part);
            if is_missing(&open(&next)) {
                if let Ok(target) = fs::readlinkat(&parent, part, Vec::new()) {
                    *links_left = links_left.checked_sub(1).ok_or(Errno::LOOP)?;
                    self.make_dirs_within(
                        &walked.join(OsStr::from_bytes(target.as_bytes())),
                        links_left,
                    )?;
                } else {
                    fs::mkdirat(&parent, part, Mode::RWXU)?;
                    fs::fchmod(open(&next)?, Mode::from(0o755))?;
                }
            }
            parent = open(&next)?;
            walked = next;
        }
        Ok(parent)
    }

    /// Removes whatever is at `path`, and creates its parents. Returns the parent and the file
    /// name.
    pub fn clear_path<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let parent = path.parent().ok_or(Errno::INVAL)?;
        let name = path.file_name().ok_or(Errno::INVAL)?;
        let parent = self.make_dirs(parent)?;
        remove(parent.as_fd(), name)?;
        Ok((parent, name))
    }

    /// Replaces whatever is at `path` with a new file. A symlink there is replaced, not followed.
    pub fn write(&self, path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
        let (parent, name) = self.clear_path(path.as_ref())?;
        let mut file = create(parent.as_fd(), name)?;
        fs::fchmod(&file, Mode::from(0o644))?;
        file.write_all(bytes)
    }

    /// Opens whatever is at `path`, or else creates an empty file there.
    pub fn make_file(&self, path: &Path) -> io::Result<OwnedFd> {
        match self.open(path, OFlags::PATH) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let (parent, name) = self.clear_path(path)?;
                create(parent.as_fd(), name).map(Into::into)
            }
            opened => opened,
        }
    }

    pub fn names_in(&self, path: &Path) -> io::Result<Vec<OsString>> {
        names_in(self.open(path, OFlags::PATH | OFlags::DIRECTORY)?.as_fd())
    }

    /// Replaces whatever is at `path` with a symlink to `target`.
    pub fn link(&self, path: &Path, target: &Path) -> io::Result<()> {
        let (parent, name) = self.clear_path(path)?;
        Ok(fs::symlinkat(target, parent, name)?)
    }

    pub fn is_file(&self, path: &Path) -> bool {
        let found = self.open(path, OFlags::PATH).and_then(|file| File::from(file).metadata());
        found.is_ok_and(|found| found.is_file())
    }

    /// The names of the subdirectories of `path`. Symlinks to directories are left out.
    pub fn dirs_in(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let dir = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
        let mut names = Vec::new();
        for entry in std::fs::read_dir(path_of(dir.as_fd()))? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                names.push(entry.file_name());
            }
        }
        Ok(names)
    }

    /// The first `limit` bytes of a regular file. Any other kind of file reads as empty.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
        // Without NONBLOCK, opening a FIFO would hang.
        let file = File::from(self.open(path.as_ref(), OFlags::RDONLY | OFlags::NONBLOCK)?);
        let mut bytes = Vec::new();
        if file.metadata()?.is_file() {
            file.take(limit).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// Reads a whole file. A missing one reads as empty, and one above `limit` bytes is an error.
    pub fn read_whole(&self, path: &str, limit: u64) -> io::Result<Vec<u8>> {
        if !self.is_file(Path::new(path)) {
            return Ok(Vec::new());
        }
        let bytes = self.read(path, limit + 1)?;
        if bytes.len() as u64 > limit {
            return Err(io::Error::other(format!(
                "its {path} is larger than {} MiB\n  help: build the image without that file",
                limit >> 20
            )));
        }
        Ok(bytes)
    }
}

pub fn create(parent: BorrowedFd<'_>, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(parent, name, flags, Mode::from(0o600))?.into())
}

/// Removes a file or a whole tree, if it exists. `name` is one component, and is not followed.
pub fn remove(parent: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => std::fs::remove_dir_all(path_of(parent).join(name)),
        Err(error) => Err(error.into()),
    }
}

/// A path to an open directory, for calls that take no descriptor.
pub fn path_of(dir: BorrowedFd<'_>) -> PathBuf {
    format!("/proc/self/fd/{}", dir.as_raw_fd()).into()
}

pub fn names_in(dir: BorrowedFd<'_>) -> io::Result<Vec<OsString>> {
    std::fs::read_dir(path_of(dir))?.map(|entry| Ok(entry?.file_name())).collect()
}
