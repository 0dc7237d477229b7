//! Stops an NVML child from opening any GPU but its own.
//!
//! In a private mount namespace, each other GPU's node is bind-mounted on itself with `nodev`.
//! Opening it then fails, and NVML skips that GPU. Unlike a cgroup, this leaves nothing behind
//! after a crash.

use std::{io, path::Path};

use nix::{
    errno::Errno,
    sched::{CloneFlags, unshare},
};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};

use crate::gpu::nodes;

/// Applies to the calling thread, and to the threads that it starts later.
pub fn deny_other_gpus(dev_root: &Path, own_minors: &[u32]) -> io::Result<()> {
    match unshare(CloneFlags::CLONE_NEWNS) {
        // `berth doctor` also runs without privileges. Its children then open every GPU, and read
        // only their own.
        Err(Errno::EPERM) => return Ok(()),
        unshared => unshared?,
    }
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    // NVML always looks in /dev, even if `--dev-root` is elsewhere.
    for dir in [dev_root, Path::new("/dev")] {
        for node in nodes::scan(dir, "", "nvidia")? {
            if node.is_gpu() && !own_minors.contains(&node.minor) {
                let path = dir.join(node.name);
                mount_bind(&path, &path)?;
                mount_remount(&path, MountFlags::BIND | MountFlags::NODEV, "")?;
            }
        }
    }
    Ok(())
}
