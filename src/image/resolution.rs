//! Lets the tasks of one job share one request for their image's manifest. Registries count those
//! requests, and the tasks then also agree on what a tag means.

use std::{
    io::{self, Read, Seek, Write},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Cache, cache::RESOLUTIONS, digest_of, manifest::Manifest};
use crate::model::Time;

/// A failure is shared with the tasks that started together. Those that come later ask again.
const FAILURE_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Stored {
    at: Time,
    outcome: Result<Manifest, String>,
}

pub struct Resolution {
    pub manifest: Manifest,
    /// When another task got this answer. `None` if we have just asked.
    pub shared_since: Option<Time>,
}

/// Calls `resolve`, unless a process has done so for the same `key`. Waits for one that is at it.
pub fn resolve_once(
    cache: &Cache,
    key: &str,
    resolve: impl FnOnce() -> io::Result<Manifest>,
) -> io::Result<Resolution> {
    let path = cache.dir.join(RESOLUTIONS).join(digest_of(key).hex());
    let mut file = fs_err::File::options().read(true).write(true).create(true).open(path)?;
    file.file().lock()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    match serde_json::from_slice(&bytes) {
        Ok(Stored { at, outcome: Ok(manifest) }) => {
            return Ok(Resolution { manifest, shared_since: Some(at) });
        }
        Ok(Stored { at, outcome: Err(why) }) if Time::now().since(at) < FAILURE_LIFETIME => {
            return Err(io::Error::other(why));
        }
        // Also if the file is new, or its writer was killed midway.
        _ => {}
    }
    let outcome = resolve().map_err(|error| error.to_string());
    let stored = Stored { at: Time::now(), outcome };
    file.set_len(0)?;
    file.rewind()?;
    file.write_all(&serde_json::to_vec(&stored)?)?;
    Ok(Resolution { manifest: stored.outcome.map_err(io::Error::other)?, shared_since: None })
}
