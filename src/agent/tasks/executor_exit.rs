//! Finds out how far an executor had come when it exited, and replaces one that had done nothing.
//!
//! This blocks. It reads the attempt's directory, and may launch.

use std::{path::Path, thread, time::Duration};

use super::launch::{Launcher, NewExecutor};
use crate::{
    agent::storage::AttemptDir,
    model::{AttemptId, Update},
    os::descriptors,
    spool::{self, journal},
};

/// The pause before reading a journal again, when the agent has run out of file descriptors.
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub enum ExecutorExit {
    Restarted(Box<NewExecutor>),
    /// No further update will come. The journal lacks a last one if the executor died.
    Final {
        journal: Vec<Update>,
        last_log_line: Option<String>,
    },
    JournalDamaged(String),
}

pub fn inspect(launcher: &Launcher, attempt: AttemptId, may_restart: bool) -> ExecutorExit {
    let dir = launcher.storage.dir(AttemptDir::Live, attempt);
    loop {
        if may_restart {
            match launcher.restart_executor(attempt) {
                Ok(Some(executor)) => return ExecutorExit::Restarted(Box::new(executor)),
                Ok(None) => {}
                Err(error) => {
                    tracing::warn!("cannot start the executor of {attempt} again: {error}")
                }
            }
        }
        match journal::read(&dir) {
            Ok(journal) => {
                return ExecutorExit::Final { journal, last_log_line: last_log_line(&dir) };
            }
            Err(error) if descriptors::are_exhausted(&error) => thread::sleep(RETRY_DELAY),
            Err(damage) => return ExecutorExit::JournalDamaged(damage.to_string()),
        }
    }
}

/// The last line that the executor wrote to its standard error.
pub fn last_log_line(dir: &Path) -> Option<String> {
    let log = std::fs::read_to_string(dir.join(spool::LOG)).ok()?;
    log.lines().last().map(str::to_owned)
}
