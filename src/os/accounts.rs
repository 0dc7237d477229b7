//! This host's users, and acting with their rights. Each look-up may wait for a directory server.

use std::{ffi::CString, io, os::fd::OwnedFd, path::Path};

use nix::unistd::{self, Uid};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use crate::model::{User, printable};

/// Each reads on from the name of a host.
#[derive(Debug, thiserror::Error)]
pub enum AccountError {
    #[error("has no user {}\n  help: add that user there, with the uid that other hosts have", printable(.0))]
    Unknown(String),
    #[error(
        "knows {} as uid {found}, and not as {expected}\n  help: give each user one uid on all hosts",
        printable(name)
    )]
    OtherUid { name: String, found: u32, expected: u32 },
    #[error("cannot look up its users: {0}")]
    Failed(#[from] nix::Error),
}

/// A uid without a name goes by its number.
pub fn name_of(uid: u32) -> String {
    let entry = unistd::User::from_uid(Uid::from_raw(uid)).ok().flatten();
    entry.map_or_else(|| uid.to_string(), |entry| entry.name)
}

/// With the groups that this host gives them.
pub fn find(name: &str, expected_uid: Option<u32>) -> Result<User, AccountError> {
    let unknown = || AccountError::Unknown(name.to_owned());
    let entry = unistd::User::from_name(name)?.ok_or_else(unknown)?;
    let uid = entry.uid.as_raw();
    if let Some(expected) = expected_uid.filter(|&expected| expected != uid) {
        return Err(AccountError::OtherUid { name: name.to_owned(), found: uid, expected });
    }
    let groups = unistd::getgrouplist(&CString::new(name).map_err(|_| unknown())?, entry.gid)?;
    let groups = groups.into_iter().map(|gid| gid.as_raw()).collect();
    Ok(User { name: entry.name, uid, gid: entry.gid.as_raw(), groups })
}

/// Does `work` with the user's rights and no capability, on this thread of a process of root's.
pub fn as_user<T>(user: &User, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    use rustix::{
        process::{Gid, Uid, getegid, getgroups},
        thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid},
    };
    let (own_gid, own_groups) = (getegid(), getgroups()?);
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw_unchecked).collect();
    set_thread_groups(&groups)?;
    set_thread_res_gid(None, Gid::from_raw_unchecked(user.gid), None)?;
    set_thread_res_uid(None, Uid::from_raw_unchecked(user.uid), None)?;
    let result = work();
    set_thread_res_uid(None, Uid::ROOT, None)?;
    set_thread_res_gid(None, own_gid, None)?;
    set_thread_groups(&own_groups)?;
    result
}

/// A magic link, such as `/proc/self/fd/3`, would lead to what we have open and the user has not.
pub fn open_as_user(user: &User, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let mode = Mode::from(if flags.contains(OFlags::CREATE) { 0o666 } else { 0 });
    as_user(user, || {
        Ok(openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_MAGICLINKS)?)
    })
}
