//! The line that tells a user how far the pull has come.

use std::{
    sync::{Mutex, PoisonError},
    thread,
    time::Duration,
};

use super::pull::News;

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

    /// Sleeps, and says why meanwhile.
    pub fn wait_for_registry(&self, pause: Duration) {
        self.update(|state| state.waiting_requests += 1);
        thread::sleep(pause);
        self.update(|state| state.waiting_requests -= 1);
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut state);
        let wait =
            if state.waiting_requests > 0 { "; waiting, as the registry is busy" } else { "" };
        News::Progress(format!("{}{wait}", state.stage)).send();
    }
}
