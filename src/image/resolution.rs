//! Lets the tasks of one job share one request for their image's manifest. Registries rate-limit
//! those requests, and this way all tasks get the same image even if its tag moves.

use std::{
    io::{self, Read, Seek, Write},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Cache, cache::RESOLUTIONS, digest::sha256, manifest::Manifest};
use crate::model::Time;

/// How long a failure is shared, so that tasks which start together ask only once. Its time is
/// stored for other processes, and so is wall-clock time.
const FAILURE_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Stored {
    at: Time,
    outcome: Result<Manifest, String>,
}

pub struct Resolution {
    pub manifest: Manifest,
    /// When another task got this manifest. `None` if we have just fetched it ourselves.
    pub shared_since: Option<Time>,
}

/// Calls `resolve`, unless another process has done so for the same `key`. Waits for one that is
/// doing so now.
pub fn resolve_once(
    cache: &Cache,
    key: &str,
    resolve: impl FnOnce() -> io::Result<Manifest>,
) -> io::Result<Resolution> {
    let path = cache.dir.join(RESOLUTIONS).join(sha256(key).hex());
    let mut file = fs_err::File::options().read(true).write(true).create(true).open(path)?;
    file.file().lock()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    match serde_json::from_slice(&bytes) {
        Ok(Stored { at, outcome: Ok(manifest) }) => {
            return Ok(Resolution { manifest, shared_since: Some(at) });
        }
        Ok(Stored { at, outcome: Err(why) })
            if (at..at.plus(FAILURE_LIFETIME)).contains(&Time::now()) =>
        {
            return Err(io::Error::other(why));
        }
        // The file is new, has an old failure, or its writer was killed midway.
        _ => {}
    }
    let outcome = resolve().map_err(|error| error.to_string());
    let stored = Stored { at: Time::now(), outcome };
    file.set_len(0)?;
    file.rewind()?;
    file.write_all(&serde_json::to_vec(&stored)?)?;
    Ok(Resolution { manifest: stored.outcome.map_err(io::Error::other)?, shared_since: None })
}
