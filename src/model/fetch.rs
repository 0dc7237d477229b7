//! A *fetch* is the pull of an image for a job that has not been placed yet, and so holds no GPU.

use std::time::Duration;

use super::{Image, JobId, User};

/// Jobs that can share a fetch have the same id.
pub type FetchId = u64;

#[derive(Clone, Debug, PartialEq)]
pub struct FetchImage {
    pub id: FetchId,
    pub image: Image,
    pub user: User,
    pub job: JobId,
    pub attempt: u32,
    pub checks_user: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FetchState {
    /// `remaining` is the agent's guess.
    Pulling {
        progress: String,
        remaining: Duration,
    },
    Done,
    Failed(String),
}

/// An image that is whole in an agent's cache, and the user who has pulled it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CachedImage {
    pub reference: String,
    pub uid: u32,
}
