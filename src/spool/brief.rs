//! What an agent tells a new executor. Both are the same program, so this needs no version.

use std::{io, path::Path, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{containerizer::Plan, model::AttemptId};

pub const FILE: &str = "brief.json";

#[derive(Debug, Serialize, Deserialize)]
pub struct Brief {
    pub attempt: AttemptId,
    pub gpus: Vec<String>,
    pub plan: Plan,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    /// Bytes stored of each stream.
    pub output_cap: u64,
    pub expects_reader: bool,
    /// The pid of an agent that the task must not outlive, as under `run --local`.
    pub ends_with: Option<u32>,
}

impl Brief {
    pub fn write(&self, dir: &Path) -> io::Result<()> {
        fs_err::write(dir.join(FILE), serde_json::to_vec(self)?)
    }

    pub fn take(dir: &Path) -> io::Result<Self> {
        let bytes = fs_err::read(dir.join(FILE))?;
        fs_err::remove_file(dir.join(FILE))?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}
