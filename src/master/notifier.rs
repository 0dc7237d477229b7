//! Runs the `--notify` program for each notice, in order, and off the engine's thread.

use tokio::sync::mpsc;

use crate::{
    model::{Notice, printable},
    os::hook::Hook,
};

/// In each queue. Further notices are dropped.
const MAX_WAITING: usize = 10_000;

/// Hosts' notices have a queue of their own, so that no flood of jobs can delay them.
pub struct Notifier {
    of_jobs: mpsc::Sender<Notice>,
    of_hosts: mpsc::Sender<Notice>,
}

impl Notifier {
    pub fn start(hook: &Hook) -> Self {
        let [of_jobs, of_hosts] = [(); 2].map(|()| {
            let (sender, notices) = mpsc::channel(MAX_WAITING);
            tokio::spawn(deliver(hook.clone(), notices));
            sender
        });
        Self { of_jobs, of_hosts }
    }

    pub fn send(&self, notice: Notice) {
        let queue = if notice.is_of_job() { &self.of_jobs } else { &self.of_hosts };
        if queue.try_send(notice).is_err() {
            tracing::warn!("dropping a notice: {MAX_WAITING} are waiting for the --notify program");
        }
    }
}

async fn deliver(hook: Hook, mut notices: mpsc::Receiver<Notice>) {
    while let Some(notice) = notices.recv().await {
        let line = serde_json::to_string(&notice).unwrap_or_default() + "\n";
        if let Err(problem) = hook.run(&[], line.as_bytes()).await {
            tracing::warn!("{problem}; its input was {}", printable(line.trim_end()));
        }
    }
}
