//! Looks after the GPUs: which are fit to be granted, and what to do when one reports an error.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, PoisonError},
};

use super::quarantine::{Case, Quarantine};
use crate::{
    gpu::{
        self, Found, Inventory, Owner, XidAction, XidRule,
        nvml::{Failure, Listing, Monitor, Readings, Trouble, Xid},
    },
    model::{BusyGpus, Withheld},
    os::accounts,
};

pub struct Care {
    pub inventory: Inventory,
    pub readings: Readings,
    /// By the UUID of the whole GPU: its latest error that needs nothing done.
    pub notes: BTreeMap<String, String>,
    /// Set only while the answer to a survey is being acted on.
    pub is_fresh: bool,
    /// Set while NVML does not work.
    outage: Option<Failure>,
    monitor: Option<Monitor>,
    is_paused: bool,
    quarantine: Quarantine,
    /// The quarantined GPUs that have been seen at these indexes since this agent started.
    let_go: BTreeMap<String, u32>,
    xid_rules: Vec<XidRule>,
    /// Looked up in the background, since that may wait for a directory server.
    names: Arc<Mutex<BTreeMap<u32, String>>>,
}

impl Care {
    pub fn new(
        inventory: Inventory,
        monitor: Option<Monitor>,
        quarantine: Quarantine,
        xid_rules: Vec<XidRule>,
    ) -> Self {
        let outage = inventory.problems.iter().find(|p| p.index().is_none()).cloned();
        let (readings, notes, let_go, names) = Default::default();
        let mut care = Self {
            inventory,
            readings,
            notes,
            is_fresh: false,
            outage,
            monitor,
            is_paused: false,
            quarantine,
            let_go,
            xid_rules,
            names,
        };
        care.list_quarantined();
        care
    }

    /// What is wrong with the driver, or with a GPU that it does not list.
    pub fn problem(&self) -> Option<String> {
        let problem = self.outage.as_ref().or(self.inventory.problems.first());
        let has_had_gpus = !self.inventory.found.is_empty();
        problem.filter(|p| has_had_gpus || !p.is_absent_driver()).map(Failure::to_string)
    }

    /// Says whether an answer will follow.
    pub fn ask_for_survey(&self) -> bool {
        self.monitor.as_ref().filter(|_| self.outage.is_none()).map(Monitor::survey).is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        let Some(monitor) = self.monitor.as_ref().filter(|_| is_paused != self.is_paused) else {
            return;
        };
        tracing::info!(
            "{} the driver",
            if is_paused { "drained: letting go of" } else { "opening" }
        );
        monitor.set_paused(is_paused);
        (self.is_paused, self.readings) = (is_paused, Readings::new());
    }

    pub fn listed(&mut self, mut listing: Listing) {
        // A healthy GPU may now be at an index that is skipped.
        if !self.let_go.is_empty() && self.have_indexes_moved(&listing) {
            self.let_go.clear();
            return self.tell_monitor();
        }
        let lost = self.keep_failed(&mut listing);
        for case in self.let_go.keys().filter_map(|uuid| self.quarantine.cases.get(uuid)) {
            listing.found.retain(|listed| listed.gpu.uuid != case.found.gpu.uuid);
            listing.found.push(case.found.clone());
        }
        match Inventory::new(self.inventory.config(), listing) {
            Ok(inventory) => {
                let news =
                    inventory.problems.iter().filter(|p| !self.inventory.problems.contains(p));
                news.for_each(|problem| tracing::warn!("{problem}"));
                if self.outage.take().is_some() {
                    tracing::info!("NVML works, and there are {} GPUs", inventory.found.len());
                }
                self.inventory = inventory;
                self.list_quarantined();
                lost.iter().for_each(|(uuid, why)| self.condemn(uuid, why));
            }
            Err(error) => self.down(Failure::Driver(error.to_string())),
        }
    }

    fn have_indexes_moved(&self, listing: &Listing) -> bool {
        self.inventory.found.iter().any(|Found { gpu, .. }| {
            match listing.found.iter().find(|listed| listed.gpu.uuid == gpu.uuid) {
                Some(listed) => listed.gpu.index != gpu.index,
                None => {
                    !self.quarantine.cases.contains_key(&gpu.uuid)
                        && listing.problems.iter().all(|problem| problem.index() != Some(gpu.index))
                }
            }
        })
    }

    /// A GPU that we know stays ours, and fenced, while it fails. Gives those that are lost, with why.
    fn keep_failed(&self, listing: &mut Listing) -> Vec<(String, String)> {
        let mut lost = Vec::new();
        for known in &self.inventory.found {
            let failure = listing.problems.iter().find(|p| p.index() == Some(known.gpu.index));
            if let Some(Failure::Gpu { cause, is_lost, .. }) = failure
                && listing.found.iter().all(|listed| listed.gpu.uuid != known.gpu.uuid)
            {
                listing.found.push(known.clone());
                lost.extend(is_lost.then(|| (known.gpu.uuid.clone(), cause.clone())));
            }
        }
        lost
    }

    /// Lets go of those that NVML has listed, and shows the others, unless a GPU has taken their node.
    fn list_quarantined(&mut self) {
        let found = &mut self.inventory.found;
        for (uuid, case) in &mut self.quarantine.cases {
            if let Some(listed) = found.iter().find(|found| found.gpu.uuid == *uuid) {
                case.found = listed.clone();
                self.let_go.insert(uuid.clone(), listed.gpu.index);
            } else if found.iter().all(|other| other.gpu.minor != case.found.gpu.minor) {
                while found.iter().any(|other| other.gpu.index == case.found.gpu.index) {
                    case.found.gpu.index += 1;
                }
                found.push(case.found.clone());
            }
        }
        found.sort_by_key(|found| found.gpu.index);
        self.tell_monitor();
    }

