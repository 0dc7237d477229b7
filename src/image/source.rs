//! The interface to wherever an image comes from: a registry, a layout or an archive.

use std::io::{self, Read};

use super::{digest::sha256, error::invalid};
use crate::model::Digest;

/// The limit on an index, a manifest or a configuration.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

pub trait Source: Sync {
    /// The index or manifest that the reference names. It is verified, if its digest is known.
    fn root_manifest(&self) -> io::Result<Vec<u8>>;

    fn manifest(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        let (body, _) = self.blob(digest, 0)?;
        read_document(body)
    }

    /// Opens a blob at `offset` or, if this source cannot, at 0. Also returns which of the two it
    /// was.
    fn blob(&self, digest: &Digest, offset: u64) -> io::Result<(Box<dyn Read>, u64)>;

    /// The name under which the cache records that this source has sent a blob. After that, its
    /// `check_access` for the blob is trusted. `None` for a source that any user could forge.
    fn name(&self) -> Option<String> {
        None
    }

    /// Succeeds if the user may read the blob. It does not download it.
    fn check_access(&self, digest: &Digest) -> io::Result<()> {
        self.blob(digest, 0).map(drop)
    }
}

pub fn read_document(from: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err(invalid("its index, manifest or configuration takes more than 4 MiB"));
    }
    Ok(bytes)
}

pub fn check_digest(expected: &Digest, found: &Digest) -> io::Result<()> {
    if expected != found {
        return Err(invalid(format!(
            "{expected} is damaged: its digest is {found}\n  help: push the image again"
        )));
    }
    Ok(())
}

/// Returns `bytes` if they have the `expected` digest.
pub fn verified(expected: &Digest, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    check_digest(expected, &sha256(&bytes))?;
    Ok(bytes)
}
