//! What the supervisor knows of one GPU.

use super::{
    Failure, HealthProblem, Quarantined, Reading, Readings, process::Opened, worker::Worker,
};
use crate::gpu::{DetectedGpu, cards::Card};

pub const HANGS: &str = "NVML hangs on it";

pub struct Slot {
    pub card: Card,
    /// As it was last opened, or else as far as the card tells.
    pub found: DetectedGpu,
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
    /// It is open, and has yet to answer the survey with that number.
    Surveying(u64),
    Failed {
        cause: String,
        is_lost: bool,
    },
}

impl Slot {
    pub fn new(card: Card) -> Self {
        Self { found: card.found(), card, sleeps: false, worker: None, state: State::Closed }
    }

    /// Whether a new probe's card is this GPU. Its index may have changed.
    fn is(&self, card: &Card) -> bool {
        let uuids = self.card.uuid.as_ref().zip(card.uuid.as_ref());
        self.card.minor == card.minor
            && self.card.bus_id == card.bus_id
            && uuids.is_none_or(|(known, listed)| known.eq_ignore_ascii_case(listed))
    }

    fn set_index(&mut self, index: u32) {
        self.card.index = index;
        self.found.set_place(index, self.card.minor);
    }

    fn learn_uuid(&mut self, uuid: &str) {
        if self.card.uuid.is_none() {
            self.card.uuid = Some(uuid.to_owned());
            self.found.gpu.uuid = uuid.to_owned();
        }
    }

    /// After a boot, a GPU would have to be opened to tell its UUID. So one that is at the address of
    /// a quarantined GPU is taken to be that.
    pub fn recognise(&mut self, quarantined: &Quarantined) {
        let is_here = |bus_id: &Option<String>| bus_id.is_some() && *bus_id == self.card.bus_id;
        if let Some((uuid, _)) = quarantined.iter().find(|(_, bus_id)| is_here(bus_id)) {
            self.learn_uuid(uuid);
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Surveying(_))
    }

    pub fn close(&mut self) {
        self.worker = None;
        self.state = State::Closed;
    }

    /// Gives its first readings.
    pub fn on_opened(&mut self, Opened { found, sleeps, readings }: Opened) -> Readings {
        self.card.uuid = Some(found.gpu.uuid.clone());
        self.found = found;
        self.sleeps = sleeps;
        self.state = State::Open;
        self.set_index(self.card.index);
        readings
    }

    pub fn on_failed(&mut self, failure: Failure) {
        self.state = match failure {
            // A quarantine goes by UUID.
            Failure::Gpu { cause, is_lost, .. } => {
                State::Failed { cause, is_lost: is_lost && self.card.uuid.is_some() }
            }
            Failure::Library(cause) | Failure::Driver(cause) => {
                State::Failed { cause: format!("NVML does not work: {cause}"), is_lost: false }
            }
            other => State::Failed { cause: other.to_string(), is_lost: false },
        };
    }

    pub fn problem(&self) -> Option<Failure> {
        let index = self.card.index;
        match &self.state {
            State::Closed | State::Open | State::Surveying(_) => None,
            State::Opening => Some(Failure::Waking(index)),
            State::Failed { cause, is_lost } => {
                Some(Failure::Gpu { index, cause: cause.clone(), is_lost: *is_lost })
            }
        }
    }

    /// What stands in a survey for an answer that is late.
    pub fn late_readings(&self) -> Readings {
        let trouble = Some(HealthProblem::Unfit("NVML does not answer for it".to_owned()));
        let late = Reading { trouble, ..Reading::default() };
        self.found.units().map(|unit| (unit.uuid.clone(), late.clone())).collect()
    }
}

/// Brings `slots` up to date with what a probe has found. Gives those of `unidentified` that no slot
/// stands for.
pub fn update(
    slots: &mut Vec<Slot>,
    cards: Vec<Card>,
    mut unidentified: Vec<Failure>,
) -> Vec<Failure> {
    let is_identified = |slots: &[Slot], failure: &Failure| {
        slots.iter().any(|slot| Some(slot.card.index) == failure.index())
    };
    let has_addresses = slots.iter().any(|slot| slot.card.bus_id.is_some());
    if has_addresses
        && !unidentified.is_empty()
        && unidentified.iter().all(|f| is_identified(slots, f))
    {
        // Nothing tells whether the indexes in such a list have moved.
        return Vec::new();
    }
    let mut known = std::mem::take(slots);
    for card in cards {
        let place = known.iter().position(|slot| slot.is(&card));
        let mut slot = place.map_or_else(|| Slot::new(card.clone()), |place| known.remove(place));
        slot.set_index(card.index);
        card.uuid.iter().for_each(|uuid| slot.learn_uuid(uuid));
        slots.push(slot);
    }
    for missing in known {
        let Card { index, minor, bus_id, .. } = &missing.card;
        let is_replaced = |slot: &Slot| slot.card.minor == *minor || slot.card.bus_id == *bus_id;
        if let Some(place) = unidentified.iter().position(|failure| failure.index() == Some(*index))
        {
            unidentified.remove(place);
            slots.push(missing);
        } else if bus_id.is_some() && !slots.iter().any(is_replaced) {
            // It has left the bus. It keeps its index, or `--gpu-devices` would mean other cards.
            for later in slots.iter_mut().filter(|slot| slot.card.index >= *index) {
                later.set_index(later.card.index + 1);
            }
            slots.push(missing);
        }
    }
    slots.sort_by_key(|slot| slot.card.index);
    unidentified
}
