//! What goes into a snapshot: which of a work tree's files are copied, and which are linked.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use rustix::fs::{Access, access};

use super::git;
use crate::{cli::output::print::say, os::if_present};

/// Each costs a round trip on a network file system, and an inode of the user's quota.
const MAX_ENTRIES: usize = 100_000;
/// An ignored file up to this size is copied, since a job that writes to a link changes the original.
const MAX_IGNORED_COPY_BYTES: u64 = 8 << 20;
/// Files that only make git keep a folder, such as `data/` or `checkpoints/`.
const PLACEHOLDERS: [&str; 3] = [".gitignore", ".gitkeep", ".keep"];
/// The snapshot has its own of these. Its Python must not share compiled code with edited sources.
const NEVER_LINKED: [&str; 2] = [".git", "__pycache__"];

enum Entry {
    Folder,
    File { bytes: u64 },
    Link { target: PathBuf },
}

pub struct Contents {
    work_tree: PathBuf,
    /// By their paths in the work tree, so a folder comes before what is in it.
    entries: BTreeMap<PathBuf, Entry>,
    /// The entries that git ignores, and that are files or lead to one.
    ignored_files: BTreeSet<PathBuf>,
}

impl Contents {
    /// `workdir` is relative to `work_tree`, and is a folder of the snapshot even if git ignores it.
    /// `store`, where the snapshots are, is left out.
    pub fn of(work_tree: &Path, workdir: &Path, store: &Path) -> Result<Self> {
        let listed = listed_files(work_tree, store)?;
        let is_placeholder = |path: &&PathBuf| PLACEHOLDERS.iter().any(|name| path.ends_with(name));
        let parents = listed.iter().filter(|path| !is_placeholder(path)).filter_map(|p| p.parent());
        let folders: BTreeSet<&Path> = parents.chain([workdir]).flat_map(Path::ancestors).collect();

        // This walks what is there, and follows no link, since git's list may be out of date.
        let mut entries = BTreeMap::new();
        let mut ignored_files = BTreeSet::new();
        let mut unread = vec![PathBuf::new()];
        while let Some(folder) = unread.pop() {
            for found in fs_err::read_dir(work_tree.join(&folder))? {
                let found = found?;
                let path = folder.join(found.file_name());
                let kind = found.file_type()?;
                let entry = if kind.is_dir() && folders.contains(&*path) {
                    unread.push(path.clone());
                    Entry::Folder
                } else if kind.is_file() && listed.contains(&path) {
                    Entry::File { bytes: found.metadata()?.len() }
                } else if kind.is_symlink() && listed.contains(&path) {
                    let target = fs_err::read_link(found.path())?;
                    let base = work_tree.join(&folder);
                    let is_outside = leaves_tree(&folder, &target);
                    Entry::Link { target: if is_outside { base.join(target) } else { target } }
                } else if found.path() == store || NEVER_LINKED.iter().any(|n| path.ends_with(n)) {
                    continue;
                } else {
                    ignored_files.extend(found.path().is_file().then(|| path.clone()));
                    // The work tree may itself be a snapshot, whose links can expire before ours.
                    let target = found.path().read_link().ok().filter(|to| to.is_absolute());
                    Entry::Link { target: target.unwrap_or_else(|| found.path()) }
                };
                entries.insert(path, entry);
                ensure!(
                    entries.len() <= MAX_ENTRIES,
                    "it would have more than {MAX_ENTRIES} files and links, reached in {}\n  \
                     help: keep data in a folder that git ignores as a whole, which takes one link",
                    work_tree.join(&folder).display()
                );
            }
        }
        Ok(Self { work_tree: work_tree.to_owned(), entries, ignored_files })
    }

    /// Fails if the files that git lists take more. Any room that is left goes to ignored files.
    pub fn fit_into(&mut self, max_bytes: u64) -> Result<()> {
        let mut by_top_level: BTreeMap<Component<'_>, u64> = BTreeMap::new();
        for (path, entry) in &self.entries {
            if let (Some(top), Entry::File { bytes }) = (path.components().next(), entry) {
                let sum = by_top_level.entry(top).or_default();
                *sum = sum.saturating_add(*bytes);
            }
        }
        let total = by_top_level.values().copied().fold(0, u64::saturating_add);
        let largest = by_top_level.into_iter().max_by_key(|(_, bytes)| *bytes);
        if let Some((name, bytes)) = largest.filter(|_| total > max_bytes) {
            bail!(
                "its files take {}, and the limit is {}; `{}` alone takes {}\n  help: have git \
                 ignore data, which is then linked and not copied, or raise BERTH_SNAPSHOT_LIMIT",
                size(total),
                size(max_bytes),
                name.as_os_str().display(),
                size(bytes),
            );
        }
        self.copy_small_ignored_files(max_bytes.saturating_sub(total));
        Ok(())
    }

