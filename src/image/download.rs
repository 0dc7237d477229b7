//! Downloads one blob and verifies its digest. After a transient error it resumes where it stopped.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use aws_lc_rs::digest::{Context, SHA256};

use super::{
    Cache,
    layer_stream::BUFFER_BYTES,
    manifest::Blob,
    retry::Retry,
    source::{Source, check_digest},
};
use crate::model::Digest;

/// Returns an unnamed temporary file, so nothing is left if we are killed. Adds to `received` as
/// the download advances.
pub fn download(
    source: &dyn Source,
    blob: &Blob,
    cache: &Cache,
    retry: &Retry<'_>,
    received: &AtomicU64,
) -> io::Result<File> {
    let mut file = tempfile::tempfile_in(&cache.dir)?;
    let mut hash = Context::new(&SHA256);
    let mut length = 0;
    let mut furthest = 0;
    let mut buffer = vec![0; BUFFER_BYTES];
    retry.run(|made_progress| {
        let (body, begins_at) = source.blob(&blob.digest, length)?;
        if begins_at != length {
            // The source cannot resume, and has started again from the beginning.
            length = 0;
            hash = Context::new(&SHA256);
            file.rewind()?;
        }
        let mut body = body.take(blob.size - length);
        while let count @ 1.. = body.read(&mut buffer)? {
            cache.ensure_room(count as u64)?;
            hash.update(&buffer[..count]);
            file.write_all(&buffer[..count])?;
            length += count as u64;
            if length > furthest {
                received.fetch_add(length - furthest, Relaxed);
                furthest = length;
                *made_progress = true;
            }
        }
        Ok(())
    })?;
    check_digest(&blob.digest, &Digest::from_hash(hash.finish().as_ref()))?;
    file.rewind()?;
    Ok(file)
}
