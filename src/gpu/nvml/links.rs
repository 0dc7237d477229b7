//! Finds how the open GPUs are connected. Only a process that has both GPUs of a pair open can
//! tell, so a short-lived child is started for that.

use std::collections::BTreeSet;

use tokio::{task::JoinSet, time::timeout};

use super::{
    process::NvmlProcess,
    protocol::{Links, Mode, Report},
    tracked_gpu::TrackedGpu,
};
use crate::gpu::{Config, Topology};

/// Queries stop after this many failures in a row, since each may leave a child stuck in the
/// driver.
const MAX_FAILURES: u32 = 3;

#[derive(Default)]
pub struct LinkFinder {
    links: Links,
    /// The minors that `links` covers, or will once the query has ended.
    covered: BTreeSet<u32>,
    query: JoinSet<Option<Links>>,
    failures: u32,
}

impl LinkFinder {
    pub fn is_busy(&self) -> bool {
        !self.query.is_empty()
    }

    /// Cancels the running query if it has a GPU open that must be closed.
    pub fn cancel_if_gpu_closed(&mut self, gpus: &[TrackedGpu]) {
        let is_closed = |tracked: &TrackedGpu| {
            tracked.worker.is_none() && self.covered.contains(&tracked.identity.minor)
        };
        if self.is_busy() && gpus.iter().any(is_closed) {
            self.query = JoinSet::new();
            self.covered.clear();
        }
    }

    /// Starts a query if there is an open GPU whose links are not known.
    pub fn query_if_needed(&mut self, gpus: &[TrackedGpu], config: &Config) {
        let open = gpus.iter().filter(|tracked| tracked.is_open());
        let minors: Vec<u32> = open.map(|tracked| tracked.identity.minor).collect();
        if self.is_busy() || minors.len() < 2 || minors.iter().all(|m| self.covered.contains(m)) {
            return;
        }
        self.covered = minors.iter().copied().collect();
        let config = config.clone();
        self.query.spawn(async move {
            let mut process = NvmlProcess::spawn(&config, Mode::Links { minors }).ok()?;
            match timeout(config.nvml_timeout, process.next_report()).await {
                Ok(Ok(Report::Links(links))) => Some(links),
                _ => None,
            }
        });
    }

    /// If the last query failed, lets the next `query_if_needed` repeat it.
    pub fn allow_retry(&mut self) {
        if !self.is_busy() && (1..MAX_FAILURES).contains(&self.failures) {
            self.covered.clear();
        }
    }

    /// Waits for the running query to end. Returns `None` at once if there is none. Cancel safe.
    pub async fn query_ended(&mut self) -> Option<()> {
        match self.query.join_next().await? {
            Ok(Some(links)) => {
                self.links = links;
                self.failures = 0;
            }
            _ => {
                tracing::warn!("NVML does not say how the GPUs are linked");
                self.failures += 1;
            }
        }
        Some(())
    }

    pub fn topology(&self, gpus: &[TrackedGpu]) -> Topology {
        let index_of = |minor: u32| {
            gpus.iter()
                .find(|tracked| tracked.identity.minor == minor)
                .map(|tracked| tracked.identity.index)
        };
        let mut topology = Topology::default();
        for &(a, b, link) in &self.links {
            if let Some((a, b)) = index_of(a).zip(index_of(b)) {
                topology.connect(a, b, link);
            }
        }
        topology
    }
}
