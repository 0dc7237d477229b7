//! Detects a driver upgrade by the modification time of the directory that NVML was loaded from.
//! That costs far less than a probe.

use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

#[derive(Serialize, Deserialize)]
pub struct LibraryDir {
    path: PathBuf,
    modified: SystemTime,
}

impl LibraryDir {
    /// The directory of the NVML library that this process has loaded.
    pub fn of_loaded() -> Option<Self> {
        let maps = fs::read_to_string("/proc/self/maps").ok()?;
        let line = maps.lines().find(|line| line.contains("/libnvidia-ml.so"))?;
        let path = Path::new(&line[line.find('/')?..]).parent()?.to_owned();
        Some(Self { modified: modified(&path)?, path })
    }

    pub async fn has_changed(&self) -> bool {
        let path = self.path.clone();
        spawn_blocking(move || modified(&path)).await.ok().flatten() != Some(self.modified)
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}
