//! Decides from NVML's reports which GPUs are fit to be granted, and what each XID error leads to.
//!
//! This runs on the event loop's thread and touches no file.

use std::{collections::BTreeMap, mem, sync::Arc};

use super::{
    quarantine::{Quarantine, QuarantinedGpu},
    readings::{self, GpuReading, GpuReadings, OwnedProcess},
};
use crate::{
    gpu::{
        DetectedGpu, Inventory, Owner, XidAction, XidRule,
        nvml::{Failure, HealthProblem, Listing, Monitor, SampleScope, Xid},
    },
    model::{AttemptId, BusyGpus, Withheld},
    os::accounts,
};

/// A "unit" below is what can be granted: a whole GPU, or a MIG instance of one.
pub struct GpuHealth {
    /// Shared with the launches that are under way.
    inventory: Arc<Inventory>,
    /// The latest reading of each unit that NVML has open.
    readings: GpuReadings,
    /// By the UUID of the whole GPU, its latest error that calls for no action.
    notes: BTreeMap<String, String>,
    /// Set while a new process cannot use the driver.
    driver_failure: Option<Failure>,
    /// `None` if the GPUs are simulated, or the agent manages none.
    monitor: Option<Monitor>,
    is_paused: bool,
    quarantine: Quarantine,
    xid_rules: Vec<XidRule>,
}

/// An error that the task on a GPU has itself caused.
pub struct TaskGpuError {
    /// The units whose tasks it concerns.
    pub gpus: Vec<String>,
    pub note: String,
}

impl GpuHealth {
    /// Blocks, and is for startup.
    pub fn new(
        mut inventory: Inventory,
        monitor: Option<Monitor>,
        quarantine: Quarantine,
        xid_rules: Vec<XidRule>,
    ) -> Self {
        let first_readings = mem::take(&mut inventory.readings);
        let readings = readings::find_owners(first_readings, &inventory.config().ignored_programs);
        add_quarantined_gpus(&mut inventory.gpus, &quarantine);
        let mut health = Self {
            driver_failure: inventory.problems.iter().find(|p| p.index().is_none()).cloned(),
            inventory: Arc::new(inventory),
            readings,
            notes: BTreeMap::new(),
            monitor,
            is_paused: false,
            quarantine,
            xid_rules,
        };
        health.check_new_inventory();
        health
    }

    pub fn inventory(&self) -> &Arc<Inventory> {
        &self.inventory
    }

    pub fn reading_of(&self, unit: &str) -> Option<&GpuReading> {
        self.readings.get(unit)
    }

    pub fn note_on(&self, whole: &str) -> Option<&String> {
        self.notes.get(whole)
    }

    /// What is wrong with the driver, or else with each GPU that cannot be offered. A host that has
    /// never had a driver has no problem.
    pub fn problem(&self) -> Option<String> {
        if let Some(failure) = &self.driver_failure {
            let has_had_gpus = !self.inventory.gpus.is_empty();
            return (has_had_gpus || !failure.is_absent_driver()).then(|| failure.to_string());
        }
        let problems: Vec<String> =
            self.inventory.problems.iter().map(Failure::to_string).collect();
        (!problems.is_empty()).then(|| problems.join("\n"))
    }

    pub fn is_driver_down(&self) -> bool {
        self.driver_failure.is_some()
    }

