//! OCI and Docker images: pulling them, unpacking their layers, and keeping those for later.
//!
//! An executor has a process of its own pull, so a pull goes on through a restart of the agent.

mod archive;
mod cache;
mod docker_archive;
mod download;
mod eviction;
mod layout;
mod manifest;
pub mod overlay;
mod platform;
mod progress;
mod pull;
pub mod puller;
mod registry;
mod resolution;
mod retry;
mod root;
mod source;
mod sparse;
mod stream;
mod unpack;

use std::{io, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    cache::{Cache, PinnedImage, Scratch},
    manifest::Defaults,
    pull::ImagePull,
    registry::{HostPattern, Mirror, Policy},
    root::Root,
};
use crate::model::Digest;

/// The agent's variables that say how to reach a registry.
pub const VARIABLES: [&str; 10] = [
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

/// What the agent's flags say about images.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub cache: Cache,
    /// The most that one image may take, unpacked.
    pub max_image_bytes: u64,
    /// The longest that a task may wait for its image, since it holds its GPUs meanwhile.
    pub pull_timeout: Duration,
    #[serde(flatten)]
    pub policy: Policy,
    /// Those of [`VARIABLES`] that are set.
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
        let environment = VARIABLES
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

fn too_large(limit: u64) -> io::Error {
    invalid(format!(
        "unpacked, it takes more than {} MiB\n  help: raise the agent's --max-image",
        limit >> 20
    ))
}
