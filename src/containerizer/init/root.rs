//! Puts together the files that a task sees: the host's or an image's, and its volumes.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
    mount::{UnmountFlags, unmount},
    process,
};

use super::{access, command, driver, furnishing, mounts, trees};
use crate::{
    containerizer::{Channel, Error, Plan, error::Context},
    image::{Root, overlay},
    model::{User, Volume},
    os::accounts::{as_user, open_as_user},
};

pub fn build(plan: &Plan, dev: OwnedFd, channel: &Channel) -> Result<(), Error> {
    mounts::detach()?;
    let Some(image) = &plan.image else {
        mounts::apply(dev, &plan.mounts)?;
        return mount_volumes(plan, |target, _| {
            let opened = open_as_user(&plan.process.user, target, OFlags::PATH)?;
            unless_root(opened, trees::open(Path::new("/"))?)
        });
    };
    // First, since the layers are among what is hidden.
    let root = overlay::mount(&image.layers, &image.scratch).and_then(|path| Root::at(&path));
    let (root, user) = (root.context(|| "mount the image")?, &plan.process.user);
    furnishing::furnish(&root, image, user)?;
    access::grant(&root, image, plan)?;
    if let Some(found) = &plan.driver {
        driver::inject(&root, found, &plan.process)
            .context(|| "give the image the host's NVIDIA driver")?;
    }
    mounts::apply(dev, &plan.mounts)?;
    for folder in ["/proc", "/dev", "/sys"] {
        carry_over(&root, Path::new(folder)).context(|| format!("mount {folder} in the image"))?;
    }
    mount_volumes(plan, |target, is_dir| {
        unless_root(make_target(&root, user, target, is_dir)?, &root)
    })?;
    process::umask(Mode::from(plan.process.umask));
    let appending = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE;
    command::send_output_file(&plan.process, channel, |path| open_as_user(user, path, appending))?;
    enter(&root).context(|| "make the image the root")
}

/// A link of the image's in its place is not followed.
fn carry_over(root: &Root, folder: &Path) -> io::Result<()> {
    if root.resolve(folder, OFlags::PATH | OFlags::DIRECTORY, ResolveFlags::NO_SYMLINKS).is_err() {
        root.make_room(folder)?;
    }
    trees::attach(trees::copy(trees::open(folder)?, false)?, root.make_dirs(folder)?)
}

/// All sources are opened before any target covers one.
fn mount_volumes(
    plan: &Plan,
    open_target: impl Fn(&Path, bool) -> io::Result<OwnedFd>,
) -> Result<(), Error> {
    let copy = |Volume { source, is_read_only, .. }: &Volume| {
        let opened = open_as_user(&plan.process.user, source.as_path(), OFlags::PATH);
        opened
            .and_then(|opened| trees::copy(opened, *is_read_only))
            .context(|| format!("open the volume {source}"))
    };
    let copies: Vec<OwnedFd> = plan.volumes.iter().map(copy).collect::<Result<_, _>>()?;
    plan.volumes.iter().zip(copies).try_for_each(|(Volume { source, target, .. }, tree)| {
        let attach = || {
            let (is_a_dir, opened) =
                is_dir(&tree).and_then(|kind| Ok((kind, open_target(target.as_path(), kind)?)))?;
            if is_dir(&opened)? != is_a_dir {
                return Err(io::Error::other("one is a directory, and the other is not"));
            }
            trees::attach(tree, opened)
        };
        attach().context(|| format!("mount {source} on {target}"))
    })
}

fn make_target(root: &Root, user: &User, target: &Path, is_dir: bool) -> io::Result<OwnedFd> {
    let make = |root: &Root| if is_dir { root.make_dirs(target) } else { root.make_file(target) };
    let missing: Vec<&Path> = target.ancestors().skip(1).filter(|dir| !root.is_dir(dir)).collect();
    match make(root) {
        // It is within another volume.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::XDEV) => {
            as_user(user, || make(&root.with_mounts()?))
        }
        // A volume at `~/.cache/models` leaves `~/.cache` the user's.
        made => made.and_then(|made| {
            missing.iter().try_for_each(|dir| access::give(root, dir, user)).map(|()| made)
        }),
    }
}

fn is_dir(file: &OwnedFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fs::fstat(file)?.st_mode).is_dir())
}

fn unless_root(target: OwnedFd, root: impl AsFd) -> io::Result<OwnedFd> {
    let (one, other) = (fs::fstat(&target)?, fs::fstat(root)?);
    match (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino) {
        true => Err(io::Error::other("a volume cannot replace the root")),
        false => Ok(target),
    }
}

/// The old root ends up on top of the new one, and is taken off.
fn enter(root: &Root) -> io::Result<()> {
    process::fchdir(root)?;
    process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(process::chdir("/")?)
}
