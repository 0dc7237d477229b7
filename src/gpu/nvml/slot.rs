//! What the supervisor knows of one GPU.

use super::{Failure, Reading, Readings, Trouble, process::Opened, worker::Worker};
use crate::gpu::{Found, cards::Card};

pub const HANGS: &str = "NVML hangs on it";

pub struct Slot {
    pub card: Card,
    /// As it was last opened, or else as far as the card tells.
    pub found: Found,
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
    pub fn is(&self, card: &Card) -> bool {
        let uuids = self.card.uuid.as_ref().zip(card.uuid.as_ref());
        self.card.minor == card.minor
            && self.card.bus_id == card.bus_id
            && uuids.is_none_or(|(known, listed)| known.eq_ignore_ascii_case(listed))
    }

    pub fn set_index(&mut self, index: u32) {
        self.card.index = index;
        self.found.set_place(index, self.card.minor);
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
        let trouble = Some(Trouble::Unfit("NVML does not answer for it".to_owned()));
        let late = Reading { trouble, ..Reading::default() };
        self.found.units().map(|unit| (unit.uuid.clone(), late.clone())).collect()
    }
}
