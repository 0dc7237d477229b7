//! What registries, layouts and archives have in common.

use std::io::{self, Read};

use super::invalid;
use crate::model::Digest;

/// Of an index, a manifest or a configuration.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

pub trait Source: Sync {
    /// The index or manifest that the reference names. It has been checked if its digest is known.
    fn top(&self) -> io::Result<Vec<u8>>;

    fn manifest(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        read_document(self.blob(digest, 0)?.0)
    }

    /// Reads from `offset` on or, if it cannot, from the beginning. Says which.
    fn blob(&self, digest: &Digest, offset: u64) -> io::Result<(Box<dyn Read>, u64)>;

    /// If this source has once sent a blob, its word that a user may read that blob is believed.
    /// `None` if anyone could have made it.
    fn name(&self) -> Option<String> {
        None
    }

    /// Succeeds if the user may read the blob, which is not fetched.
    fn check_access(&self, digest: &Digest) -> io::Result<()> {
        self.blob(digest, 0).map(drop)
    }
}

pub fn read_document(from: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match from.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        0..=MAX_DOCUMENT_BYTES => Ok(bytes),
        _ => Err(invalid("its index, manifest or configuration takes more than 4 MiB")),
    }
}

pub fn check(expected: &Digest, found: &Digest) -> io::Result<()> {
    match expected == found {
        true => Ok(()),
        false => Err(invalid(format!(
            "{expected} is damaged: its digest is {found}\n  help: push the image again"
        ))),
    }
}

pub fn checked(expected: &Digest, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    check(expected, &super::digest_of(&bytes)).map(|()| bytes)
}
