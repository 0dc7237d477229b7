//! What the master sends, in the shapes that `--json` prints. Scripts depend on these fields.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::{
    model::{
        GPUS, JobAction, JobState, LastLines, PORTS, Quantities, Reason, Resources, Role, Scalar,
        TaskCounts, TaskId, TaskState, WaitReason,
    },
    rpc::{WireEnum, non_empty, pb},
};

/// What a state or a reason from a newer master is called.
const UNKNOWN: &str = "UNKNOWN";

#[derive(Clone, Copy)]
pub struct Time(pub Timestamp);

impl Time {
    pub fn new(millis: i64) -> Self {
        Self(Timestamp::from_millisecond(millis).unwrap_or_default())
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.3}", self.0))
    }
}

fn name_of<T: WireEnum + ToString>(number: i32) -> String {
    T::from_wire(number).map_or_else(|| UNKNOWN.to_owned(), |known| known.to_string())
}

fn reason(number: i32) -> Option<String> {
    (number != 0).then(|| name_of::<Reason>(number))
}

fn number(amount: Scalar) -> Value {
    amount.as_whole().map_or_else(|| (amount.thousandths() as f64 / 1000.0).into(), Value::from)
}

pub fn amounts(amounts: &Quantities) -> Map<String, Value> {
    amounts.iter().map(|(name, amount)| (name.to_owned(), number(amount))).collect()
}

