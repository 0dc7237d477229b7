//! Takes over the attempts of the agent that ran before this one.
//!
//! This blocks, and runs at startup, before anything is offered to the master. It touches the
//! attempts' directories, their claims and their cgroups.

use std::{collections::BTreeSet, io};

use super::{executor_exit, live_attempts::TaskRunner};
use crate::{
    agent::storage::{AttemptDir, AttemptRecord, Identity},
    containerizer::Cgroups,
    model::{AttemptId, AttemptReport, Update},
    spool::{self, journal},
};

/// What the state machine must be told of an attempt that has been taken over.
pub struct RecoveredAttempt {
    pub report: AttemptReport,
    pub journal: Vec<Update>,
    pub has_executor: bool,
    /// What is known of why its executor exited, if it has.
    pub exit_detail: Option<String>,
}

/// `earlier` is the identity as the last agent stored it, and `current` is this agent's.
pub fn recover(
    tasks: &mut TaskRunner,
    earlier: &Identity,
    current: &Identity,
) -> io::Result<Vec<RecoveredAttempt>> {
    let storage = tasks.launcher().storage.clone();
    let mut recovered = Vec::new();
    for id in storage.attempts_in(AttemptDir::Live)? {
        if earlier.boot_id == current.boot_id {
            recovered.extend(recover_attempt(tasks, id, &earlier.parent_cgroups));
        } else {
            // No process has survived the reboot, and the files were never synced. The master
            // learns of it from the new boot id.
            storage.archive(id, AttemptDir::Ended)?;
        }
    }

    let owners: BTreeSet<String> = tasks.live.keys().map(AttemptId::to_string).collect();
    tasks.destroy_ownerless(ownerless_cgroups(&current.parent_cgroups, &owners)?, None);
    let old_parent = &earlier.parent_cgroups;
    if *old_parent != current.parent_cgroups && old_parent.is_named(&current.cgroup_name()) {
        tasks.destroy_ownerless(ownerless_cgroups(old_parent, &owners)?, Some(old_parent.clone()));
    }
    if !recovered.is_empty() {
        tracing::info!("took back {} attempt(s)", recovered.len());
    }
    Ok(recovered)
}

/// Returns `None` for an attempt that never ran. The master will launch that again.
fn recover_attempt(
    tasks: &mut TaskRunner,
    id: AttemptId,
    earlier_parent: &Cgroups,
) -> Option<RecoveredAttempt> {
    let launcher = tasks.launcher();
    let dir = launcher.storage.dir(AttemptDir::Live, id);
    // The executor is checked first, so that the journal of one found dead is complete.
    let has_executor = spool::has_executor(&dir);
    let journal = journal::read(&dir);
    let record = launcher.storage.read_record(id);
    // The log is made just before the executor, which deletes its config before it starts anything.
    let never_ran = dir.join(spool::EXECUTOR_CONFIG).exists() || !dir.join(spool::LOG).exists();
    if !has_executor && never_ran && journal.as_ref().is_ok_and(Vec::is_empty) {
        launcher.discard(id, &record.map(|record| record.report.gpus).unwrap_or_default());
        return None;
    }

    let damage = record.as_ref().err().or(journal.as_ref().err()).map(io::Error::to_string);
    if let Some(damage) = &damage {
        let kept_in = launcher.storage.parent_dir(AttemptDir::Damaged);
        tracing::error!("{damage}; it will be kept in {}", kept_in.display());
    }
    let journal = journal.unwrap_or_default();
    let record = record.unwrap_or_else(|_| {
        // If the journal does not name the GPUs either, their claims still withhold them.
        let gpus = journal.first().map(|update| update.gpus.clone()).unwrap_or_default();
        let report = AttemptReport { gpus, ..AttemptReport::bare(id) };
        AttemptRecord { report, cgroups: earlier_parent.child(&id.to_string()) }
    });
    let has_ended = journal.last().is_some_and(|last| last.state.has_ended());
    if has_executor && !has_ended {
        match launcher.claim_gpus(&record) {
            Ok(true) => {}
            Ok(false) => tracing::error!("another agent has claimed a GPU of the attempt {id}"),
            Err(error) => tracing::warn!("cannot renew the claims of the attempt {id}: {error}"),
        }
    }

    let report = record.report.clone();
    tasks.adopt(record, dir.clone(), damage.is_some(), !journal.is_empty());
    let exit_detail =
        if has_executor { None } else { damage.or_else(|| executor_exit::last_log_line(&dir)) };
    Some(RecoveredAttempt { report, journal, has_executor, exit_detail })
}

/// The children of `parent` that are named after an attempt which is not among `owners`.
fn ownerless_cgroups(parent: &Cgroups, owners: &BTreeSet<String>) -> io::Result<Vec<Cgroups>> {
    let names = parent.child_names()?;
    let ownerless = names.difference(owners).filter(|name| name.parse::<AttemptId>().is_ok());
    Ok(ownerless.map(|name| parent.child(name)).collect())
}
