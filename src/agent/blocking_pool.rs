//! Runs blocking work off the event loop's thread, with a limit on how much runs at once.

use std::sync::Arc;

use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
};

/// A share of tokio's blocking threads. Each kind of work has a pool of its own, so that stuck jobs
/// of one kind leave threads for the others. All limits together stay far below tokio's 512.
#[derive(Clone)]
pub struct BlockingPool {
    threads: Arc<Semaphore>,
    /// Each job holds a receiver from when it is submitted until it has finished.
    unfinished: watch::Sender<()>,
}

impl BlockingPool {
    pub fn new(threads: usize) -> Self {
        Self { threads: Arc::new(Semaphore::new(threads)), unfinished: watch::Sender::new(()) }
    }

    /// Runs `job` as soon as a thread is free. Jobs may start and finish in any order.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let unfinished = self.unfinished.subscribe();
        let start = move |permit| {
            spawn_blocking(move || {
                job();
                drop(permit);
                drop(unfinished);
            });
        };
        let threads = self.threads.clone();
        match threads.clone().try_acquire_owned() {
            // The usual case does not wait for the event loop's next turn.
            Ok(permit) => start(permit),
            Err(_) => {
                tokio::spawn(async move {
                    if let Ok(permit) = threads.acquire_owned().await {
                        start(permit);
                    }
                });
            }
        }
    }

    /// Returns once no job is running or queued.
    pub async fn until_idle(&self) {
        self.unfinished.closed().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    #[tokio::test]
    async fn a_full_pool_queues_its_own_jobs_and_delays_no_other_pool() {
        let full = BlockingPool::new(1);
        let other = BlockingPool::new(1);
        let (unblock, blocked) = mpsc::channel::<()>();
        let (finished, mut results) = unbounded_channel();
        full.spawn(move || blocked.recv().unwrap());
        for (pool, name) in [(&full, "queued"), (&other, "other")] {
            let finished = finished.clone();
            pool.spawn(move || finished.send(name).unwrap());
        }

        other.until_idle().await;
        assert_eq!(results.try_recv(), Ok("other"));
        assert!(results.is_empty());
        unblock.send(()).unwrap();
        full.until_idle().await;
        assert_eq!(results.try_recv(), Ok("queued"));
    }
}
