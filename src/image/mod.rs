//! OCI and Docker images: pulling them, unpacking their layers, and keeping those for later.
//!
//! An executor has a process of its own pull, so a pull goes on through a restart of the agent.

mod cache;
mod download;
mod errand;
mod eviction;
mod layout;
mod manifest;
pub mod overlay;
pub mod puller;
mod registry;
mod root;
mod source;
mod sparse;
mod stream;
mod unpack;

use std::{io, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    cache::{Cache, Held, Scratch},
    errand::Errand,
    manifest::Defaults,
    root::Root,
};
use crate::model::Digest;

/// What the agent's flags say about images.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub cache: Cache,
    /// The most that one image may take, unpacked.
    pub max_image_bytes: u64,
    /// The longest that a task may wait for its image, since it holds its GPUs meanwhile.
    pub pull_timeout: Duration,
    /// Those that may be reached without TLS, besides the ones on loopback.
    pub insecure_registries: Vec<String>,
    /// The agent's variables that say how to reach a registry.
    pub environment: Vec<(String, String)>,
}

impl Config {
    pub fn new(
        dir: PathBuf,
        cache_bytes: u64,
        max_image_bytes: u64,
        pull_timeout: Duration,
        insecure_registries: Vec<String>,
    ) -> Self {
        const PASSED: [&str; 6] =
            ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"];
        let names = PASSED.into_iter().flat_map(|name| [name.to_owned(), name.to_lowercase()]);
        let environment =
            names.filter_map(|name| std::env::var(&name).ok().map(|value| (name, value))).collect();
        Self {
            cache: Cache { dir, max_bytes: cache_bytes },
            max_image_bytes,
            pull_timeout,
            insecure_registries,
            environment,
        }
    }
}

fn digest_of(bytes: impl AsRef<[u8]>) -> Digest {
    Digest::from_hash(
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes.as_ref()).as_ref(),
    )
}

/// Says what an error is about, and keeps its kind.
fn about(subject: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{subject}: {error}"))
}

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}
