//! OCI and Docker images: pulling them, unpacking their layers, and caching those.
//!
//! Each pull runs in a child process: of the agent for a job that waits, and otherwise of the task's
//! executor. `pull` is the parent's side, and `puller` is the child's.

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
    eviction::Listed,
    pull::{ImagePull, PullProgress},
    registry::{HostPattern, Mirror, Policy},
    rootfs::Rootfs,
};
