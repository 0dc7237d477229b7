//! Readers that would rather have the task wait than miss any of its output.

use std::{collections::BTreeMap, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use uuid::Uuid;

use crate::model::{Offsets, Stream};

/// How long a reader has to arrive, or to return after a daemon between us was lost.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Holds(watch::Sender<State>);

struct State {
    present: BTreeMap<Uuid, Offsets>,
    /// Where an awaited reader will begin, and until when it is awaited.
    awaited: Option<(Offsets, Instant)>,
}

/// One reader's claim, from its first `move_to`.
pub struct Hold<'a> {
    id: Uuid,
    holds: &'a Holds,
}

impl Holds {
    pub fn new(expects_reader: bool) -> Self {
        let awaited = expects_reader.then(|| (Offsets::default(), Instant::now() + PATIENCE));
        Self(watch::Sender::new(State { present: BTreeMap::new(), awaited }))
    }

    pub fn hold(&self) -> Hold<'_> {
        Hold { id: Uuid::new_v4(), holds: self }
    }

    /// Where the slowest reader is.
    pub fn position(&self, stream: Stream) -> u64 {
        let state = self.0.borrow();
        let awaited = state.awaited.iter().filter(|(_, until)| *until > Instant::now());
        let positions = state.present.values().chain(awaited.map(|(position, _)| position));
        positions.map(|position| position[stream]).min().unwrap_or(u64::MAX)
    }

    pub async fn until_read(&self, stream: Stream, end: u64) {
        let mut changes = self.0.subscribe();
        while self.position(stream) < end {
            let awaited = changes.borrow_and_update().awaited;
            match awaited.filter(|(_, until)| *until > Instant::now()) {
                Some((_, until)) => drop(timeout_at(until, changes.changed()).await),
                None if self.position(stream) < end => drop(changes.changed().await),
                None => {}
            }
        }
    }
}

impl Hold<'_> {
    pub fn move_to(&self, position: Offsets) {
        self.holds.0.send_modify(|state| {
            state.awaited = None;
            state.present.insert(self.id, position);
        });
    }
}

/// A reader that leaves for good has moved to the very end first, and so holds nothing back.
impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.holds.0.send_modify(|state| {
            if let Some(position) = state.present.remove(&self.id) {
                state.awaited = Some((position, Instant::now() + PATIENCE));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_is_cut_off_is_awaited_and_one_that_leaves_is_not() {
        let holds = Holds::new(false);
        for (last_position, wait) in [(Offsets([5, 0]), PATIENCE), (Offsets::END, Duration::ZERO)] {
            let began = Instant::now();
            holds.hold().move_to(last_position);
            holds.until_read(Stream::Stdout, 5).await;
            assert_eq!(began.elapsed(), Duration::ZERO);
            holds.until_read(Stream::Stdout, 6).await;
            assert_eq!(began.elapsed(), wait);
        }
    }
}
