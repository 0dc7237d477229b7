//! Keeps a job's concurrent steps off each other's CPUs and GPUs. Each of those is a byte of one
//! file, which a step locks. So the kernel frees them however `srun` ends.

use std::{
    fs::{File, Permissions},
    io::{self, Seek, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
};
use tempfile::TempDir;

#[derive(Clone, Copy)]
pub enum Kind {
    Cpu,
    Gpu,
}

/// What one step holds, until it is dropped.
pub struct Slots {
    file: File,
}

fn open(path: &Path) -> io::Result<File> {
    Ok(fs_err::OpenOptions::new().create(true).append(true).open(path)?.into())
}

/// Another user who could open its files could lock them too.
pub fn private_dir() -> io::Result<TempDir> {
    tempfile::Builder::new()
        .prefix("berth-slurm-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
}

/// Counts from 0.
pub fn next_step_id(dir: &Path) -> io::Result<u64> {
    let mut counter = open(&dir.join("steps"))?;
    counter.write_all(b".")?;
    Ok(counter.stream_position()? - 1)
}

/// Only one step at a time chooses, or two could each get half of what both need.
pub fn take_turn(dir: &Path) -> io::Result<File> {
    let file = open(&dir.join("turn"))?;
    file.lock()?;
    Ok(file)
}

impl Slots {
    pub fn new(dir: &Path) -> io::Result<Self> {
        Ok(Self { file: open(&dir.join("slots"))? })
    }

    /// Those of the node's first `count` that no other step holds.
    pub fn free(&self, node: usize, kind: Kind, count: u32) -> Result<Vec<u32>, Errno> {
        let mut free = Vec::new();
        for slot in 0..count {
            let mut lock = byte(node, kind, slot);
            fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock))?;
            free.extend((i32::from(lock.l_type) == libc::F_UNLCK).then_some(slot));
        }
        Ok(free)
    }

    pub fn take(&self, node: usize, kind: Kind, slots: &[u32]) -> Result<(), Errno> {
        let take =
            |&slot| fcntl(&self.file, FcntlArg::F_OFD_SETLK(&byte(node, kind, slot))).map(drop);
        slots.iter().try_for_each(take)
    }
}

fn byte(node: usize, kind: Kind, slot: u32) -> libc::flock {
    let l_start = ((node as i64 * 2 + kind as i64) << 32) + i64::from(slot);
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    libc::flock { l_type, l_whence, l_start, l_len: 1, l_pid: 0 }
}
