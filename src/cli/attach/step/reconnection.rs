//! How the client of a rank waits between calls that have failed, and when it gives up.

use std::{
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use anyhow::{Result, bail};
use tokio::time::Instant;
use tonic::Status;

use crate::{
    cli::{
        client::{RETRY_NOTICE_DELAY, failure},
        output::print::say,
    },
    model::{TaskId, units::format_duration},
    rpc::Backoff,
};

/// Shared by the ranks of a step, so that the user hears once that it waits, whichever ranks do.
#[derive(Clone, Default)]
pub struct WaitNotice(Arc<Mutex<Weak<()>>>);

impl WaitNotice {
    /// Calls `announce`, unless another rank still holds what this returns.
    fn join(&self, announce: impl FnOnce()) -> Arc<()> {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        current.upgrade().unwrap_or_else(|| {
            announce();
            let share = Arc::new(());
            *current = Arc::downgrade(&share);
            share
        })
    }
}

pub struct Reconnection {
    /// How long the rank and its client wait for each other.
    pub timeout: Option<Duration>,
    notice: WaitNotice,
    outage: Option<Outage>,
}

struct Outage {
    since: Instant,
    backoff: Backoff,
    notice_share: Option<Arc<()>>,
}

impl Reconnection {
    pub fn new(timeout: Option<Duration>, notice: WaitNotice) -> Self {
        Self { timeout, notice, outage: None }
    }

    pub fn on_reply(&mut self) {
        self.outage = None;
    }

    /// Waits before the next call to `task`, or fails if there has been no reply for too long.
    pub async fn pause(&mut self, task: TaskId, cause: Status) -> Result<()> {
        let outage = self.outage.get_or_insert_with(|| Outage {
            since: Instant::now(),
            backoff: Backoff::default(),
            notice_share: None,
        });
        let waited = outage.since.elapsed();
        if let Some(timeout) = self.timeout.filter(|&timeout| waited >= timeout) {
            bail!(
                "gave up on task {task} after {}: {}\n  help: `berth show {}` has its state",
                format_duration(timeout),
                failure(cause),
                task.job
            );
        }
        if waited >= RETRY_NOTICE_DELAY && outage.notice_share.is_none() {
            let announce =
                || say(format_args!("berth: waiting for task {task}: {}", failure(cause)));
            outage.notice_share = Some(self.notice.join(announce));
        }
        outage.backoff.pause().await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_wait_together_are_announced_once() {
        let notice = WaitNotice::default();
        let mut announcements = 0;
        for _outage in 0..2 {
            let _ranks = [(); 3].map(|()| notice.join(|| announcements += 1));
        }
        assert_eq!(announcements, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn each_outage_has_the_whole_timeout_and_no_timeout_means_no_limit() {
        let task = TaskId { job: 1, index: 0 };
        let minute = Duration::from_secs(60);
        let mut limited = Reconnection::new(Some(minute), WaitNotice::default());
        let mut unlimited = Reconnection::new(None, WaitNotice::default());
        for _outage in 0..2 {
            let start = Instant::now();
            while limited.pause(task, Status::unavailable("away")).await.is_ok() {}
            assert!((60..=61).contains(&start.elapsed().as_secs()));
            limited.on_reply();
            assert!(unlimited.pause(task, Status::unavailable("away")).await.is_ok());
        }
    }
}
