//! Builds the file system that a task sees: the host's files or an image's, with its volumes.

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

use super::{bind_mounts, command, driver, image_permissions, mounts, rootfs_setup};
use crate::{
    containerizer::{Channel, Error, Plan, error::Context},
    image::{Rootfs, overlay},
    model::{User, Volume},
    os::accounts::{as_user, open_as_user},
};

pub fn build(plan: &Plan, dev: OwnedFd, channel: &Channel) -> Result<(), Error> {
    mounts::stop_propagation_to_host()?;
    let user = &plan.process.user;
    let Some(image) = &plan.image else {
        mounts::apply(dev, &plan.mounts)?;
        return mount_volumes(plan, |target, _| {
            let opened = open_as_user(user, target, OFlags::PATH)?;
            reject_root(opened, bind_mounts::open(Path::new("/"))?)
        });
    };
    // The image is mounted before the plan's mounts, which hide the directory of its layers.
    let root = overlay::mount(&image.layers, &image.scratch)
        .and_then(|path| Rootfs::at(&path))
        .context(|| "mount the image")?;
    rootfs_setup::add_system_files(&root, image, user)?;
    image_permissions::grant(&root, image, plan)?;
    if let Some(host_driver) = &plan.driver {
        driver::inject(&root, host_driver, &plan.process)
            .context(|| "give the image the host's NVIDIA driver")?;
    }
    mounts::apply(dev, &plan.mounts)?;
    for dir in ["/proc", "/dev", "/sys"] {
        bind_into_image(&root, Path::new(dir)).context(|| format!("mount {dir} in the image"))?;
    }
    mount_volumes(plan, |target, is_dir| {
        reject_root(make_target(&root, user, target, is_dir)?, &root)
    })?;
    process::umask(Mode::from(plan.process.spec.umask));
    let appending = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE;
    let open = |path: &Path| open_as_user(user, path, appending);
    let make_dirs = |dir: &Path| as_user(user, || std::fs::create_dir_all(dir));
    command::send_output_files(&plan.process, channel, open, make_dirs)?;
    pivot_into(&root).context(|| "make the image the root")
}

/// Mounts our `dir` at the same path in the image. A symlink there is replaced, not followed.
fn bind_into_image(root: &Rootfs, dir: &Path) -> io::Result<()> {
    if root.resolve(dir, OFlags::PATH | OFlags::DIRECTORY, ResolveFlags::NO_SYMLINKS).is_err() {
        root.clear_path(dir)?;
    }
    let tree = bind_mounts::clone_tree(bind_mounts::open(dir)?, false)?;
    bind_mounts::attach(tree, root.make_dirs(dir)?)
}

/// `open_target` gets a volume's target path, and whether its source is a directory.
fn mount_volumes(
    plan: &Plan,
    open_target: impl Fn(&Path, bool) -> io::Result<OwnedFd>,
) -> Result<(), Error> {
    // Open every source first, because one volume's target may cover another's source.
    let mut sources = Vec::new();
    for Volume { source, is_read_only, .. } in &plan.volumes {
        let tree = open_as_user(&plan.process.user, source.as_path(), OFlags::PATH)
            .and_then(|opened| bind_mounts::clone_tree(opened, *is_read_only))
            .context(|| format!("open the volume {source}"))?;
        sources.push(tree);
    }
    for (Volume { source, target, .. }, tree) in plan.volumes.iter().zip(sources) {
        let attach = || {
            let source_is_dir = is_dir(&tree)?;
            let opened = open_target(target.as_path(), source_is_dir)?;
            if is_dir(&opened)? != source_is_dir {
                return Err(io::Error::other("one is a directory, and the other is not"));
            }
            bind_mounts::attach(tree, opened)
        };
        attach().context(|| format!("mount {source} on {target}"))?;
    }
    Ok(())
}

/// Opens a volume's mount point in the image, and creates it if it is missing.
fn make_target(root: &Rootfs, user: &User, target: &Path, is_dir: bool) -> io::Result<OwnedFd> {
    let make = |root: &Rootfs| if is_dir { root.make_dirs(target) } else { root.make_file(target) };
    let missing: Vec<&Path> = target.ancestors().skip(1).filter(|dir| !root.is_dir(dir)).collect();
    match make(root) {
        // The target is inside another volume, so among the host's files: use the user's rights.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::XDEV) => {
            as_user(user, || make(&root.with_mounts()?))
        }
        Err(error) => Err(error),
        Ok(opened) => {
            // The user owns the new parents: a volume at `~/.cache/models` leaves `~/.cache`
            // writable.
            for dir in missing {
                image_permissions::chown_dir(root, dir, user)?;
            }
            Ok(opened)
        }
    }
}

fn is_dir(file: &OwnedFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fs::fstat(file)?.st_mode).is_dir())
}

/// Returns `target`, unless it is the root directory.
fn reject_root(target: OwnedFd, root: impl AsFd) -> io::Result<OwnedFd> {
    let target_stat = fs::fstat(&target)?;
    let root_stat = fs::fstat(root)?;
    if target_stat.st_dev == root_stat.st_dev && target_stat.st_ino == root_stat.st_ino {
        return Err(io::Error::other("a volume cannot replace the root"));
    }
    Ok(target)
}

/// `pivot_root(".", ".")` stacks the old root on top of the new one, from where it is unmounted.
fn pivot_into(root: &Rootfs) -> io::Result<()> {
    process::fchdir(root)?;
    process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(process::chdir("/")?)
}
