//! Keeps a child from the GPUs that are not its own.
//!
//! In a private mount namespace, each of their nodes is mounted on itself with `nodev`. Opening it
//! then fails, and NVML passes over it. Unlike a cgroup, that leaves nothing behind after a crash.

use std::{io, path::Path};

use nix::{
    errno::Errno,
    sched::{CloneFlags, unshare},
};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};

use crate::gpu::nodes;

/// It holds for the calling thread, and for those that it starts.
pub fn deny_other_gpus(dev_root: &Path, own_minors: &[u32]) -> io::Result<()> {
    match unshare(CloneFlags::CLONE_NEWNS) {
        // `berth doctor` also runs without privileges. Its children then open every GPU, and read
        // only their own.
        Err(Errno::EPERM) => return Ok(()),
        unshared => unshared?,
    }
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    // NVML looks in /dev, whatever the agent was told.
    for folder in [dev_root, Path::new("/dev")] {
        for node in nodes::scan(folder, "", "nvidia")? {
            if node.is_gpu() && !own_minors.contains(&node.minor) {
                let path = folder.join(node.name);
                mount_bind(&path, &path)?;
                mount_remount(&path, MountFlags::BIND | MountFlags::NODEV, "")?;
            }
        }
    }
    Ok(())
}
