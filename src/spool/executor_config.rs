//! What an agent tells a new executor. Both are the same program, so this needs no version.

use std::{io, path::Path, time::Duration};

use serde::{Deserialize, Serialize};

use super::layout::EXECUTOR_CONFIG;
use crate::{
    containerizer::Plan,
    image::ImagePull,
    model::{AttemptId, TaskSpec},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecutorConfig {
    pub attempt: AttemptId,
    pub gpus: Vec<String>,
    pub plan: Plan,
    /// How to get the image, if there is one.
    pub image: Option<ImagePull>,
    /// From the creation of the container until its command runs.
    pub launch_timeout: Duration,
    /// How much the task may write to its image's writable layer.
    pub max_writable_bytes: u64,
    /// How many bytes of each output stream are stored.
    pub output_cap: u64,
    /// The task is killed when the agent exits, as under `run --local`.
    pub ends_with_agent: bool,
}

impl ExecutorConfig {
    pub fn spec(&self) -> &TaskSpec {
        &self.plan.process.spec
    }

    pub fn write(&self, dir: &Path) -> io::Result<()> {
        fs_err::write(dir.join(EXECUTOR_CONFIG), serde_json::to_vec(self)?)
    }

    pub fn read(dir: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs_err::read(dir.join(EXECUTOR_CONFIG))?)?)
    }
}
