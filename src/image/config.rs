//! What the agent's flags and environment say about images.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Cache, Policy};

/// The environment variables that the agent passes on to a pull: its proxies and certificates.
pub const FORWARDED_VARIABLES: [&str; 10] = [
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "ALL_PROXY",
    "all_proxy",
    "NO_PROXY",
    "no_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

/// It is stored in the attempt's directory, so its field names are a format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub cache: Cache,
    /// The limit on one image's unpacked size.
    pub max_image_bytes: u64,
    /// How long a task may wait for its image. It holds its GPUs meanwhile.
    pub pull_timeout: Duration,
    #[serde(flatten)]
    pub policy: Policy,
    /// Those of [`FORWARDED_VARIABLES`] that are set.
    pub environment: Vec<(String, String)>,
}

impl Config {
    pub fn new(
        dir: PathBuf,
        cache_bytes: u64,
        max_image_bytes: u64,
        pull_timeout: Duration,
        policy: Policy,
    ) -> Self {
        let environment = FORWARDED_VARIABLES
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)))
            .collect();
        Self {
            cache: Cache { dir, max_bytes: cache_bytes },
            max_image_bytes,
            pull_timeout,
            policy,
            environment,
        }
    }
}
