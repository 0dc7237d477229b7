//! Takes over from the agent before this one, before anything is offered to the master.

use std::{collections::BTreeSet, io, path::Path};

use crate::agent::{
    real_host::{RealHost, destroy_patiently},
    state_machine::StateMachine,
    storage::{AttemptDir, Record},
};
use crate::{
    containerizer::Cgroups,
    model::{AttemptId, AttemptReport},
    spool::{self, journal},
};

pub fn recover(machine: &mut StateMachine<RealHost>, boot_id: &str) -> io::Result<()> {
    let storage = machine.host.storage.clone();
    let mut attempts = storage.attempts_on(AttemptDir::Live)?;
    if machine.host.identity.boot_id != boot_id {
        // Nothing survived, and the records were never synced. The master sees the new boot id.
        attempts.drain(..).try_for_each(|attempt| storage.archive(attempt, AttemptDir::Ended))?;
    }
    let earlier = machine.host.identity.parent_cgroups.clone();
    let current = machine.host.containerizer.parent().clone();
    for &attempt in &attempts {
        recover_attempt(machine, attempt, &earlier);
    }

    let owned: BTreeSet<String> = machine.host.live.keys().map(AttemptId::to_string).collect();
    remove_ownerless(&current, &owned, false)?;
    if earlier != current && earlier.is_named(&crate::agent::cgroup_name(&machine.host.identity)) {
        remove_ownerless(&earlier, &owned, true)?;
    }
    if !owned.is_empty() {
        tracing::info!("took back {} attempt(s)", owned.len());
    }
    Ok(())
}

fn recover_attempt(machine: &mut StateMachine<RealHost>, id: AttemptId, earlier_parent: &Cgroups) {
    let dir = machine.host.storage.dir(AttemptDir::Live, id);
    // In this order, so that the journal of a dead executor is complete.
    let has_executor = spool::has_executor(&dir);
    let journal = journal::read(&dir);
    let record = machine.host.storage.read_record(id);
    // An executor deletes its brief before it starts anything.
    let never_ran = dir.join(spool::EXECUTOR_CONFIG).exists() || !dir.join(spool::LOG).exists();
    if !has_executor && never_ran && journal.as_ref().is_ok_and(Vec::is_empty) {
        // The master will launch it again.
        return machine.host.discard(id, &record.map(|r| r.report.gpus).unwrap_or_default());
    }

    let damage = record.as_ref().err().or(journal.as_ref().err()).map(io::Error::to_string);
    let updates = journal.unwrap_or_default();
    let record = record.unwrap_or_else(|_| {
        // If the journal cannot tell us the GPUs either, their claims still keep them.
        let gpus = updates.first().map(|update| update.gpus.clone()).unwrap_or_default();
        let report = AttemptReport { gpus, ..AttemptReport::bare(id) };
        Record { report, cgroups: earlier_parent.child(&id.to_string()) }
    });
    if has_executor && !updates.last().is_some_and(|last| last.state.has_ended()) {
        match machine.host.claim_for(&record) {
            Ok(true) => {}
            Ok(false) => tracing::error!("another agent has claimed a GPU of the attempt {id}"),
            Err(error) => tracing::warn!("cannot renew the claims of the attempt {id}: {error}"),
        }
    }
    let report = record.report.clone();
    machine.host.attach(record, None).is_damaged = damage.is_some();
    machine.recover(report, updates);
    if let Some(damage) = &damage {
        tracing::error!(
            "{damage}; it will be kept in {}",
            machine.host.storage.shelf(AttemptDir::Damaged).display()
        );
    }
    if !has_executor {
        machine.executor_gone(id, damage.or_else(|| last_words(&dir)).as_deref());
    }
}

/// The last line that an executor wrote to its standard error.
pub fn last_words(dir: &Path) -> Option<String> {
    Some(std::fs::read_to_string(dir.join(spool::LOG)).ok()?.lines().last()?.to_owned())
}

fn remove_ownerless(
    parent: &Cgroups,
    owned: &BTreeSet<String>,
    is_retired: bool,
) -> io::Result<()> {
    let is_attempt = |name: &&String| name.parse::<AttemptId>().is_ok();
    let names = parent.child_names()?;
    let ownerless: Vec<Cgroups> =
        names.difference(owned).filter(is_attempt).map(|name| parent.child(name)).collect();
    let parent = parent.clone();
    tokio::spawn(async move {
        for cgroups in ownerless {
            destroy_patiently(cgroups).await;
        }
        if is_retired {
            parent.remove_if_unused();
        }
    });
    Ok(())
}
