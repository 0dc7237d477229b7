//! OCI and Docker images: pulling them, unpacking their layers, and caching those.
//!
//! The executor runs each pull in a child process, so a pull continues if the agent restarts.
//! `pull` is the executor's side, and `puller` is the child's.

mod archive;
mod cache;
mod config;
mod defaults;
mod digest;
mod docker_archive;
mod download;
mod error;
mod eviction;
mod layer_stream;
mod layout;
mod manifest;
pub mod overlay;
mod platform;
mod progress;
mod pull;
pub mod puller;
mod puller_event;
mod registry;
mod resolution;
mod retry;
mod rootfs;
mod source;
mod sparse;
mod unpack;

pub use self::{
    cache::{Cache, PinnedImage, Scratch},
    config::{Config, FORWARDED_VARIABLES},
    defaults::Defaults,
    pull::ImagePull,
    registry::{HostPattern, Mirror, Policy},
    rootfs::Rootfs,
};
