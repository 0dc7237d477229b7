//! Changes owners and modes so that the task's user can work in an image that was built for root or
//! for another user. Only the task's private copy of the image changes.

use std::{
    collections::{BTreeSet, VecDeque},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::fs::{self, Gid, Mode, OFlags, Uid};

use crate::{
    containerizer::{Error, Plan, error::Context, plan::ImageRoot},
    image::Rootfs,
    model::User,
};

/// The most directories to chown. overlayfs copies up each, and a package cache may have 50,000.
const MAX_CHOWNED_DIRS: usize = 1000;
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH"];
const READ_DIR: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Makes the user the owner of the home and working directories, and lets them reach the command,
/// the volumes and each directory on a search path.
pub fn grant(root: &Rootfs, image: &ImageRoot, plan: &Plan) -> Result<(), Error> {
    let user = &plan.process.user;
    let workdir = plan.process.spec.workdir.as_path();
    let user_dirs = [image.home.as_path(), workdir];
    for dir in user_dirs {
        // The image's `/` keeps its owner.
        if !root.is_dir(dir) || (user.uid != 0 && dir.parent().is_some()) {
            chown_dir(root, dir, user)
                .context(|| format!("make {} in the image", dir.display()))?;
        }
    }
    // File modes do not restrict root.
    if user.uid == 0 {
        return Ok(());
    }
    chown_homes(root, homes(root, image, plan), user)
        .context(|| "give the image's home directories to the user")?;

    let mut needed: Vec<PathBuf> = user_dirs.map(Path::to_owned).into();
    needed.extend(plan.volumes.iter().map(|volume| volume.target.as_path().to_owned()));
    needed.extend(plan.process.spec.command.first().map(|program| workdir.join(program.as_path())));
    for variable in SEARCH_PATHS.into_iter().chain(["HOME"]) {
        needed.extend(plan.process.dirs_in(variable));
    }
    let mut seen = BTreeSet::from([inode_of(root).context(|| "look at the image's root")?]);
    for path in needed {
        make_reachable(root, &path, &mut seen)
            .context(|| format!("let the user reach {} in the image", path.display()))?;
    }
    Ok(())
}

/// Makes `user` the owner of `dir`, with full access. Creates the directory if it is missing.
pub fn chown_dir(root: &Rootfs, dir: &Path, user: &User) -> io::Result<()> {
    let dir = root.make_dirs(dir)?;
    let uid = Uid::from_raw_unchecked(user.uid);
    let gid = Gid::from_raw_unchecked(user.gid);
    fs::fchown(&dir, Some(uid), Some(gid))?;
    // Red Hat's `/root` has the mode 0550.
    add_mode(&dir, Mode::RWXU)
}

/// The image's home directories, with the user's own first.
fn homes(root: &Rootfs, image: &ImageRoot, plan: &Plan) -> Vec<PathBuf> {
    let others = root.dirs_in(Path::new("/home")).unwrap_or_default();
    let others = others.iter().map(|name| Path::new("/home").join(name));
    let all = plan.process.dirs_in("HOME").chain([image.home.clone(), "/root".into()]);
    let mut homes = Vec::new();
    for home in all.chain(others).take(MAX_CHOWNED_DIRS) {
        if home.parent().is_some() && !homes.contains(&home) && root.is_dir(&home) {
            homes.push(home);
        }
    }
    homes
}

/// Chowns each home, the directories directly in it, and everything beneath the hidden ones, where
/// programs keep caches and settings. The walk is breadth-first, so the limit omits only the
/// deepest.
fn chown_homes(root: &Rootfs, homes: Vec<PathBuf>, user: &User) -> io::Result<()> {
    let mut queue: VecDeque<(PathBuf, usize)> = homes.into_iter().map(|home| (home, 0)).collect();
    for done in 0..MAX_CHOWNED_DIRS {
        let Some((dir, depth)) = queue.pop_front() else { break };
        // Skip a path that is too long to open: the task cannot use it either.
        if !root.is_dir(&dir) {
            continue;
        }
        chown_dir(root, &dir, user)?;
        let is_hidden = dir.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
        if (depth != 1 || is_hidden) && done + queue.len() < MAX_CHOWNED_DIRS {
            let mut names = root.dirs_in(&dir)?;
            names.sort();
            queue.extend(names.iter().map(|name| (dir.join(name), depth + 1)));
        }
    }
    Ok(())
}

/// Makes each directory on the way to `path` readable and searchable by all, including the real
/// parents of any that is a symlink's target. `seen` has the directories that are done. It starts
/// with the root, so that each walk up through `..` stops there.
fn make_reachable(root: &Rootfs, path: &Path, seen: &mut BTreeSet<(u64, u64)>) -> io::Result<()> {
    for step in path.ancestors() {
        let Ok(mut dir) = root.open(step, READ_DIR) else { continue };
        while seen.insert(inode_of(&dir)?) {
            add_mode(&dir, Mode::from(0o555))?;
            dir = fs::openat(&dir, "..", READ_DIR, Mode::empty())?;
        }
    }
    Ok(())
}

fn inode_of(dir: impl AsFd) -> io::Result<(u64, u64)> {
    let stat = fs::fstat(dir)?;
    Ok((stat.st_dev, stat.st_ino))
}

fn add_mode(dir: &OwnedFd, wanted: Mode) -> io::Result<()> {
    let mode = Mode::from_raw_mode(fs::fstat(dir)?.st_mode);
    if !mode.contains(wanted) {
        fs::fchmod(dir, mode | wanted)?;
    }
    Ok(())
}
