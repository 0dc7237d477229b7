//! The line that tells a user how far the pull has come.

use std::{
    sync::{Mutex, PoisonError},
    thread,
    time::Duration,
};

use super::puller_event::PullerEvent;

#[derive(Default)]
pub struct Progress(Mutex<State>);

#[derive(Default)]
struct State {
    stage: String,
    waiting_requests: usize,
}

impl Progress {
    pub fn set_stage(&self, stage: impl Into<String>) {
        self.update(|state| state.stage = stage.into());
    }

    /// Sleeps for `delay`. Meanwhile the progress line says that the registry is busy.
    pub fn wait_for_registry(&self, delay: Duration) {
        self.update(|state| state.waiting_requests += 1);
        thread::sleep(delay);
        self.update(|state| state.waiting_requests -= 1);
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut state);
        let wait =
            if state.waiting_requests > 0 { "; waiting, as the registry is busy" } else { "" };
        PullerEvent::Progress(format!("{}{wait}", state.stage)).send();
    }
}
