//! The supervisor's state for each GPU, and how a new probe's list is merged into it.

use super::{
    Failure, HealthProblem, Quarantined, Reading, Readings, protocol::Opened, worker::Worker,
};
use crate::gpu::{DetectedGpu, detected::GpuIdentity};

pub struct TrackedGpu {
    pub identity: GpuIdentity,
    /// The GPU as it was when last opened or, before that, as far as `identity` tells.
    pub found: DetectedGpu,
    /// See [`Opened::sleeps`].
    pub sleeps: bool,
    /// `None` while the GPU is to stay closed.
    pub worker: Option<Worker>,
    pub state: State,
}

#[derive(PartialEq)]
pub enum State {
    Closed,
    Opening,
    Open,
    /// The GPU is open, and has not yet answered the sample with that number.
    Sampling(u64),
    Failed {
        cause: String,
        is_lost: bool,
    },
}

impl TrackedGpu {
    pub fn new(identity: GpuIdentity) -> Self {
        Self {
            found: identity.to_detected(),
            identity,
            sleeps: false,
            worker: None,
            state: State::Closed,
        }
    }

    /// Whether a new probe's entry is this GPU. The index is not compared, since it can change.
    fn is_same_gpu(&self, identity: &GpuIdentity) -> bool {
        let uuids = self.identity.uuid.as_ref().zip(identity.uuid.as_ref());
        self.identity.minor == identity.minor
            && self.identity.bus_id == identity.bus_id
            && uuids.is_none_or(|(known, listed)| known.eq_ignore_ascii_case(listed))
    }

    fn set_index(&mut self, index: u32) {
        self.identity.index = index;
        self.found.set_index_and_minor(index, self.identity.minor);
    }

    fn learn_uuid(&mut self, uuid: &str) {
        if self.identity.uuid.is_none() {
            self.identity.uuid = Some(uuid.to_owned());
            self.found.gpu.uuid = uuid.to_owned();
        }
    }

    /// After a boot, a GPU's UUID is unknown until it is opened, and a quarantined GPU must not be.
    /// So a GPU at the PCI address of a quarantined one is assumed to be that one.
    pub fn adopt_quarantined_uuid(&mut self, quarantined: &Quarantined) {
        let is_here = |bus_id: &Option<String>| bus_id.is_some() && *bus_id == self.identity.bus_id;
        if let Some((uuid, _)) = quarantined.iter().find(|(_, bus_id)| is_here(bus_id)) {
            self.learn_uuid(uuid);
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Sampling(_))
    }

    pub fn close(&mut self) {
        self.worker = None;
        self.state = State::Closed;
    }

    /// Returns the GPU's first readings.
    pub fn on_opened(&mut self, Opened { found, sleeps, readings }: Opened) -> Readings {
        self.identity.uuid = Some(found.gpu.uuid.clone());
        self.found = found;
        self.sleeps = sleeps;
        self.state = State::Open;
        self.set_index(self.identity.index);
        readings
    }

    pub fn on_failed(&mut self, failure: Failure) {
        self.state = match failure {
            // A lost GPU is quarantined by its UUID, so it cannot count as lost without one.
            Failure::Gpu { cause, is_lost, .. } => {
                State::Failed { cause, is_lost: is_lost && self.identity.uuid.is_some() }
            }
            Failure::Library(cause) | Failure::Driver(cause) => {
                State::Failed { cause: format!("NVML does not work: {cause}"), is_lost: false }
            }
            other => State::Failed { cause: other.to_string(), is_lost: false },
        };
    }

    pub fn problem(&self) -> Option<Failure> {
        let index = self.identity.index;
        match &self.state {
            State::Closed | State::Open | State::Sampling(_) => None,
            State::Opening => Some(Failure::Waking(index)),
            State::Failed { cause, is_lost } => {
                Some(Failure::Gpu { index, cause: cause.clone(), is_lost: *is_lost })
            }
        }
    }

    /// The readings that a sample gets for this GPU if it does not answer in time.
    pub fn late_readings(&self) -> Readings {
        let problem = Some(HealthProblem::Unfit("NVML does not answer for it".to_owned()));
        let late = Reading { problem, ..Reading::default() };
        self.found.units().map(|unit| (unit.uuid.clone(), late.clone())).collect()
    }
}

/// Merges a probe's list into `gpus`. Returns the failures in `unidentified` whose index belongs to
/// no GPU that is already known.
pub fn merge_probe(
    gpus: &mut Vec<TrackedGpu>,
    identities: Vec<GpuIdentity>,
    mut unidentified: Vec<Failure>,
) -> Vec<Failure> {
    let is_identified = |gpus: &[TrackedGpu], failure: &Failure| {
        gpus.iter().any(|tracked| Some(tracked.identity.index) == failure.index())
    };
    let has_addresses = gpus.iter().any(|tracked| tracked.identity.bus_id.is_some());
    if has_addresses
        && !unidentified.is_empty()
        && unidentified.iter().all(|failure| is_identified(gpus, failure))
    {
        // The probe has failed only on GPUs that are already known. Ignore its list, since nothing
        // shows whether the indexes in it have shifted.
        return Vec::new();
    }
    let mut known = std::mem::take(gpus);
    for identity in identities {
        let mut tracked = match known.iter().position(|tracked| tracked.is_same_gpu(&identity)) {
            Some(position) => known.remove(position),
            None => TrackedGpu::new(identity.clone()),
        };
        tracked.set_index(identity.index);
        if let Some(uuid) = &identity.uuid {
            tracked.learn_uuid(uuid);
        }
        gpus.push(tracked);
    }
    for missing in known {
        let GpuIdentity { index, minor, bus_id, .. } = &missing.identity;
        let is_replaced = |tracked: &TrackedGpu| {
            tracked.identity.minor == *minor || tracked.identity.bus_id == *bus_id
        };
        if let Some(position) =
            unidentified.iter().position(|failure| failure.index() == Some(*index))
        {
            unidentified.remove(position);
            gpus.push(missing);
        } else if bus_id.is_some() && !gpus.iter().any(is_replaced) {
            // The GPU has fallen off the bus. It keeps its index, or else the indexes in
            // `--gpu-devices` would select other GPUs.
            for later in gpus.iter_mut().filter(|tracked| tracked.identity.index >= *index) {
                later.set_index(later.identity.index + 1);
            }
            gpus.push(missing);
        }
    }
    gpus.sort_by_key(|tracked| tracked.identity.index);
    unidentified
}
