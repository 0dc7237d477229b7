//! Looks after the GPUs: which are fit to be granted, and what to do when one reports an error.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::{Arc, Mutex, PoisonError},
};

use super::quarantine::{Case, Quarantine};
use crate::{
    gpu::{
        self, DetectedGpu, Inventory, Owner, XidAction, XidRule,
        nvml::{Failure, GpuProcess, HealthProblem, Listing, Monitor, Readings, Xid},
    },
    model::{BusyGpus, Withheld},
    os::accounts,
};

pub struct GpuHealth {
    pub inventory: Inventory,
    /// By the UUID of the whole GPU: its latest error that needs nothing done.
    pub notes: BTreeMap<String, String>,
    /// Set only while the answer to a survey is being acted on.
    pub is_fresh: bool,
    /// Set while a new process cannot use the driver.
    outage: Option<Failure>,
    monitor: Option<Monitor>,
    is_paused: bool,
    quarantine: Quarantine,
    xid_rules: Vec<XidRule>,
    /// Looked up in the background, since that may wait for a directory server.
    names: Arc<Mutex<BTreeMap<u32, String>>>,
}

impl GpuHealth {
    pub fn new(
        inventory: Inventory,
        monitor: Option<Monitor>,
        quarantine: Quarantine,
        xid_rules: Vec<XidRule>,
    ) -> Self {
        let mut care = Self {
            outage: inventory.problems.iter().find(|p| p.index().is_none()).cloned(),
            inventory,
            notes: BTreeMap::new(),
            is_fresh: false,
            monitor,
            is_paused: false,
            quarantine,
            xid_rules,
            names: Arc::default(),
        };
        care.on_new_inventory();
        care
    }

    /// What is wrong with the driver, or else with each GPU that is not offered as it should be.
    pub fn problem(&self) -> Option<String> {
        if let Some(outage) = &self.outage {
            let has_had_gpus = !self.inventory.found.is_empty();
            return (has_had_gpus || !outage.is_absent_driver()).then(|| outage.to_string());
        }
        let problems: Vec<String> =
            self.inventory.problems.iter().map(Failure::to_string).collect();
        (!problems.is_empty()).then(|| problems.join("\n"))
    }

    pub fn is_down(&self) -> bool {
        self.outage.is_some()
    }

    /// Asks for fresh readings. Returns false if no NVML is in use, so that no reply will come.
    pub fn ask_for_survey(&self) -> bool {
        if let Some(monitor) = &self.monitor {
            monitor.survey();
        }
        self.monitor.is_some()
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
        self.is_paused = is_paused;
        self.inventory.readings.clear();
    }

    pub fn listed(&mut self, mut listing: Listing) {
        // Kept even if this listing is refused, since each GPU's first reading comes only once.
        self.inventory.readings.append(&mut listing.readings);
        let mut inventory = match Inventory::new(self.inventory.config(), listing) {
            Ok(inventory) => inventory,
            Err(error) => return self.down(Failure::Driver(error.to_string())),
        };
        for problem in inventory.problems.iter().filter(|p| !self.inventory.problems.contains(p)) {
            tracing::warn!("{problem}");
        }
        if self.outage.take().is_some() {
            tracing::info!("NVML works, and there are {} GPUs", inventory.found.len());
        }
        inventory.readings = std::mem::take(&mut self.inventory.readings);
        self.inventory = inventory;
        self.on_new_inventory();
    }

    fn on_new_inventory(&mut self) {
        let mut readings = std::mem::take(&mut self.inventory.readings);
        readings.retain(|unit, _| {
            self.inventory.whole_of(unit).is_some_and(|whole| {
                self.failure_of(whole).is_none()
                    && !self.quarantine.cases.contains_key(&whole.gpu.uuid)
            })
        });
        self.surveyed(readings);
        for found in self.inventory.found.clone() {
            if let Some(Failure::Gpu { cause, is_lost: true, .. }) =
                self.failure_of(&found).cloned()
            {
                self.condemn(&found.gpu.uuid, &cause);
            }
        }
        self.show_quarantined();
    }

    fn failure_of(&self, whole: &DetectedGpu) -> Option<&Failure> {
        self.inventory.problems.iter().find(|problem| problem.index() == Some(whole.gpu.index))
    }

    /// They are not opened, so each is shown as it was last seen, in the place that the driver now
    /// gives it. One that the driver no longer lists is shown too, unless a GPU has taken its node.
    fn show_quarantined(&mut self) {
        let found = &mut self.inventory.found;
        for (uuid, case) in &self.quarantine.cases {
            let mut shown = case.found.clone();
            if let Some(listed) = found.iter_mut().find(|found| found.gpu.uuid == *uuid) {
                shown.set_place(listed.gpu.index, listed.gpu.minor);
                shown.bus_id = listed.bus_id.take();
                *listed = shown;
            } else if found.iter().all(|other| other.gpu.minor != shown.gpu.minor) {
                while found.iter().any(|other| other.gpu.index == shown.gpu.index) {
                    shown.set_place(shown.gpu.index + 1, shown.gpu.minor);
                }
                found.push(shown);
            }
        }
        found.sort_by_key(|found| found.gpu.index);
    }

