//! Who gives way, and when, as a disk fills. Each step leaves room for those below it:
//!
//! | free space below | what happens                        |
//! |------------------|-------------------------------------|
//! | 8 steps          | old output and unused layers go     |
//! | 4 steps          | new output is dropped; pulls fail   |
//! | 1 step           | the master refuses new jobs         |
//!
//! A step is 64 MiB, or 1/32 of a smaller disk. What remains is for the records of running tasks.

use std::{
    fs::{DirBuilder, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::Path,
};

pub fn has_room_for_old_output(dir: &Path) -> bool {
    has_free_steps(dir, 8, 0)
}

pub fn has_room_for_output(dir: &Path) -> bool {
    has_free_steps(dir, 4, 0)
}

pub fn has_room_for_image(dir: &Path, bytes: u64) -> bool {
    has_free_steps(dir, 4, bytes)
}

pub fn has_room_for_jobs(dir: &Path) -> bool {
    has_free_steps(dir, 1, 0)
}

/// If the disk will not say, the write itself will.
fn has_free_steps(dir: &Path, steps: u64, after_bytes: u64) -> bool {
    rustix::fs::statvfs(dir).map_or(true, |disk| {
        let step = (disk.f_blocks.saturating_mul(disk.f_frsize) / 32).min(64 << 20);
        disk.f_bavail.saturating_mul(disk.f_frsize) >= after_bytes.saturating_add(steps * step)
    })
}

/// Replaces the file in one step that lasts through a power cut. Only its owner can read it.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    let mut draft = tempfile::NamedTempFile::new_in(dir)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    fs_err::File::open(dir)?.sync_all()
}

/// Makes a directory that only we can enter. One that somebody else has put there is refused, and so
/// is a link of theirs.
pub fn make_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let owners = [path.symlink_metadata()?.uid(), path.metadata()?.uid()];
    match owners.into_iter().find(|&owner| owner != rustix::process::geteuid().as_raw()) {
        Some(owner) => Err(io::Error::other(format!("it belongs to uid {owner}"))),
        None => std::fs::set_permissions(path, Permissions::from_mode(0o700)),
    }
}
