//! SHA-256, for verifying blobs and for naming the cache's files.

use aws_lc_rs::digest::{SHA256, digest};

use crate::model::Digest;

pub fn sha256(bytes: impl AsRef<[u8]>) -> Digest {
    Digest::from_hash(digest(&SHA256, bytes.as_ref()).as_ref())
}
