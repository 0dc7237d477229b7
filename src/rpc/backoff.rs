//! Exponential backoff, for retrying a peer that does not answer.

use std::time::Duration;

const MIN_DELAY: Duration = Duration::from_millis(10);
const MAX_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Backoff {
    delay: Duration,
}

impl Backoff {
    /// Sleeps twice as long as last time, with jitter so that agents do not reconnect in step.
    pub async fn pause(&mut self) {
        self.delay = (self.delay * 2).clamp(MIN_DELAY, MAX_DELAY);
        tokio::time::sleep(self.delay.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
    }
}