    fn store_quarantine(&self) {
        self.quarantine.store();
        if let Some(monitor) = &self.monitor {
            monitor.set_quarantined(self.quarantine.gpus());
        }
    }

    pub fn down(&mut self, failure: Failure) {
        if self.outage.as_ref() != Some(&failure) {
            tracing::warn!("no GPU is granted for now: {failure}");
        }
        self.outage = Some(failure);
    }

    pub fn surveyed(&mut self, mut readings: Readings) {
        for (uuid, reading) in &readings {
            if let Some(HealthProblem::Fault(why)) = &reading.trouble {
                self.condemn(uuid, why);
            }
        }
        self.inventory.readings.append(&mut readings);
    }

    /// No launch relies on this, since each waits for a survey of its own.
    pub fn forget_processes(&mut self, gpus: &[String]) {
        for uuid in gpus {
            if let Some(reading) = self.inventory.readings.get_mut(uuid) {
                reading.processes.retain(|process| gpu::owner_of(process.pid) != Owner::Unseen);
            }
        }
    }

    /// Gives the GPUs on whose tasks it should be noted, with the note.
    pub fn xid(&mut self, xid: Xid) -> Option<(Vec<String>, String)> {
        let found = self.inventory.whole_of(&xid.gpu)?;
        let whole = found.gpu.uuid.clone();
        let text = format!("the driver reported XID {}", xid.number);
        tracing::info!("{text} on {}", xid.gpu);
        match XidAction::of(xid.number, &self.xid_rules) {
            XidAction::Task => {
                let mut units = vec![xid.gpu.clone()];
                for instance in found.instances.iter().flatten().filter(|_| xid.gpu == whole) {
                    if xid.gpu_instance.is_none_or(|id| id == instance.gpu_instance) {
                        units.push(instance.gpu.uuid.clone());
                    }
                }
                return Some((units, format!("{text} on {}", xid.gpu)));
            }
            XidAction::Gpu => _ = self.notes.insert(whole, text),
            XidAction::Quarantine => self.condemn(&whole, &text),
            XidAction::Ignore => {}
        }
        None
    }

    fn condemn(&mut self, uuid: &str, why: &str) {
        let Some(found) = self.inventory.whole_of(uuid).cloned() else { return };
        let uuid = found.gpu.uuid.clone();
        if let Entry::Vacant(place) = self.quarantine.cases.entry(uuid.clone()) {
            tracing::error!(
                "quarantining {uuid}: {why}\n  help: once it is mended, run `berth gpus resume {uuid}`"
            );
            place.insert(Case { found, why: why.to_owned() });
            self.store_quarantine();
        }
    }

    /// The GPU serves again once it has been opened and read.
    pub fn resume(&mut self, uuid: &str) {
        let Some(found) = self.inventory.whole_of(uuid).cloned() else { return };
        if self.quarantine.cases.remove(&found.gpu.uuid).is_some() {
            tracing::info!("lifting the quarantine of {}", found.gpu.uuid);
            self.store_quarantine();
            self.notes.remove(&found.gpu.uuid);
            self.inventory.readings.retain(|unit, _| found.units().all(|own| own.uuid != *unit));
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

    fn objection(&self, whole: &DetectedGpu, uuid: &str, is_unheld: bool) -> Option<String> {
        match self.outage.as_ref().or(self.failure_of(whole)) {
            Some(Failure::Gpu { cause, .. }) => return Some(cause.clone()),
            Some(failure) => return Some(failure.to_string()),
            None => {}
        }
        let Some(reading) = self.inventory.readings.get(uuid) else {
            let is_expected = self.monitor.is_some() && !self.is_paused;
            return is_expected.then(|| "it is being opened".to_owned());
        };
        match &reading.trouble {
            Some(trouble) => Some(trouble.why().to_owned()),
            None => reading.processes.iter().find_map(|p| self.objection_to_process(p, is_unheld)),
        }
    }

    fn objection_to_process(&self, process: &GpuProcess, is_unheld: bool) -> Option<String> {
        let pid = process.pid;
        let is_harmless = || gpu::is_harmless(process, &self.inventory.config().ignored_programs);
        match gpu::owner_of(pid) {
            Owner::Stranger { uid } if !is_harmless() => {
                Some(format!("used by pid {pid} of {}, outside Berth", self.name_of(uid)))
            }
            Owner::Attempt(_) if is_unheld => {
                Some(format!("used by pid {pid}, of a task that does not hold it here"))
            }
            Owner::Unseen if is_unheld && !is_harmless() => {
                Some(format!("NVML lists pid {pid}, which has ended or cannot be seen"))
            }
            _ => None,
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