    fn tell_monitor(&self) {
        self.monitor
            .iter()
            .for_each(|monitor| monitor.let_go_of(self.let_go.values().copied().collect()));
    }

    pub fn down(&mut self, failure: Failure) {
        if self.outage.as_ref() != Some(&failure) {
            tracing::warn!("no GPU is granted for now: {failure}");
        }
        (self.outage, self.readings) = (Some(failure), Readings::new());
    }

    pub fn surveyed(&mut self, readings: Readings) {
        for (uuid, reading) in &readings {
            if let Some(Trouble::Fault(why)) = &reading.trouble {
                self.condemn(uuid, why);
            }
        }
        self.readings = readings;
    }

    /// No launch relies on this, since each waits for a survey of its own.
    pub fn forget_processes(&mut self, gpus: &[String]) {
        for uuid in gpus {
            self.readings.entry(uuid.clone()).and_modify(|reading| {
                reading.processes.retain(|&(pid, _)| !matches!(gpu::owner_of(pid), Owner::Unseen));
            });
        }
    }

    /// Gives the GPUs on whose tasks it should be noted, with the note.
    pub fn xid(&mut self, Xid { gpu, number, gpu_instance }: Xid) -> Option<(Vec<String>, String)> {
        let (found, text) =
            (self.inventory.whole_of(&gpu)?, format!("the driver reported XID {number}"));
        let action = XidAction::of(number, &self.xid_rules);
        tracing::info!("{text} on {gpu}");
        match action {
            XidAction::Task => {
                let instances = found.instances.iter().flatten();
                let hit = instances
                    .filter(|instance| gpu_instance.is_none_or(|id| id == instance.gpu_instance));
                let units = hit.map(|instance| instance.gpu.uuid.clone()).chain([gpu.clone()]);
                return Some((units.collect(), format!("{text} on {gpu}")));
            }
            XidAction::Gpu => _ = self.notes.insert(gpu, text),
            XidAction::Quarantine => self.condemn(&gpu, &text),
            XidAction::Ignore => {}
        }
        None
    }

    fn condemn(&mut self, uuid: &str, why: &str) {
        let Some(found) = self.inventory.whole_of(uuid).cloned() else { return };
        let uuid = found.gpu.uuid.clone();
        if !self.quarantine.cases.contains_key(&uuid) {
            tracing::error!(
                "quarantining {uuid}: {why}\n  help: once it is mended, run `berth gpus resume {uuid}`"
            );
            self.let_go.insert(uuid.clone(), found.gpu.index);
            self.quarantine.cases.insert(uuid, Case { found, why: why.to_owned() });
            self.quarantine.store();
            self.tell_monitor();
        }
    }

    pub fn resume(&mut self, uuid: &str) {
        let Some(uuid) = self.inventory.whole_of(uuid).map(|found| found.gpu.uuid.clone()) else {
            return;
        };
        if self.quarantine.cases.remove(&uuid).is_some() {
            tracing::info!("lifting the quarantine of {uuid}");
            self.quarantine.store();
            self.let_go.remove(&uuid);
            self.notes.remove(&uuid);
            self.readings.retain(|unit, _| {
                self.inventory.whole_of(unit).is_some_and(|found| found.gpu.uuid != uuid)
            });
            self.tell_monitor();
            self.monitor.iter().for_each(Monitor::list_anew);
        }
    }

    /// `claimed` are those that another agent on this host has granted.
    pub fn withheld(&self, unheld: &[String], mut claimed: BusyGpus) -> BusyGpus {
        let unheld: BTreeSet<&String> = unheld.iter().collect();
        for found in &self.inventory.found {
            for uuid in found.units().map(|unit| &unit.uuid) {
                if let Some(Case { why, .. }) = self.quarantine.cases.get(&found.gpu.uuid) {
                    claimed
                        .insert(uuid.clone(), Withheld { why: why.clone(), is_quarantined: true });
                } else if let Some(why) = self.objection(found, uuid, unheld.contains(uuid)) {
                    claimed.entry(uuid.clone()).or_insert(Withheld::busy(why));
                }
            }
        }
        claimed
    }

    fn objection(&self, whole: &Found, uuid: &str, is_unheld: bool) -> Option<String> {
        if let Some(outage) = &self.outage {
            return Some(outage.to_string());
        }
        let failure = self.inventory.problems.iter().find(|p| p.index() == Some(whole.gpu.index));
        if let Some(Failure::Gpu { cause, .. }) = failure {
            return Some(cause.clone());
        }
        let reading = self.readings.get(uuid)?;
        match &reading.trouble {
            Some(Trouble::Silent) => Some("NVML does not answer for it".to_owned()),
            Some(Trouble::Fault(why) | Trouble::Unreadable(why) | Trouble::Driver(why)) => {
                Some(why.clone())
            }
            None => reading.processes.iter().find_map(|&(pid, _)| match gpu::owner_of(pid) {
                Owner::Stranger { uid } => {
                    Some(format!("used by pid {pid} of {}, outside Berth", self.name_of(uid)))
                }
                Owner::Attempt(_) if is_unheld => {
                    Some(format!("used by pid {pid}, of a task that does not hold it here"))
                }
                Owner::Unseen if is_unheld => {
                    Some(format!("NVML lists pid {pid}, which has ended or cannot be seen"))
                }
                _ => None,
            }),
        }
    }

    fn name_of(&self, uid: u32) -> String {
        let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        let look_up = || {
            let names = self.names.clone();
            tokio::task::spawn_blocking(move || {
                let name = accounts::name_of(uid);
                names.lock().unwrap_or_else(PoisonError::into_inner).insert(uid, name);
            });
            uid.to_string()
        };
        names.entry(uid).or_insert_with(look_up).clone()
    }
}
