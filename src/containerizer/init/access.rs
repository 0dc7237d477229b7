//! Lets the task's user work in an image that was made for root, or for a user of its own. Only the
//! task's copy of the image changes, and nobody else runs there.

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
    image::Root,
    model::User,
};

/// overlayfs copies each directory that changes owner, and a package cache may have 50,000.
const MAX_GIVEN_DIRS: usize = 1000;
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH"];
const READ_DIR: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub fn grant(root: &Root, image: &ImageRoot, plan: &Plan) -> Result<(), Error> {
    let user = &plan.process.user;
    let own = [image.home.as_path(), plan.process.workdir.as_path()];
    for dir in own {
        if !root.is_dir(dir) || (user.uid != 0 && dir.parent().is_some()) {
            give(root, dir, user).context(|| format!("make {} in the image", dir.display()))?;
        }
    }
    // Root is not held back by modes.
    if user.uid == 0 {
        return Ok(());
    }
    give_homes(root, homes(root, image, plan), user)
        .context(|| "give the image's home directories to the user")?;

    let mut needed: Vec<PathBuf> = own.map(Path::to_owned).into();
    needed.extend(plan.volumes.iter().map(|volume| volume.target.as_path().to_owned()));
    needed.extend(plan.process.command.first().map(|program| own[1].join(program.as_path())));
    for variable in SEARCH_PATHS.into_iter().chain(["HOME"]) {
        needed.extend(plan.process.folders_in(variable));
    }
    let mut seen = BTreeSet::from([id_of(root).context(|| "look at the image's root")?]);
    for path in needed {
        make_reachable(root, &path, &mut seen)
            .context(|| format!("let the user reach {} in the image", path.display()))?;
    }
    Ok(())
}

/// Makes it if it is missing.
pub fn give(root: &Root, dir: &Path, user: &User) -> io::Result<()> {
    let dir = root.make_dirs(dir)?;
    let uid = Uid::from_raw_unchecked(user.uid);
    let gid = Gid::from_raw_unchecked(user.gid);
    fs::fchown(&dir, Some(uid), Some(gid))?;
    // Red Hat's `/root` has the mode 0550.
    add_mode(&dir, Mode::RWXU)
}

/// The user's own comes first.
fn homes(root: &Root, image: &ImageRoot, plan: &Plan) -> Vec<PathBuf> {
    let others = root.dirs_in(Path::new("/home")).unwrap_or_default();
    let others = others.iter().map(|name| Path::new("/home").join(name));
    let all = plan.process.folders_in("HOME").chain([image.home.clone(), "/root".into()]);
    let mut homes = Vec::new();
    for home in all.chain(others).take(MAX_GIVEN_DIRS) {
        if home.parent().is_some() && !homes.contains(&home) && root.is_dir(&home) {
            homes.push(home);
        }
    }
    homes
}

/// Gives each home, the directories in it, and all beneath the hidden ones, which is where programs
/// keep their caches and settings. It goes by depth, so that the limit leaves out only the deepest.
fn give_homes(root: &Root, homes: Vec<PathBuf>, user: &User) -> io::Result<()> {
    let mut queue: VecDeque<(PathBuf, usize)> = homes.into_iter().map(|home| (home, 0)).collect();
    for given in 0..MAX_GIVEN_DIRS {
        let Some((dir, depth)) = queue.pop_front() else { break };
        // Its path may be too long to open, in which case the task cannot name it either.
        if !root.is_dir(&dir) {
            continue;
        }
        give(root, &dir, user)?;
        let is_hidden = dir.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
        if (depth != 1 || is_hidden) && given + queue.len() < MAX_GIVEN_DIRS {
            let mut names = root.dirs_in(&dir)?;
            names.sort();
            queue.extend(names.iter().map(|name| (dir.join(name), depth + 1)));
        }
    }
    Ok(())
}

/// Lets everyone enter each directory on the way to `path`, and above where a link on it leads.
/// `seen` holds those that are done, and the root, at which each climb ends.
fn make_reachable(root: &Root, path: &Path, seen: &mut BTreeSet<(u64, u64)>) -> io::Result<()> {
    for step in path.ancestors() {
        let Ok(mut dir) = root.open(step, READ_DIR) else { continue };
        while seen.insert(id_of(&dir)?) {
            add_mode(&dir, Mode::from(0o555))?;
            dir = fs::openat(&dir, "..", READ_DIR, Mode::empty())?;
        }
    }
    Ok(())
}

fn id_of(dir: impl AsFd) -> io::Result<(u64, u64)> {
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