    /// Asks for fresh readings. Returns false if no NVML is in use, so that no reply will come.
    pub fn request_sample(&self, scope: SampleScope) -> bool {
        if let Some(monitor) = &self.monitor {
            monitor.request_sample(scope);
        }
        self.monitor.is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// While paused, the agent keeps the driver closed, so that an operator can reset or reload it.
    pub fn set_paused(&mut self, is_paused: bool) {
        let Some(monitor) = &self.monitor else { return };
        if is_paused == self.is_paused {
            return;
        }
        if is_paused {
            tracing::info!("drained: letting go of the driver");
        } else {
            tracing::info!("opening the driver");
        }
        monitor.set_paused(is_paused);
        self.is_paused = is_paused;
        self.readings.clear();
    }

    pub fn on_listed(&mut self, listing: Listing, mut first_readings: GpuReadings) {
        // Kept even if the listing is refused below, since a GPU's first reading comes only once.
        self.readings.append(&mut first_readings);
        let mut inventory = match Inventory::new(self.inventory.config(), listing) {
            Ok(inventory) => inventory,
            Err(error) => return self.on_driver_down(Failure::Driver(error.to_string())),
        };
        for problem in &inventory.problems {
            if !self.inventory.problems.contains(problem) {
                tracing::warn!("{problem}");
            }
        }
        if self.driver_failure.take().is_some() {
            tracing::info!("NVML works, and there are {} GPUs", inventory.gpus.len());
        }
        add_quarantined_gpus(&mut inventory.gpus, &self.quarantine);
        self.inventory = Arc::new(inventory);
        self.check_new_inventory();
    }

    /// Drops the readings of the GPUs that are no longer open, and quarantines those that are lost.
    fn check_new_inventory(&mut self) {
        let inventory = self.inventory.clone();
        let is_open = |whole: &DetectedGpu| {
            failure_of(&inventory, whole).is_none()
                && !self.quarantine.entries().contains_key(&whole.gpu.uuid)
        };
        let mut readings = mem::take(&mut self.readings);
        readings.retain(|unit, _| inventory.physical_gpu_of(unit).is_some_and(is_open));
        self.on_readings(readings);
        for whole in &inventory.gpus {
            if let Some(Failure::Gpu { cause, is_lost: true, .. }) = failure_of(&inventory, whole) {
                self.quarantine_gpu(&whole.gpu.uuid, cause);
            }
        }
    }

    pub fn on_driver_down(&mut self, failure: Failure) {
        if self.driver_failure.as_ref() != Some(&failure) {
            tracing::warn!("no GPU is granted for now: {failure}");
        }
        self.driver_failure = Some(failure);
    }

    pub fn on_readings(&mut self, mut readings: GpuReadings) {
        for (unit, reading) in &readings {
            if let Some(HealthProblem::Fault(why)) = &reading.problem {
                self.quarantine_gpu(unit, why);
            }
        }
        self.readings.append(&mut readings);
    }

    /// Call this after a teardown. The last sample may still list the attempt's processes, and its
    /// GPUs would look busy until the next. A launch waits for a new sample in any case.
    pub fn forget_processes_of(&mut self, attempt: AttemptId, gpus: &[String]) {
        let ended = [Owner::Attempt(attempt), Owner::Unknown];
        for unit in gpus {
            if let Some(reading) = self.readings.get_mut(unit) {
                reading.processes.retain(|process| !ended.contains(&process.owner));
            }
        }
    }

    /// Acts on the error, or returns it if it is a task's own.
    pub fn on_xid(&mut self, xid: Xid) -> Option<TaskGpuError> {
        let whole = self.inventory.physical_gpu_of(&xid.gpu)?;
        let whole_uuid = whole.gpu.uuid.clone();
        let text = format!("the driver reported XID {}", xid.number);
        tracing::info!("{text} on {}", xid.gpu);
        match XidAction::of(xid.number, &self.xid_rules) {
            XidAction::Task => {
                let note = format!("{text} on {}", xid.gpu);
                return Some(TaskGpuError { gpus: units_affected_by(&xid, whole), note });
            }
            XidAction::Gpu => {
                self.notes.insert(whole_uuid, text);
            }
            XidAction::Quarantine => self.quarantine_gpu(&whole_uuid, &text),
            XidAction::Ignore => {}
        }
        None
    }

    /// Quarantines the whole GPU that `unit` is, or is part of.
    pub fn quarantine_gpu(&mut self, unit: &str, why: &str) {
        let Some(whole) = self.inventory.physical_gpu_of(unit) else { return };
        let uuid = &whole.gpu.uuid;
        if self.quarantine.entries().contains_key(uuid) {
            return;
        }
        tracing::error!(
            "quarantining {uuid}: {why}\n  help: once it is mended, run `berth gpus resume {uuid}`"
        );
        self.quarantine.add(QuarantinedGpu { found: whole.clone(), why: why.to_owned() });
        self.send_quarantine_to_monitor();
    }

    /// The GPU is granted again once NVML has opened it and read it.
    pub fn lift_quarantine(&mut self, unit: &str) {
        let Some(whole) = self.inventory.physical_gpu_of(unit) else { return };
        if self.quarantine.remove(&whole.gpu.uuid) {
            tracing::info!("lifting the quarantine of {}", whole.gpu.uuid);
            self.send_quarantine_to_monitor();
            self.notes.remove(&whole.gpu.uuid);
            for unit in whole.units() {
                self.readings.remove(&unit.uuid);
            }
        }
    }

    fn send_quarantine_to_monitor(&self) {
        if let Some(monitor) = &self.monitor {
            monitor.set_quarantined(self.quarantine.gpus());
        }
    }

    pub fn is_quarantine_stored(&self) -> bool {
        self.quarantine.is_stored()
    }

    pub async fn until_quarantine_stored(&self) {
        self.quarantine.until_stored().await;
    }

    /// Adds the units that are unfit to `claimed`, the ones that another agent has granted. For the
    /// reason shown, a quarantine comes before a claim, and a claim before anything else.
    pub fn withheld(&self, unheld: &[String], claimed: BusyGpus) -> BusyGpus {
        let mut withheld = claimed;
        for whole in &self.inventory.gpus {
            let quarantined = self.quarantine.entries().get(&whole.gpu.uuid);
            for unit in whole.units().map(|unit| &unit.uuid) {
                if let Some(QuarantinedGpu { why, .. }) = quarantined {
                    withheld
                        .insert(unit.clone(), Withheld { why: why.clone(), is_quarantined: true });
                } else if let Some(why) = self.why_unfit(whole, unit, unheld.contains(unit)) {
                    withheld.entry(unit.clone()).or_insert(Withheld::busy(why));
                }
            }
        }
        withheld
    }

    fn why_unfit(&self, whole: &DetectedGpu, unit: &str, is_unheld: bool) -> Option<String> {
        match self.driver_failure.as_ref().or(failure_of(&self.inventory, whole)) {
            Some(Failure::Gpu { cause, .. }) => return Some(cause.clone()),
            Some(failure) => return Some(failure.to_string()),
            None => {}
        }
        let Some(reading) = self.readings.get(unit) else {
            let is_reading_expected = self.monitor.is_some() && !self.is_paused;
            return is_reading_expected.then(|| "it is being opened".to_owned());
        };
        match &reading.problem {
            Some(problem) => Some(problem.message().to_owned()),
            None => reading.processes.iter().find_map(|process| why_busy(process, is_unheld)),
        }
    }
}

fn failure_of<'a>(inventory: &'a Inventory, whole: &DetectedGpu) -> Option<&'a Failure> {
    inventory.problems.iter().find(|problem| problem.index() == Some(whole.gpu.index))
}

