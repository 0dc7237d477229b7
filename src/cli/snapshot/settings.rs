//! The variables with which a user or a site sets where snapshots go, and their limits.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};

use crate::model::units::{UnitError, parse_bytes, parse_duration};

const DEFAULT_MAX_BYTES: u64 = 512 << 20;
/// For so long after its job has ended, `berth retry` may need a snapshot.
const LEAST_KEEP: Duration = Duration::from_secs(7 * 86_400);
const DEFAULT_KEEP: Duration = Duration::from_secs(14 * 86_400);

pub struct Settings {
    /// `None` for a folder in the work tree, which the hosts share if the job can run at all.
    pub dir: Option<PathBuf>,
    pub max_bytes: u64,
    /// How long a snapshot is kept once its last job has ended.
    pub keep: Duration,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let dir = env::var_os("BERTH_SNAPSHOT_DIR").filter(|dir| !dir.is_empty());
        let dir = dir.map(PathBuf::from);
        ensure!(
            dir.as_ref().is_none_or(|dir| dir.is_absolute()),
            "BERTH_SNAPSHOT_DIR must be an absolute path"
        );
        let max_bytes = parsed("BERTH_SNAPSHOT_LIMIT", parse_bytes)?.unwrap_or(DEFAULT_MAX_BYTES);
        let keep = parsed("BERTH_SNAPSHOT_KEEP", parse_duration)?.unwrap_or(DEFAULT_KEEP);
        ensure!(keep >= LEAST_KEEP, "BERTH_SNAPSHOT_KEEP is at least 7d, for `berth retry`");
        Ok(Self { dir, max_bytes, keep })
    }
}

fn parsed<T>(name: &str, parse: fn(&str) -> Result<T, UnitError>) -> Result<Option<T>> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    let parsed = value.map(|value| parse(&value.to_string_lossy())).transpose();
    parsed.with_context(|| format!("{name} is wrong"))
}