    fn copy_small_ignored_files(&mut self, mut room: u64) {
        let size_if_small = |path: &Path| {
            let original = self.work_tree.join(path);
            access(&original, Access::READ_OK).ok()?;
            let found = original.symlink_metadata().ok().filter(|found| found.is_file())?;
            Some(found.len()).filter(|&bytes| bytes <= MAX_IGNORED_COPY_BYTES)
        };
        let smallest_first: BTreeSet<(u64, &PathBuf)> = self
            .ignored_files
            .iter()
            .filter_map(|path| Some((size_if_small(path)?, path)))
            .collect();
        for (bytes, path) in smallest_first {
            let Some(left) = room.checked_sub(bytes) else { break };
            room = left;
            self.entries.insert(path.clone(), Entry::File { bytes });
        }
    }

    pub fn warn_of_linked_files(&self) {
        let is_linked =
            |path: &&PathBuf| matches!(self.entries.get(*path), Some(Entry::Link { .. }));
        let mut linked = self.ignored_files.iter().filter(is_linked);
        let Some(first) = linked.next().map(|path| path.display()) else { return };
        match linked.count() {
            0 => say(format_args!(
                "warning: {first} is linked, not copied, so writing to it changes the original"
            )),
            more => say(format_args!(
                "warning: {first} and {more} more are linked, not copied, so writing to them \
                 changes the originals"
            )),
        }
    }

    /// Whether the snapshot has its own version of this file or folder of the work tree.
    pub fn copies(&self, original: &Path) -> bool {
        original.strip_prefix(&self.work_tree).is_ok_and(|path| {
            path.as_os_str().is_empty()
                || matches!(self.entries.get(path), Some(Entry::Folder | Entry::File { .. }))
        })
    }

    pub fn write_to(&self, copy: &Path) -> Result<()> {
        for (path, entry) in &self.entries {
            let to = copy.join(path);
            match entry {
                Entry::Folder => fs_err::create_dir(to)?,
                // An editor's swap file may be gone by now.
                Entry::File { .. } if self.ignored_files.contains(path) => {
                    if_present(copy_file(&self.work_tree.join(path), &to))?;
                }
                Entry::File { .. } => copy_file(&self.work_tree.join(path), &to)?,
                Entry::Link { target } => fs_err::os::unix::fs::symlink(target, to)?,
            }
        }
        Ok(())
    }
}

/// What git lists in `work_tree`, and in each submodule or other repository within it.
fn listed_files(work_tree: &Path, store: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut listed = BTreeSet::new();
    let mut repositories = vec![PathBuf::new()];
    while let Some(repository) = repositories.pop() {
        for name in git::files(&work_tree.join(&repository))? {
            let path = repository.join(name);
            let original = work_tree.join(&path);
            if original.starts_with(store) || path == repository {
                continue;
            } else if original.join(".git").exists() && !original.is_symlink() {
                repositories.push(path);
            } else {
                listed.insert(path);
            }
        }
    }
    Ok(listed)
}

/// Whether a relative link in `folder` climbs out of the work tree, and so would break in a copy.
fn leaves_tree(folder: &Path, target: &Path) -> bool {
    let step = |depth: usize, part| match part {
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        _ => Some(depth),
    };
    target.components().try_fold(folder.components().count(), step).is_none()
}

/// Keeps the time of the last change, so that `make` rebuilds nothing, and drops set-id bits.
fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    let original = fs_err::metadata(from)?;
    fs_err::copy(from, to)?;
    fs::set_permissions(to, Permissions::from_mode(original.permissions().mode() & 0o777))?;
    File::open(to)?.set_modified(original.modified()?)
}

fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{}K", bytes.div_ceil(1 << 10)),
        _ => format!("{}M", bytes.div_ceil(1 << 20)),
    }
}
