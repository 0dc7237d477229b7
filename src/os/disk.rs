//! Disk space and safe file writes.
//!
//! As a disk fills, Berth gives up the least important writes first, which keeps room for the rest:
//!
//! | free space below | what happens                             |
//! |------------------|------------------------------------------|
//! | 8 units          | old output and unused layers are deleted |
//! | 4 units          | new output is dropped, and pulls fail    |
//! | 1 unit           | the master refuses new jobs              |
//!
//! A unit is 64 MiB, or 1/32 of the disk if that is less. The last is for the records of running
//! tasks.

use std::{
    fs::{DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::Path,
    process::{Command, Stdio},
};

pub fn has_room_for_old_output(dir: &Path) -> bool {
    has_free_units(dir, 8, 0)
}

pub fn has_room_for_output(dir: &Path) -> bool {
    has_free_units(dir, 4, 0)
}

pub fn has_room_for_file(dir: &Path, bytes: u64) -> bool {
    has_free_units(dir, 4, bytes)
}

pub fn has_room_for_jobs(dir: &Path) -> bool {
    has_free_units(dir, 1, 0)
}

pub fn free_bytes(dir: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(dir)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Whether that many units would be free after writing `bytes`. True if `statvfs` fails, since the
/// write will then report any error itself.
fn has_free_units(dir: &Path, units: u64, bytes: u64) -> bool {
    let Ok(disk) = rustix::fs::statvfs(dir) else { return true };
    let total = disk.f_blocks.saturating_mul(disk.f_frsize);
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let unit = (total / 32).min(64 << 20);
    free >= bytes.saturating_add(units * unit)
}

/// Replaces the file atomically, and syncs it so that it survives a power cut. Its mode is 0600.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    let mut temp_file = tempfile::NamedTempFile::new_in(dir)?;
    temp_file.write_all(bytes)?;
    temp_file.as_file().sync_all()?;
    temp_file.persist(path)?;
    fs_err::File::open(dir)?.sync_all()
}

/// Makes a directory with the mode 0700. Fails if another user owns it, or owns a symlink in its
/// place.
pub fn make_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let owners = [path.symlink_metadata()?.uid(), path.metadata()?.uid()];
    match owners.into_iter().find(|&owner| owner != rustix::process::geteuid().as_raw()) {
        Some(owner) => Err(io::Error::other(format!("it belongs to uid {owner}"))),
        None => std::fs::set_permissions(path, Permissions::from_mode(0o700)),
    }
}

/// For a path that another user could replace with a symlink or a FIFO.
pub fn open_dir_nofollow(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)
}

/// Deletes a tree with `rm`, which handles any depth, follows no symlink and enters no mount.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    run(Command::new("rm").args(["-rf", "--one-file-system", "--"]).arg(path))
}

/// The same for a user's folder, whose path must be absolute. It spares other users' files in there,
/// which the owner may have had no right to delete.
pub fn remove_owners_files(path: &Path) -> io::Result<()> {
    match fs_err::symlink_metadata(path)?.uid() {
        0 => remove_tree(path),
        uid => {
            run(Command::new("find").arg(path).args(["-xdev", "-uid", &uid.to_string(), "-delete"]))
        }
    }
}

fn run(command: &mut Command) -> io::Result<()> {
    let output = command.stdin(Stdio::null()).output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
    }
    Ok(())
}
