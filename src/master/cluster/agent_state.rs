//! What the master knows of one agent.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::model::{AgentInfo, AttemptId, BusyGpus, Quantities, Samples, TaskId};

/// Numbers the control streams that agents have opened, from 1.
pub type SessionId = u64;

/// How many samples of each GPU's utilization are kept, for the page's graph.
const RECENT_SAMPLES: usize = 36;

/// The part that is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentRecord {
    pub info: AgentInfo,
    pub draining: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain_reason: Option<String>,
    pub unreachable: bool,
}

pub struct Agent {
    pub record: AgentRecord,
    /// `None` while the agent is not connected.
    pub session: Option<SessionId>,
    pub attempts: BTreeMap<AttemptId, TaskId>,
    /// The sum of the resources of `attempts`.
    pub used: Quantities,
    pub busy_gpus: BusyGpus,
    /// Why its host cannot launch tasks. The agent says so again in each session.
    pub host_problem: Option<String>,
    pub observed: Observed,
    /// The address at which the agent reached the master, if it is on another host.
    pub(super) master_address: Option<String>,
    pub(super) silent_for: Duration,
    /// The time since the agent last registered. Zero while it is unreachable.
    pub(super) reachable_for: Duration,
    /// Kept after that session ends, because a registration on an earlier one is out of date.
    pub(super) newest_session: SessionId,
}

/// What the agent has sampled. It is kept in memory only.
#[derive(Default)]
pub struct Observed {
    pub latest: Samples,
    /// Each GPU's utilization by UUID, oldest first.
    pub recent: BTreeMap<String, VecDeque<Option<u32>>>,
}

impl Agent {
    pub(super) fn new(record: AgentRecord) -> Self {
        Self {
            record,
            session: None,
            attempts: BTreeMap::new(),
            used: Quantities::default(),
            busy_gpus: BusyGpus::new(),
            host_problem: None,
            observed: Observed::default(),
            master_address: None,
            silent_for: Duration::ZERO,
            reachable_for: Duration::ZERO,
            newest_session: 0,
        }
    }

    /// Keeps only the samples that are about this agent's own GPUs and tasks.
    pub(super) fn on_samples(&mut self, mut samples: Samples) {
        let gpus = &self.record.info.gpus;
        let Observed { latest, recent } = &mut self.observed;
        samples.gpus.retain(|uuid, _| gpus.iter().any(|gpu| gpu.uuid == *uuid));
        samples.attempts.retain(|id, _| self.attempts.contains_key(id));
        recent.retain(|uuid, _| samples.gpus.contains_key(uuid));
        if !samples.is_interim {
            for (uuid, sample) in &samples.gpus {
                let recent = recent.entry(uuid.clone()).or_default();
                if recent.len() == RECENT_SAMPLES {
                    recent.pop_front();
                }
                recent.push_back(sample.utilization);
            }
        }
        for (id, sample) in &mut samples.attempts {
            if let Some(earlier) = latest.attempts.get(id) {
                sample.usage = sample.usage.or(earlier.usage);
            }
        }
        *latest = samples;
    }
}