pub fn quantities(wire: &BTreeMap<String, u64>) -> Quantities {
    wire.try_into().unwrap_or_default()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[derive(Serialize)]
pub struct Event {
    pub seq: u64,
    pub time: Time,
    pub job: u64,
    pub task: Option<String>,
    pub attempt: Option<u32>,
    pub state: String,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_lines: Option<LastLines>,
}

impl From<&pb::Event> for Event {
    fn from(event: &pb::Event) -> Self {
        let (task, attempt, state) = match event.change {
            Some(pb::event::Change::JobState(state)) => (None, None, name_of::<JobState>(state)),
            Some(pb::event::Change::Task(pb::TaskChange { index, attempt, state, .. })) => {
                let task = TaskId { job: event.job, index };
                (Some(task.to_string()), Some(attempt), name_of::<TaskState>(state))
            }
            Some(pb::event::Change::Action(action)) => (None, None, name_of::<JobAction>(action)),
            None => (None, None, UNKNOWN.to_owned()),
        };
        let time = Time::new(event.time_ms);
        let message = non_empty(event.message.clone());
        Self {
            seq: event.seq,
            time,
            job: event.job,
            task,
            attempt,
            state,
            reason: reason(event.reason),
            message,
            by: non_empty(event.by.clone()),
            last_lines: event
                .last_lines
                .clone()
                .map(|pb::LastLines { stdout, stderr }| LastLines { stdout, stderr }),
        }
    }
}

#[derive(Serialize)]
pub struct Job {
    pub id: u64,
    pub name: String,
    pub user: String,
    pub queue: String,
    pub state: String,
    /// Null for anyone but the owner and root, like `image` and `workdir`.
    pub command: Option<Vec<String>>,
    pub image: Option<String>,
    pub workdir: Option<String>,
    pub task_count: u32,
    pub priority: i32,
    /// `hard`, `soft` or null.
    pub gang: Option<&'static str>,
    pub after: Vec<u64>,
    pub on: Option<String>,
    pub exclude: Vec<String>,
    pub time_limit_ms: Option<u64>,
    pub grace_ms: Option<u64>,
    pub resources: Map<String, Value>,
    pub submitted: Time,
    pub started: Option<Time>,
    pub ended: Option<Time>,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub waiting: Option<Waiting>,
    pub after_any: Vec<u64>,
    pub after_failure: Vec<u64>,
    pub throttle: Option<String>,
    pub features: Vec<String>,
    pub exclusive: bool,
    pub held: bool,
    pub begin: Option<Time>,
    pub resumes: u32,
    pub tags: std::collections::BTreeMap<String, String>,
    pub retry_of: Option<u64>,
    pub deadline: Option<Time>,
    pub task_counts: Option<TaskCounts>,
    pub reservation: Option<String>,
    pub idle_ms: Option<u64>,
}

#[derive(Serialize)]
pub struct Waiting {
    pub reason: String,
    pub position: Option<u32>,
    pub expected_start: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_estimate: Option<String>,
}

impl From<pb::Waiting> for Waiting {
    fn from(waiting: pb::Waiting) -> Self {
        Self {
            reason: name_of::<WaitReason>(waiting.reason),
            position: waiting.position,
            expected_start: waiting.expected_start_ms.map(Time::new),
            no_estimate: non_empty(waiting.no_estimate),
        }
    }
}

impl From<pb::Job> for Job {
    fn from(job: pb::Job) -> Self {
        let placement = job.placement.unwrap_or_default();
        Self {
            id: job.id,
            name: job.name,
            user: job.user,
            queue: job.queue,
            state: name_of::<JobState>(job.state),
            command: (!job.command.is_empty())
                .then(|| job.command.iter().map(|a| text(a)).collect()),
            image: non_empty(job.image.clone()),
            workdir: non_empty(text(&job.workdir)),
            task_count: job.task_count,
            priority: placement.priority,
            gang: placement.gang.map(|gang| if gang.soft { "soft" } else { "hard" }),
            after: placement.after,
            on: non_empty(placement.on),
            exclude: placement.exclude,
            time_limit_ms: job.time_limit_ms,
            grace_ms: job.grace_ms,
            resources: amounts(&quantities(&job.resources)),
            submitted: Time::new(job.submitted_ms),
            started: job.started_ms.map(Time::new),
            ended: job.ended_ms.map(Time::new),
            reason: reason(job.reason),
            message: non_empty(job.message),
            waiting: job.waiting.map(Into::into),
            after_any: placement.after_any,
            after_failure: placement.after_failure,
            throttle: placement.throttle.map(|t| format!("{}={}", t.name, t.limit)),
            features: placement.features,
            exclusive: placement.exclusive,
            held: job.held,
            reservation: non_empty(placement.reservation),
            idle_ms: job.idle_ms,
            begin: placement.begin_ms.map(Time::new),
            resumes: job.resumes,
            tags: job.tags.into_iter().collect(),
            retry_of: job.retry_of,
            deadline: job.deadline_ms.map(Time::new),
            task_counts: job.task_counts.map(
                |pb::TaskCounts { waiting, running, finished, failed, killed }| TaskCounts {
                    waiting,
                    running,
                    finished,
                    failed,
                    killed,
                },
            ),
        }
    }
}

#[derive(Serialize)]
pub struct JobDetail {
    #[serde(flatten)]
    pub job: Job,
    pub history: Vec<Event>,
    pub tasks: Vec<Task>,
}

#[derive(Serialize)]
pub struct Task {
    pub id: String,
    pub attempt: u32,
    pub agent: Option<String>,
    pub state: String,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub resources: Map<String, Value>,
    pub gpus: Vec<String>,
    pub ports: Vec<u32>,
    pub usage: Usage,
    pub history: Vec<Event>,
    pub index: u32,
    /// Null for anyone but the owner and root.
    pub item: Option<String>,
    pub resumes_used: u32,
    pub address: Option<String>,
    pub attempts: Vec<Attempt>,
}

#[derive(Serialize)]
pub struct Attempt {
    pub attempt: u32,
    pub agent: String,
    pub placed: Time,
    pub ended: Option<Time>,
    pub usage: Usage,
}

impl From<pb::Attempt> for Attempt {
    fn from(attempt: pb::Attempt) -> Self {
        Self {
            attempt: attempt.number,
            agent: attempt.agent,
            placed: Time::new(attempt.placed_ms),
            ended: attempt.ended_ms.map(Time::new),
            usage: pb::TaskSample { usage: attempt.usage, ..Default::default() }.into(),
        }
    }
}

#[derive(Serialize)]
pub struct Usage {
    pub cpu_seconds: Option<f64>,
    pub peak_memory_mib: Option<u64>,
    pub gpu_utilization: Option<u32>,
    pub mean_gpu_utilization: Option<u32>,
    pub gpu_memory_mib: Option<u64>,
    pub peak_gpu_memory_mib: Option<u64>,
}

impl From<pb::TaskSample> for Usage {
    fn from(sample: pb::TaskSample) -> Self {
        let usage = sample.usage.unwrap_or_default();
        Self {
            cpu_seconds: usage.cpu_ms.map(|ms| ms as f64 / 1000.0),
            peak_memory_mib: usage.peak_memory_bytes.map(|bytes| bytes.div_ceil(1 << 20)),
            gpu_utilization: sample.gpu_utilization,
            mean_gpu_utilization: usage.mean_gpu_utilization,
            gpu_memory_mib: sample.gpu_memory_mib,
            peak_gpu_memory_mib: usage.peak_gpu_memory_mib,
        }
    }
}

impl JobDetail {
    pub fn new(response: pb::GetJobResponse, events: Vec<Event>) -> Self {
        let job = Job::from(response.job.unwrap_or_default());
        let mut histories: BTreeMap<Option<String>, Vec<Event>> = BTreeMap::new();
        for event in events {
            histories.entry(event.task.clone()).or_default().push(event);
        }
        let history = histories.remove(&None).unwrap_or_default();
        let task = |task: pb::Task| {
            let id = TaskId::from(task.id.unwrap_or_default()).to_string();
            Task {
                history: histories.remove(&Some(id.clone())).unwrap_or_default(),
                id,
                attempt: task.attempt,
                agent: non_empty(task.agent),
                state: name_of::<TaskState>(task.state),
                reason: reason(task.reason),
                message: non_empty(task.message),
                exit_code: task.exit_code,
                signal: task.signal,
                resources: job.resources.clone(),
                gpus: task.gpus,
                ports: task.ports,
                usage: task.sample.unwrap_or_default().into(),
                index: task.reported_index.unwrap_or(task.id.unwrap_or_default().index),
                item: non_empty(text(&task.item)),
                resumes_used: task.resumes_used,
                address: non_empty(task.address),
                attempts: task.attempts.into_iter().map(Into::into).collect(),
            }
        };
        Self { tasks: response.tasks.into_iter().map(task).collect(), job, history }
    }
}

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
