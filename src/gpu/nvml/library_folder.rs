//! The folder that NVML was loaded from. An upgrade of the driver's packages changes it, and to look
//! at that costs far less than a probe.

use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct LibraryFolder {
    path: PathBuf,
    modified: SystemTime,
}

impl LibraryFolder {
    /// That of the library which this process has loaded.
    pub fn of_loaded() -> Option<Self> {
        let maps = fs::read_to_string("/proc/self/maps").ok()?;
        let line = maps.lines().find(|line| line.contains("/libnvidia-ml.so"))?;
        let path = Path::new(&line[line.find('/')?..]).parent()?.to_owned();
        Some(Self { modified: modified(&path)?, path })
    }

    pub fn has_changed(&self) -> bool {
        modified(&self.path) != Some(self.modified)
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}
