//! Agents, queues and GPUs.

use super::values::{Time, UNKNOWN, amounts, number, quantities};
use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    model::{GPUS, PORTS, Resources, Role, Scalar, TaskId},
    rpc::{non_empty, pb},
};

#[derive(Serialize)]
pub struct Agent {
    pub name: String,
    pub state: &'static str,
    pub connected: bool,
    pub version: String,
    pub device_control: String,
    pub simulated: bool,
    pub live_tasks: u32,
    pub host_fault: bool,
    pub features: Vec<String>,
    pub message: Option<String>,
    pub resources: Map<String, Value>,
    pub used: Map<String, Value>,
    pub reserved: BTreeMap<String, Map<String, Value>>,
    pub unreserved: Map<String, Value>,
}

impl From<pb::Agent> for Agent {
    fn from(agent: pb::Agent) -> Self {
        let offered = Resources::try_from(agent.resources.as_slice()).unwrap_or_default();
        let total = offered.total();
        let in_use = quantities(&agent.used);
        let mut resources = Map::new();
        let mut used = amounts(&in_use);
        let mut by_role: BTreeMap<&Role, Map<String, Value>> = BTreeMap::new();
        for (name, role, amount) in offered.scalars() {
            resources.insert(name.to_owned(), number(total.get(name)));
            used.insert(name.to_owned(), number(in_use.get(name)));
            by_role.entry(role).or_default().insert(name.to_owned(), number(amount));
        }
        used.sort_keys();
        for (role, ports) in offered.ports().filter(|(_, ports)| !ports.is_empty()) {
            resources.insert(PORTS.to_owned(), offered.all_ports().to_string().into());
            by_role.entry(role).or_default().insert(PORTS.to_owned(), ports.to_string().into());
        }
        Self {
            state: match agent.state() {
                pb::AgentState::Active => "ACTIVE",
                pb::AgentState::Draining => "DRAINING",
                pb::AgentState::Unreachable => "UNREACHABLE",
                pb::AgentState::Unspecified => UNKNOWN,
            },
            simulated: agent.gpus.iter().filter_map(|g| g.gpu.as_ref()).any(|gpu| gpu.simulated),
            name: agent.name,
            connected: agent.connected,
            version: agent.version,
            device_control: agent.device_control,
            live_tasks: agent.live_tasks,
            host_fault: agent.has_host_fault,
            features: agent.features,
            message: non_empty(agent.message),
            resources,
            used,
            unreserved: by_role.remove(&Role::unreserved()).unwrap_or_default(),
            reserved: by_role
                .into_iter()
                .filter_map(|(r, all)| Some((r.queue()?.to_owned(), all)))
                .collect(),
        }
    }
}

#[derive(Serialize)]
pub struct Queue {
    pub name: String,
    pub guaranteed: Map<String, Value>,
    pub max: Map<String, Value>,
    pub used: Map<String, Value>,
    pub pending: Map<String, Value>,
    pub weight: Value,
    pub takes_jobs: bool,
    pub removed: bool,
    pub warnings: Vec<String>,
    pub reload_error: Option<String>,
}

impl From<pb::Queue> for Queue {
    fn from(queue: pb::Queue) -> Self {
        let amount =
            |thousandths: u64| number(Scalar::from_thousandths(thousandths).unwrap_or(Scalar::MAX));
        let limits = |all: &BTreeMap<String, u64>| {
            all.iter().map(|(name, n)| (name.clone(), amount(*n))).collect()
        };
        // GPUs, and each resource that has a limit, are listed even at zero.
        let counts = |mut all: BTreeMap<String, u64>| {
            let named = queue.guaranteed.keys().chain(queue.max.keys());
            named
                .cloned()
                .chain([GPUS.to_owned()])
                .for_each(|name| _ = all.entry(name).or_default());
            limits(&all)
        };
        Self {
            guaranteed: limits(&queue.guaranteed),
            max: limits(&queue.max),
            used: counts(queue.used),
            pending: counts(queue.pending),
            name: queue.name,
            weight: amount(queue.weight),
            takes_jobs: queue.takes_jobs,
            removed: queue.removed,
            warnings: queue.warnings,
            reload_error: non_empty(queue.reload_error),
        }
    }
}

#[derive(Serialize)]
pub struct Grant {
    pub id: String,
    pub kind: &'static str,
    pub user: Option<String>,
    pub agent: Option<String>,
    pub created: Time,
    pub expires: Option<Time>,
}

impl From<pb::Grant> for Grant {
    fn from(grant: pb::Grant) -> Self {
        Self {
            id: grant.id,
            kind: if grant.is_token { "token" } else { "certificate" },
            user: non_empty(grant.user),
            agent: non_empty(grant.agent),
            created: Time::new(grant.created_ms),
            expires: grant.expires_ms.map(Time::new),
        }
    }
}

#[derive(Serialize)]
pub struct Gpu {
    pub agent: String,
    pub index: u32,
    pub minor: u32,
    pub uuid: String,
    pub model: String,
    pub memory_mib: Option<u64>,
    pub state: &'static str,
    pub task: Option<String>,
    pub user: Option<String>,
    pub tasks: Vec<String>,
    pub mig_profile: Option<String>,
    pub idle: bool,
    pub utilization: Option<u32>,
    pub memory_used_mib: Option<u64>,
    pub simulated: bool,
    pub message: Option<String>,
}

impl Gpu {
    pub fn new(agent: &str, usage: pb::GpuUse) -> Self {
        let state = match usage.state() {
            pb::GpuState::Free => "FREE",
            pb::GpuState::Granted => "GRANTED",
            pb::GpuState::Busy => "BUSY",
            pb::GpuState::Quarantined => "QUARANTINED",
            pb::GpuState::Unspecified => UNKNOWN,
        };
        let gpu = usage.gpu.unwrap_or_default();
        Self {
            agent: agent.to_owned(),
            index: gpu.index,
            minor: gpu.minor,
            uuid: gpu.uuid,
            model: gpu.model,
            memory_mib: gpu.memory_mib,
            state,
            task: usage.task.map(|task| TaskId::from(task).to_string()),
            user: non_empty(usage.user),
            tasks: usage.tasks.into_iter().map(|task| TaskId::from(task).to_string()).collect(),
            mig_profile: non_empty(gpu.mig_profile),
            idle: usage.idle,
            utilization: usage.utilization,
            memory_used_mib: usage.memory_used_mib,
            simulated: gpu.simulated,
            message: non_empty(usage.message),
        }
    }
}