/// Why the process keeps its GPU from being granted, if it does.
fn why_busy(process: &OwnedProcess, is_unheld: bool) -> Option<String> {
    let pid = process.pid;
    match process.owner {
        _ if process.is_harmless => None,
        Owner::External { uid } => {
            let user = accounts::resolver().last_known_name(uid);
            Some(format!("used by pid {pid} of {user}, outside Berth"))
        }
        Owner::Attempt(_) if is_unheld => {
            Some(format!("used by pid {pid}, of a task that does not hold it here"))
        }
        Owner::Unknown if is_unheld => {
            Some(format!("NVML lists pid {pid}, which has ended or cannot be seen"))
        }
        _ => None,
    }
}

/// An XID that names a divided GPU concerns the MIG instances in the GPU instance that it gives,
/// or all of them if it gives none.
fn units_affected_by(xid: &Xid, whole: &DetectedGpu) -> Vec<String> {
    let mut units = vec![xid.gpu.clone()];
    if xid.gpu == whole.gpu.uuid {
        for instance in whole.instances.iter().flatten() {
            if xid.gpu_instance.is_none_or(|id| id == instance.gpu_instance) {
                units.push(instance.gpu.uuid.clone());
            }
        }
    }
    units
}

/// NVML does not open a quarantined GPU, so that is listed as it was last seen, at the index that
/// the driver now gives it. One that the driver has lost is added too, unless another GPU has taken
/// its device node.
fn add_quarantined_gpus(found: &mut Vec<DetectedGpu>, quarantine: &Quarantine) {
    for (uuid, quarantined) in quarantine.entries() {
        let mut shown = quarantined.found.clone();
        if let Some(listed) = found.iter_mut().find(|listed| listed.gpu.uuid == *uuid) {
            shown.set_index_and_minor(listed.gpu.index, listed.gpu.minor);
            shown.bus_id = listed.bus_id.take();
            *listed = shown;
        } else if found.iter().all(|other| other.gpu.minor != shown.gpu.minor) {
            while found.iter().any(|other| other.gpu.index == shown.gpu.index) {
                shown.set_index_and_minor(shown.gpu.index + 1, shown.gpu.minor);
            }
            found.push(shown);
        }
    }
    found.sort_by_key(|gpu| gpu.gpu.index);
}
