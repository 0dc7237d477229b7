//! This host's users, through NSS. Each look-up may wait for a directory server.

use std::ffi::CString;

use nix::unistd::{self, Uid};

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
