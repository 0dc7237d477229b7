//! Runs blocking work off the event loop's thread, with a limit on how much runs at once.

use std::{io, sync::Arc};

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

    /// Runs `job` and returns its result. If the caller leaves while it is queued, it never runs.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let unfinished = self.unfinished.subscribe();
        let permit = self.threads.clone().acquire_owned().await.map_err(io::Error::other)?;
        let running = spawn_blocking(move || {
            let _until_finished = (permit, unfinished);
            job()
        });
        running.await?
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished.is_closed()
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
    async fn a_stuck_job_keeps_its_thread_after_its_caller_has_left() {
        let pool = BlockingPool::new(1);
        let (unblock, blocked) = mpsc::channel::<()>();
        let (started, mut has_started) = unbounded_channel();
        let stuck = pool.run(move || {
            started.send(()).unwrap();
            blocked.recv().map_err(io::Error::other)
        });
        tokio::select! {
            _ = stuck => unreachable!(),
            _ = has_started.recv() => {}
        }
        assert_eq!(pool.threads.available_permits(), 0);
        assert!(!pool.is_idle());
        unblock.send(()).unwrap();
        assert_eq!(pool.run(|| Ok(7)).await.unwrap(), 7);
    }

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
