//! The files in an attempt's directory.
//!
//! ```text
//! record.json      what the agent needs to recover the attempt after a restart
//! brief.json       the `ExecutorConfig`; it holds the environment, and is deleted once read
//! executor.sock    where the executor listens
//! executor.log     the executor's standard error
//! progress         what the task waits for, while it does: its image, a slow mount, or its reader
//! over-share       there while its user has too much output on this disk; no more is then stored
//! updates.jsonl    the journal: each update, written before it is sent
//! stdout.OFFSET    output, in segments named by the offset of their first byte
//! stderr.OFFSET
//! *.OFFSET.times   when each part of that segment was written
//! ```
//!
//! None of it is synced to disk, because none of it is trusted after a reboot.

use std::path::{Path, PathBuf};

use crate::model::Stream;

pub const RECORD: &str = "record.json";
pub const EXECUTOR_CONFIG: &str = "brief.json";
pub const SOCKET: &str = "executor.sock";
pub const LOG: &str = "executor.log";
pub const PROGRESS: &str = "progress";
pub const OVER_SHARE: &str = "over-share";
pub const JOURNAL: &str = "updates.jsonl";

pub fn segment_path(dir: &Path, stream: Stream, start: u64) -> PathBuf {
    dir.join(format!("{stream}.{start}"))
}

pub fn times_path(dir: &Path, stream: Stream, start: u64) -> PathBuf {
    dir.join(format!("{stream}.{start}.times"))
}
