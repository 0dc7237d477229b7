//! A job, with its tasks and their attempts.

use super::event::Event;
use super::values::{Time, amounts, name_of, quantities, reason, text};
use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    model::{JobState, TaskCounts, TaskId, TaskState, WaitReason},
    rpc::{non_empty, pb},
};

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
