//! Fetches one blob, whole and checked, through any faults that pass.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use aws_lc_rs::digest::{Context, SHA256};

use super::{
    Cache,
    manifest::Descriptor,
    source::{Source, check},
};
use crate::model::Digest;

/// In a row, with no byte gained.
const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// `work` is given a way to say that it has come further, which earns it all its tries again.
pub fn persist<T>(mut work: impl FnMut(&mut bool) -> io::Result<T>) -> io::Result<T> {
    let mut failures = 0;
    loop {
        let mut has_gained = false;
        match work(&mut has_gained) {
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionAborted
                    && (has_gained || failures + 1 < TRIES) =>
            {
                failures = if has_gained { 0 } else { failures + 1 };
                thread::sleep(FIRST_PAUSE * (1 << failures) / 2);
            }
            result => return result,
        }
    }
}

/// The file has no name, so nothing is left of it if we are killed. `received` counts its bytes.
pub fn download(
    source: &dyn Source,
    blob: &Descriptor,
    cache: &Cache,
    received: &AtomicU64,
) -> io::Result<File> {
    let (mut file, mut hash) = (tempfile::tempfile_in(&cache.dir)?, Context::new(&SHA256));
    let (mut length, mut furthest, mut buffer) = (0, 0, vec![0; 256 << 10]);
    persist(|has_gained| {
        let (body, begins_at) = source.blob(&blob.digest, length)?;
        if begins_at != length {
            (length, hash) = (0, Context::new(&SHA256));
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
                (furthest, *has_gained) = (length, true);
            }
        }
        Ok(())
    })?;
    check(&blob.digest, &Digest::from_hash(hash.finish().as_ref()))?;
    file.rewind().map(|()| file)
}
