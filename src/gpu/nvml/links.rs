//! Finds how the open GPUs are linked. Only a process that has two open can tell, so one is started
//! for that, and ends at once.

use std::collections::BTreeSet;

use tokio::{task::JoinSet, time::timeout};

use super::{
    process::{Job, Links, NvmlProcess, Report},
    slot::Slot,
};
use crate::gpu::{Config, Topology};

/// In a row. Each failure may leave a child stuck in the driver.
const MOST_FAILURES: u32 = 3;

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

    /// Ends a query that has a GPU open which is to be closed.
    pub fn release_closed(&mut self, slots: &[Slot]) {
        let is_closed =
            |slot: &Slot| slot.worker.is_none() && self.covered.contains(&slot.card.minor);
        if self.is_busy() && slots.iter().any(is_closed) {
            self.query = JoinSet::new();
            self.covered.clear();
        }
    }

    /// Starts a query if an open GPU is not covered.
    pub fn cover(&mut self, slots: &[Slot], config: &Config) {
        let open = slots.iter().filter(|slot| slot.is_open());
        let minors: Vec<u32> = open.map(|slot| slot.card.minor).collect();
        if self.is_busy() || minors.len() < 2 || minors.iter().all(|m| self.covered.contains(m)) {
            return;
        }
        self.covered = minors.iter().copied().collect();
        let config = config.clone();
        self.query.spawn(async move {
            let mut process = NvmlProcess::spawn(&config, Job::Links { minors }).ok()?;
            match timeout(config.nvml_timeout, process.next_report()).await {
                Ok(Ok(Report::Links(links))) => Some(links),
                _ => None,
            }
        });
    }

    /// Has the next `cover` repeat a query that failed.
    pub fn allow_retry(&mut self) {
        if !self.is_busy() && (1..MOST_FAILURES).contains(&self.failures) {
            self.covered.clear();
        }
    }

    /// Returns when a query ends, or with `None` at once if there is none. Safe to cancel.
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

    pub fn topology(&self, slots: &[Slot]) -> Topology {
        let index_of = |minor: u32| {
            slots.iter().find(|slot| slot.card.minor == minor).map(|slot| slot.card.index)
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
