//! What an agent tells a new executor. Both are the same program, so this needs no version.

use std::{io, path::Path, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{containerizer::Plan, image::ImagePull, model::AttemptId};

pub const FILE: &str = "brief.json";

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecutorConfig {
    pub attempt: AttemptId,
    pub gpus: Vec<String>,
    pub plan: Plan,
    /// How to get the image, if there is one.
    pub image: Option<ImagePull>,
    /// The plan's user is as another host knows them, and must be looked up on this one.
    pub checks_user: bool,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    /// Bytes stored of each stream.
    pub output_cap: u64,
    pub expects_reader: bool,
    /// As under `run --local`.
    pub ends_with_agent: bool,
}

impl ExecutorConfig {
    pub fn write(&self, dir: &Path) -> io::Result<()> {
        fs_err::write(dir.join(FILE), serde_json::to_vec(self)?)
    }

    pub fn read(dir: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs_err::read(dir.join(FILE))?)?)
    }
}
