//! Carries out a plan's mounts, in the container's own namespace.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use nix::mount::{MsFlags, mount};
use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode},
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
        fsconfig_create, fsconfig_set_string, fsmount, fsopen, mount_bind, mount_bind_recursive,
        mount_change, move_mount,
    },
};

use super::trees;
use crate::{
    containerizer::{Error, error::Context, plan::Mount},
    gpu::DeviceNode,
    os::if_present,
    sys,
};

const DEV_FOLDERS: [&str; 3] = ["pts", "shm", "mqueue"];
const DEV_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// A `/dev` that is mounted nowhere yet, and vanishes if its descriptor is dropped.
pub fn build_dev(nodes: &[DeviceNode]) -> Result<OwnedFd, Error> {
    let dev = empty_dev().context(|| "make a private /dev")?;
    for node in nodes {
        make_node(&dev, node).context(|| format!("make /dev/{}", node.name.display()))?;
    }
    Ok(dev)
}

fn empty_dev() -> io::Result<OwnedFd> {
    let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&tmpfs, "mode", "755")?;
    fsconfig_set_string(&tmpfs, "size", "1m")?;
    fsconfig_create(&tmpfs)?;
    let dev = fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NOSUID)?;
    for folder in DEV_FOLDERS {
        make_folder(&dev, Path::new(folder))?;
    }
    for (name, target) in DEV_LINKS {
        fs::symlinkat(target, &dev, name)?;
    }
    Ok(dev)
}

fn make_folder(dev: &OwnedFd, folder: &Path) -> io::Result<()> {
    match fs::mkdirat(dev, folder, Mode::empty()) {
        Ok(()) => Ok(fs::chmodat(dev, folder, Mode::from(0o755), AtFlags::empty())?),
        Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Open to everyone by its mode: the cgroup decides.
fn make_node(dev: &OwnedFd, node: &DeviceNode) -> io::Result<()> {
    let folders: Vec<&Path> =
        node.name.ancestors().skip(1).filter(|folder| *folder != Path::new("")).collect();
    folders.into_iter().rev().try_for_each(|folder| make_folder(dev, folder))?;
    let number = fs::makedev(node.major, node.minor);
    fs::mknodat(dev, &node.name, FileType::CharacterDevice, Mode::empty(), number)?;
    Ok(fs::chmodat(dev, &node.name, Mode::from(0o666), AtFlags::empty())?)
}

/// Nothing leaks out, and what the host mounts later, such as a home directory, comes in.
pub fn detach() -> Result<(), Error> {
    let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    mount_change("/", one_way).context(|| "detach the mount namespace from the host's")
}

pub fn apply(dev: OwnedFd, mounts: &[Mount]) -> Result<(), Error> {
    let attached = move_mount(&dev, "", CWD, "/dev", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH);
    attached.context(|| "mount /dev")?;
    mounts.iter().try_for_each(|mount| match mount {
        Mount::New { kind, target, options } => mount_new(kind, target, MsFlags::empty(), options)
            .context(|| format!("mount {}", target.display())),
        Mount::Bind { source, target } => mount_bind(source, target)
            .context(|| format!("mount {} on {}", source.display(), target.display())),
        Mount::ReadOnly(path) => if_present(make_read_only(path))
            .map(drop)
            .context(|| format!("make {} read-only", path.display())),
        Mount::Hide(path) => {
            if_present(hide(path)).map(drop).context(|| format!("hide {}", path.display()))
        }
    })
}

fn mount_new(kind: &str, target: &Path, flags: MsFlags, options: &str) -> io::Result<()> {
    Ok(mount(Some(kind), target, Some(kind), flags | MsFlags::MS_NOSUID, Some(options))?)
}

fn make_read_only(path: &Path) -> io::Result<()> {
    let attempt = || sys::make_tree_read_only(trees::open(path)?.as_fd());
    match attempt() {
        // Not a mount point yet.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            mount_bind_recursive(path, path)?;
            attempt()
        }
        done => done,
    }
}

fn hide(path: &Path) -> io::Result<()> {
    if path.metadata()?.is_dir() {
        mount_new("tmpfs", path, MsFlags::MS_RDONLY, "mode=755,size=4k")
    } else {
        Ok(mount_bind("/dev/null", path)?)
    }
}
