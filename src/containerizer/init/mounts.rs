//! Builds the private `/dev`, and performs a plan's mounts in the container's mount namespace.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use nix::mount::{MsFlags, mount};
use rustix::{
    fs::{self, CWD, FileType, Mode},
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
        fsconfig_create, fsconfig_set_string, fsmount, fsopen, mount_bind, mount_bind_recursive,
        mount_change, move_mount,
    },
};

use super::bind_mounts;
use crate::{
    containerizer::{Error, error::Context, plan::Mount},
    gpu::DeviceNode,
    os::if_present,
    sys,
};

const DEV_DIRS: [&str; 3] = ["pts", "shm", "mqueue"];
const DEV_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Builds a `/dev` as a detached mount, which vanishes if its descriptor is closed first.
pub fn build_dev(nodes: &[DeviceNode]) -> Result<OwnedFd, Error> {
    // This saves a `chmod` for each node. The process has no other thread that it could affect.
    let umask = rustix::process::umask(Mode::empty());
    let built = empty_dev().context(|| "make a private /dev").and_then(|dev| {
        for node in nodes {
            make_node(&dev, node).context(|| format!("make /dev/{}", node.name.display()))?;
        }
        Ok(dev)
    });
    rustix::process::umask(umask);
    built
}

fn empty_dev() -> io::Result<OwnedFd> {
    let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&tmpfs, "mode", "755")?;
    fsconfig_set_string(&tmpfs, "size", "1m")?;
    fsconfig_create(&tmpfs)?;
    let dev = fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NOSUID)?;
    for dir in DEV_DIRS {
        make_dir(&dev, Path::new(dir))?;
    }
    for (name, target) in DEV_LINKS {
        fs::symlinkat(target, &dev, name)?;
    }
    Ok(dev)
}

fn make_dir(dev: &OwnedFd, dir: &Path) -> io::Result<()> {
    match fs::mkdirat(dev, dir, Mode::from(0o755)) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// The node's mode lets everyone open it. The cgroup's device rules decide who really can.
fn make_node(dev: &OwnedFd, node: &DeviceNode) -> io::Result<()> {
    let dirs: Vec<&Path> =
        node.name.ancestors().skip(1).filter(|dir| *dir != Path::new("")).collect();
    dirs.into_iter().rev().try_for_each(|dir| make_dir(dev, dir))?;
    let number = fs::makedev(node.major, node.minor);
    Ok(fs::mknodat(dev, &node.name, FileType::CharacterDevice, Mode::from(0o666), number)?)
}

/// Makes every mount a slave of the host's. No mount of ours propagates to the host, while the
/// host's later mounts, such as an automounted home, still appear here.
pub fn stop_propagation_to_host() -> Result<(), Error> {
    let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    mount_change("/", one_way).context(|| "detach the mount namespace from the host's")
}

/// Attaches `dev` at `/dev`, and then performs `mounts` in order.
pub fn apply(dev: OwnedFd, mounts: &[Mount]) -> Result<(), Error> {
    let attached = move_mount(&dev, "", CWD, "/dev", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH);
    attached.context(|| "mount /dev")?;
    for mount in mounts {
        match mount {
            Mount::New { kind, target, options } => {
                mount_new(kind, target, MsFlags::empty(), options)
                    .context(|| format!("mount {}", target.display()))?;
            }
            Mount::Bind { source, target } => {
                mount_bind(source, target)
                    .context(|| format!("mount {} on {}", source.display(), target.display()))?;
            }
            Mount::ReadOnly(path) => {
                if_present(make_read_only(path))
                    .context(|| format!("make {} read-only", path.display()))?;
            }
            Mount::Hide(path) => {
                if_present(hide(path)).context(|| format!("hide {}", path.display()))?;
            }
        }
    }
    Ok(())
}

fn mount_new(kind: &str, target: &Path, flags: MsFlags, options: &str) -> io::Result<()> {
    Ok(mount(Some(kind), target, Some(kind), flags | MsFlags::MS_NOSUID, Some(options))?)
}

fn make_read_only(path: &Path) -> io::Result<()> {
    let attempt = || sys::make_tree_read_only(bind_mounts::open(path)?.as_fd());
    match attempt() {
        // EINVAL means that `path` is not a mount point, so make it one.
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
