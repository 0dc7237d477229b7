//! The record of what Berth put in a snapshot, so that it removes that and nothing else.
//!
//! Each record is a digest, a space, a path and a NUL.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use aws_lc_rs::digest::{Context, SHA256};

use crate::os::if_present;

const MANIFEST: &str = ".git/berth-manifest";
/// `git status` rewrites this, though it changes nothing of the job's.
const GIT_INDEX: &str = ".git/index";

pub fn path(snapshot: &Path) -> PathBuf {
    snapshot.join(MANIFEST)
}

pub fn write(snapshot: &Path) -> io::Result<()> {
    let mut records = Vec::new();
    for name in walk(snapshot, |_| true)? {
        records.extend(record_of(snapshot, &name)?);
        records.push(0);
    }
    fs_err::write(path(snapshot), records)
}

/// Removes what is still as the manifest has it. Returns whether that was everything.
pub fn remove_unchanged(snapshot: &Path) -> io::Result<bool> {
    let manifest = fs_err::read(path(snapshot))?;
    let records: BTreeSet<&[u8]> = manifest.split(|&byte| byte == 0).collect();
    let names: BTreeSet<&[u8]> =
        records.iter().filter_map(|record| record.splitn(2, |&b| b == b' ').nth(1)).collect();
    let is_listed = |name: &Path| names.contains(name.as_os_str().as_bytes());
    // Only listed files are read, since the job's own may be huge.
    for name in walk(snapshot, is_listed)?.iter().rev() {
        let is_unchanged = record_of(snapshot, name).is_ok_and(|now| records.contains(&*now));
        if is_unchanged || name == GIT_INDEX {
            remove_unless_filled(&snapshot.join(name))?;
        }
    }
    // The manifest goes last, so that a removal that was cut short is taken up again.
    fs_err::remove_file(path(snapshot))?;
    remove_unless_filled(&snapshot.join(".git"))?;
    remove_unless_filled(snapshot)
}

/// The wanted paths in `snapshot`, each folder before its contents. It follows no link, so it never
/// leads to the original files, whatever the job has put in a folder's place.
fn walk(snapshot: &Path, is_wanted: impl Fn(&Path) -> bool) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    let mut unread = vec![PathBuf::new()];
    while let Some(folder) = unread.pop() {
        for entry in fs_err::read_dir(snapshot.join(&folder))? {
            let entry = entry?;
            let name = folder.join(entry.file_name());
            if is_wanted(&name) {
                unread.extend(entry.file_type()?.is_dir().then(|| name.clone()));
                names.push(name);
            }
        }
    }
    Ok(names)
}

fn record_of(snapshot: &Path, name: &Path) -> io::Result<Vec<u8>> {
    let path = snapshot.join(name);
    let kind = fs_err::symlink_metadata(&path)?.file_type();
    let mut digest = Context::new(&SHA256);
    digest.update(&[kind.is_dir().into(), kind.is_symlink().into(), kind.is_file().into()]);
    if kind.is_symlink() {
        digest.update(fs_err::read_link(&path)?.as_os_str().as_bytes());
    } else if kind.is_file() {
        let mut file = BufReader::with_capacity(1 << 16, fs_err::File::open(&path)?);
        while let chunk @ [_, ..] = file.fill_buf()? {
            digest.update(chunk);
            let length = chunk.len();
            file.consume(length);
        }
    }
    Ok([hex::encode(digest.finish()).as_bytes(), name.as_os_str().as_bytes()].join(&b' '))
}

/// Returns false for a folder that has something in it.
fn remove_unless_filled(path: &Path) -> io::Result<bool> {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    match if_present(if is_folder { fs_err::remove_dir(path) } else { fs_err::remove_file(path) }) {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(false),
        removed => removed.map(|_| true),
    }
}
