//! Backpressure: while `berth run` is attached, the task's writes block rather than push out
//! output that the client has yet to read.

use std::{collections::BTreeMap, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use uuid::Uuid;

use crate::model::{Offsets, Stream};

/// How long a reader has to connect at first, or to reconnect after its master or agent was lost.
/// It is longer than a restart of either, and than the election of a new master.
const READER_RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Backpressure(watch::Sender<Readers>);

struct Readers {
    connected: BTreeMap<Uuid, Offsets>,
    /// The position of a reader that is expected to connect, and its deadline for that.
    expected: Option<(Offsets, Instant)>,
}

/// One connected reader. It holds the task back from its first `set_position` on.
pub struct Reader<'a> {
    id: Uuid,
    backpressure: &'a Backpressure,
}

impl Backpressure {
    pub fn new(expects_reader: bool) -> Self {
        let deadline = Instant::now() + READER_RECONNECT_TIMEOUT;
        let expected = expects_reader.then_some((Offsets::default(), deadline));
        Self(watch::Sender::new(Readers { connected: BTreeMap::new(), expected }))
    }

    pub fn add_reader(&self) -> Reader<'_> {
        Reader { id: Uuid::new_v4(), backpressure: self }
    }

    /// `u64::MAX` if there is no reader.
    pub fn slowest_position(&self, stream: Stream) -> u64 {
        let readers = self.0.borrow();
        let expected = readers.expected.iter().filter(|(_, deadline)| *deadline > Instant::now());
        let positions = readers.connected.values().chain(expected.map(|(position, _)| position));
        positions.map(|position| position[stream]).min().unwrap_or(u64::MAX)
    }

    /// Waits until every reader has read `stream` up to `end`.
    pub async fn until_read(&self, stream: Stream, end: u64) {
        let mut changes = self.0.subscribe();
        while self.slowest_position(stream) < end {
            let expected = changes.borrow_and_update().expected;
            match expected.filter(|(_, deadline)| *deadline > Instant::now()) {
                Some((_, deadline)) => drop(timeout_at(deadline, changes.changed()).await),
                // The deadline may have passed since the loop's own check.
                None if self.slowest_position(stream) < end => drop(changes.changed().await),
                None => {}
            }
        }
    }
}

impl Reader<'_> {
    pub fn set_position(&self, position: Offsets) {
        self.backpressure.0.send_modify(|readers| {
            readers.expected = None;
            readers.connected.insert(self.id, position);
        });
    }
}

/// Every reader is expected back. One that leaves for good first sets its position to
/// `Offsets::END`, so that waiting for it holds nothing back.
impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.backpressure.0.send_modify(|readers| {
            if let Some(position) = readers.connected.remove(&self.id) {
                readers.expected = Some((position, Instant::now() + READER_RECONNECT_TIMEOUT));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_is_cut_off_is_awaited_and_one_that_leaves_is_not() {
        let backpressure = Backpressure::new(false);
        let cases = [(Offsets([5, 0]), READER_RECONNECT_TIMEOUT), (Offsets::END, Duration::ZERO)];
        for (last_position, wait) in cases {
            let began = Instant::now();
            backpressure.add_reader().set_position(last_position);
            backpressure.until_read(Stream::Stdout, 5).await;
            assert_eq!(began.elapsed(), Duration::ZERO);
            backpressure.until_read(Stream::Stdout, 6).await;
            assert_eq!(began.elapsed(), wait);
        }
    }
}
