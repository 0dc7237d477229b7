//! Pauses between tries at reaching a peer that is away.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    /// Doubles each time, with jitter so that a fleet does not return all at once.
    pub async fn pause(&mut self) {
        self.last = (self.last * 2).clamp(FIRST, LONGEST);
        tokio::time::sleep(self.last.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
    }
}
