//! A job's spec: the task that it runs, how many times, and where.

use serde::{Deserialize, Serialize};

use super::{Placement, TaskSpec, TaskSpecError};
use crate::model::{
    CPUS, OsText, is_identifier, pb,
    wire::{WireError, non_empty},
};

pub const DEFAULT_QUEUE: &str = "root.default";

const MAX_TASKS: u32 = 10_000;
const MAX_RETRIES: u32 = 1000;
const MAX_DEPENDENCIES: usize = 1000;
const MAX_EXCLUDED: usize = 1000;
const MAX_PORTS: u16 = 100;
const MAX_NAME_BYTES: usize = 256;

/// A stored spec that lacks a field gets its default, so a new field needs no migration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobSpec {
    pub name: String,
    pub task: TaskSpec,
    pub task_count: u32,
    pub retries: u32,
    /// Whether a task starts again after it was preempted or lost its host.
    pub requeue: bool,
    pub queue: String,
    pub placement: Placement,
    /// The user did not say how many CPUs, so the queue may.
    pub has_default_cpus: bool,
    /// `--snapshot`. The client acts on it as it submits, so it is neither sent nor stored.
    #[serde(skip)]
    pub wants_snapshot: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum JobSpecError {
    #[error(transparent)]
    Task(#[from] TaskSpecError),
    #[error("a task with a terminal takes input, is its job's only one, and is not started again")]
    Terminal,
    #[error("the tasks of a gang cannot share GPUs")]
    SharingGang,
    #[error("a job has 1 to {MAX_TASKS} tasks, not {0}\n  help: split it into several jobs")]
    TaskCount(u32),
    #[error("a task may be retried {MAX_RETRIES} times at most")]
    Retries,
    #[error("a job's name has {MAX_NAME_BYTES} bytes at most, and no control characters")]
    Name,
    #[error("only a job of one task can take standard input")]
    SharedInput,
    #[error("a job may come after {MAX_DEPENDENCIES} others at most")]
    Dependencies,
    #[error("a task may have {MAX_PORTS} ports at most")]
    Ports,
    #[error("`{0}` is not the name of a queue or an agent")]
    Place(OsText),
    #[error("a job may exclude {MAX_EXCLUDED} agents at most")]
    Excluded,
    #[error("--on names an agent that --exclude rules out")]
    OnExcludedAgent,
    #[error("a gang's tasks all run at once, so it cannot have a lower --max-running")]
    ThrottledGang,
    #[error("a gang with one task to a host cannot be on one agent")]
    GangOnOneAgent,
}

impl Default for JobSpec {
    fn default() -> Self {
        Self::new(String::new(), TaskSpec::default())
    }
}

impl JobSpec {
    /// A job of one task, in the default queue.
    pub fn new(name: String, task: TaskSpec) -> Self {
        Self {
            name,
            task,
            task_count: 1,
            retries: 0,
            requeue: true,
            queue: DEFAULT_QUEUE.to_owned(),
            placement: Placement::default(),
            has_default_cpus: false,
            wants_snapshot: false,
        }
    }

    pub fn check(&self) -> Result<(), JobSpecError> {
        let runs_once = self.task_count == 1 && self.retries == 0 && !self.requeue;
        if !(1..=MAX_TASKS).contains(&self.task_count) {
            Err(JobSpecError::TaskCount(self.task_count))
        } else if self.retries > MAX_RETRIES {
            Err(JobSpecError::Retries)
        } else if self.name.len() > MAX_NAME_BYTES || self.name.chars().any(char::is_control) {
            Err(JobSpecError::Name)
        } else if self.task.terminal.is_some() && !(self.task.takes_input && runs_once) {
            Err(JobSpecError::Terminal)
        } else if self.task.takes_input && self.task_count > 1 {
            Err(JobSpecError::SharedInput)
        } else {
            self.task.check()?;
            self.check_placement()
        }
    }

    fn check_placement(&self) -> Result<(), JobSpecError> {
        let Placement { gang, on, after, max_running, ports, exclude, .. } = &self.placement;
        let is_throttled = max_running.is_some_and(|most| most.get() < self.task_count);
        let needs_several_hosts = gang.is_some_and(|gang| gang.one_per_host) && self.task_count > 1;
        if after.len() > MAX_DEPENDENCIES {
            Err(JobSpecError::Dependencies)
        } else if *ports > MAX_PORTS {
            Err(JobSpecError::Ports)
        } else if exclude.len() > MAX_EXCLUDED {
            Err(JobSpecError::Excluded)
        } else if on.as_ref().is_some_and(|on| exclude.contains(on)) {
            Err(JobSpecError::OnExcludedAgent)
        } else if let Some(name) =
            on.iter().chain(exclude).chain([&self.queue]).find(|n| !is_identifier(n))
        {
            Err(JobSpecError::Place(name.as_str().into()))
        } else if gang.is_some() && self.task.gpu.is_share {
            Err(JobSpecError::SharingGang)
        } else if gang.is_some() && is_throttled {
            Err(JobSpecError::ThrottledGang)
        } else if needs_several_hosts && on.is_some() {
            Err(JobSpecError::GangOnOneAgent)
        } else {
            Ok(())
        }
    }
}

impl From<JobSpec> for pb::SubmitJobRequest {
    fn from(spec: JobSpec) -> Self {
        let mut task = pb::TaskSpec::from(spec.task);
        if spec.has_default_cpus {
            task.resources.remove(CPUS);
        }
        Self {
            name: spec.name,
            task: Some(task),
            task_count: spec.task_count,
            retries: spec.retries,
            no_requeue: !spec.requeue,
            request_id: String::new(),
            queue: spec.queue,
            placement: Some(spec.placement.into()),
        }
    }
}

impl TryFrom<pb::SubmitJobRequest> for JobSpec {
    type Error = WireError;

    fn try_from(request: pb::SubmitJobRequest) -> Result<Self, WireError> {
        let task = request.task.ok_or(WireError::Missing("task"))?;
        let spec = Self {
            name: request.name,
            has_default_cpus: !task.resources.contains_key(CPUS),
            wants_snapshot: false,
            task: task.try_into()?,
            task_count: request.task_count.max(1),
            retries: request.retries,
            requeue: !request.no_requeue,
            queue: non_empty(request.queue).unwrap_or_else(|| DEFAULT_QUEUE.to_owned()),
            placement: request.placement.unwrap_or_default().into(),
        };
        spec.check().map_err(|error| WireError::Spec(error.into()))?;
        Ok(spec)
    }
}
