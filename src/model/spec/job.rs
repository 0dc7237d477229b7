//! A job's spec: the task that it runs, how many times, and where.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Placement, StopOrder, TaskSpec, TaskSpecError, task::MAX_TEXT_BYTES};
use crate::model::{
    CPUS, Capabilities, JobId, NotifyOn, OsText, Scalar, is_identifier, pb,
    wire::{WireError, invalid, non_empty},
};

pub const DEFAULT_QUEUE: &str = "root.default";

const MAX_TASKS: u32 = 10_000;
const MAX_RETRIES: u32 = 1000;
const MAX_DEPENDENCIES: usize = 1000;
const MAX_EXCLUDED: usize = 1000;
const MAX_FEATURES: usize = 32;
const MAX_PORTS: u16 = 100;
const MAX_NAME_BYTES: usize = 256;
const MAX_TAGS: usize = 32;
const MAX_TAG_BYTES: usize = 1024;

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
    /// The other resources that the queue has filled in.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub default_resources: BTreeSet<String>,
    /// How often a task is requeued at its time limit.
    pub resumes: u32,
    /// The lines of `--each`: none, or one for each task.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<OsText>,
    /// Only task 0 runs the command.
    pub allocates: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_of: Option<RetryOf>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub notify: BTreeSet<NotifyOn>,
}

/// Set for a job from `berth retry`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetryOf {
    pub job: JobId,
    /// The index that each task had in the first job. Empty if the tasks are numbered anew.
    pub indexes: Vec<u32>,
    /// How many tasks the first job had.
    pub task_count: u32,
    pub reuses_environment: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum JobSpecError {
    #[error(transparent)]
    Task(#[from] TaskSpecError),
    #[error("a task with a terminal takes input, is its job's only one, and is not started again")]
    Terminal,
    #[error("the tasks of a gang cannot share GPUs")]
    SharingGang,
    #[error("--exclusive takes a host's whole GPUs, and cannot go with --gpu-share or --mig")]
    ExclusivePart,
    #[error("a job has 1 to {MAX_TASKS} tasks, not {0}\n  help: split it into several jobs")]
    TaskCount(u32),
    #[error("a task may be retried {MAX_RETRIES} times at most")]
    Retries,
    #[error("a task may be resumed {MAX_RETRIES} times at most")]
    Resumes,
    #[error("the job has {tasks} tasks, and {listed} lines or indexes for them")]
    ListLength { tasks: u32, listed: usize },
    #[error(
        "the lines of --each, the command and the environment may take {MAX_TEXT_BYTES} bytes together\n  \
         help: split it into several jobs, or list the names of files"
    )]
    ItemsTooLarge,
    #[error("--allocate needs --nodes or --gang hard, and cannot go with --each")]
    Allocation,
    #[error(
        "a job may ask for {MAX_FEATURES} features at most, named with letters, digits, `.`, `-` and `_`"
    )]
    Features,
    #[error("a throttle is named with letters, digits, `.`, `-` and `_`")]
    Throttle,
    #[error("a job's name has {MAX_NAME_BYTES} bytes at most, and no control characters")]
    Name,
    #[error(
        "a job may have {MAX_TAGS} tags, named with letters, digits, `.`, `-` and `_`, each with \
         {MAX_TAG_BYTES} bytes at most and no control characters"
    )]
    Tags,
    #[error("only a job of one task can take standard input")]
    SharedInput,
    #[error("a job may come after {MAX_DEPENDENCIES} others at most")]
    Dependencies,
    #[error("a task may have {MAX_PORTS} ports at most")]
    Ports,
    #[error("`{0}` is not the name of a queue, an agent or a reservation")]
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
            default_resources: BTreeSet::new(),
            resumes: 0,
            items: Vec::new(),
            allocates: false,
            retry_of: None,
            tags: BTreeMap::new(),
            notify: BTreeSet::new(),
        }
    }

    /// What counts against its user's limit on live jobs.
    pub fn text_bytes(&self) -> usize {
        let tags = self.tags.iter().map(|(name, value)| name.len() + value.len());
        self.task.text_bytes()
            + self.items.iter().map(OsText::execve_bytes).chain(tags).sum::<usize>()
    }

    /// The task's `BERTH_TASK_INDEX` and `BERTH_TASK_COUNT`.
    pub fn reported_index(&self, index: u32) -> (u32, u32) {
        let retry_of = self.retry_of.as_ref();
        let first = retry_of.and_then(|of| Some((*of.indexes.get(index as usize)?, of.task_count)));
        first.unwrap_or((index, self.task_count))
    }

    /// Whether that task only holds room for task 0.
    pub fn is_idle(&self, index: u32) -> bool {
        self.allocates && index > 0
    }

    /// Turns a copy of `self.task` into what the task with that index runs.
    pub fn fit_to_task(&self, task: &mut TaskSpec, index: u32) {
        if let Some(item) = self.items.get(index as usize) {
            for argument in &mut task.command {
                *argument = with_item(argument, item);
            }
            task.environment.push(OsText([b"BERTH_ITEM=", &item.0[..]].concat()));
        }
        task.is_idle = self.is_idle(index);
        if task.is_idle {
            // It starts before task 0, whose time must not be cut short by that.
            task.time_limit = None;
            task.output_file = None;
            task.error_file = None;
        }
    }

    /// What an agent must have to run its tasks.
    pub fn needs(&self) -> Capabilities {
        let task = &self.task;
        let needs_first_revision = task.warning.is_some()
            || task.error_file.is_some()
            || task.stop != StopOrder::default()
            || task.nested
            || task.pins_cpus
            || self.allocates
            || self.retry_of.as_ref().is_some_and(|of| !of.indexes.is_empty());
        let features = self.placement.features.clone();
        Capabilities { protocol_revision: needs_first_revision.into(), features }
    }

    /// Whether a master of the first release would ignore a part of it.
    pub fn needs_newer_master(&self) -> bool {
        let placement = &self.placement;
        self.needs() != Capabilities::default()
            || self.resumes > 0
            || !self.items.is_empty()
            || self.retry_of.is_some()
            || !self.tags.is_empty()
            || !placement.exclude.is_empty()
            || !placement.after_any.is_empty()
            || !placement.after_failure.is_empty()
            || placement.is_exclusive
            || placement.hold
            || placement.begin.is_some()
            || placement.throttle.is_some()
            || placement.reservation.is_some()
            || !self.notify.is_empty()
    }

    /// Takes out the resources that its queue has filled in, so that they can be worked out again.
    pub fn drop_queue_defaults(&mut self) {
        for name in std::mem::take(&mut self.default_resources) {
            self.task.resources.set(&name, Scalar::ZERO);
        }
        if self.has_default_cpus {
            self.task.resources.set(CPUS, Scalar::ONE);
        }
    }

    pub fn check(&self) -> Result<(), JobSpecError> {
        let runs_once =
            self.task_count == 1 && self.retries == 0 && self.resumes == 0 && !self.requeue;
        if !(1..=MAX_TASKS).contains(&self.task_count) {
            Err(JobSpecError::TaskCount(self.task_count))
        } else if self.retries > MAX_RETRIES {
            Err(JobSpecError::Retries)
        } else if self.resumes > MAX_RETRIES {
            Err(JobSpecError::Resumes)
        } else if self.name.len() > MAX_NAME_BYTES || self.name.chars().any(char::is_control) {
            Err(JobSpecError::Name)
        } else if self.tags.len() > MAX_TAGS || !self.tags.iter().all(is_tag) {
            Err(JobSpecError::Tags)
        } else if self.task.terminal.is_some() && !(self.task.takes_input && runs_once) {
            Err(JobSpecError::Terminal)
        } else if self.task.takes_input && self.task_count > 1 {
            Err(JobSpecError::SharedInput)
        } else {
            self.task.check()?;
            self.check_tasks()?;
            self.check_placement()
        }
    }

    fn check_tasks(&self) -> Result<(), JobSpecError> {
        let tasks = self.task_count;
        let lengths = [self.items.len(), self.retry_of.as_ref().map_or(0, |of| of.indexes.len())];
        let is_hard_gang = self.placement.gang.is_some_and(|gang| gang.is_hard);
        if let Some(listed) = lengths.into_iter().find(|&n| n != 0 && n != tasks as usize) {
            return Err(JobSpecError::ListLength { tasks, listed });
        } else if self.allocates && !(is_hard_gang && self.items.is_empty()) {
            return Err(JobSpecError::Allocation);
        } else if let Some(item) = self.items.iter().find(|item| item.0.contains(&0)) {
            return Err(TaskSpecError::Nul(item.clone()).into());
        }
        let longest = (0..).zip(&self.items).max_by_key(|(_, item)| item.0.len());
        let Some((index, item)) = longest else { return Ok(()) };
        let uses = self.task.command.iter().flat_map(|a| a.0.windows(2)).filter(|w| w == b"{}");
        if self.text_bytes() > MAX_TEXT_BYTES || uses.count() * item.0.len() > MAX_TEXT_BYTES {
            return Err(JobSpecError::ItemsTooLarge);
        }
        let mut largest = self.task.clone();
        self.fit_to_task(&mut largest, index);
        Ok(largest.check()?)
    }

    fn check_placement(&self) -> Result<(), JobSpecError> {
        let Placement { gang, on, max_running, ports, exclude, features, .. } = &self.placement;
        let is_throttled = max_running.is_some_and(|most| most.get() < self.task_count);
        let needs_several_hosts = gang.is_some_and(|gang| gang.one_per_host) && self.task_count > 1;
        if self.placement.dependencies().count() > MAX_DEPENDENCIES {
            Err(JobSpecError::Dependencies)
        } else if features.len() > MAX_FEATURES || !features.iter().all(|f| is_identifier(f)) {
            Err(JobSpecError::Features)
        } else if self.placement.throttle.as_ref().is_some_and(|t| !is_identifier(&t.name)) {
            Err(JobSpecError::Throttle)
        } else if *ports > MAX_PORTS {
            Err(JobSpecError::Ports)
        } else if exclude.len() > MAX_EXCLUDED {
            Err(JobSpecError::Excluded)
        } else if on.as_ref().is_some_and(|on| exclude.contains(on)) {
            Err(JobSpecError::OnExcludedAgent)
        } else if let Some(name) = on
            .iter()
            .chain(exclude)
            .chain([&self.queue])
            .chain(&self.placement.reservation)
            .find(|n| !is_identifier(n))
        {
            Err(JobSpecError::Place(name.as_str().into()))
        } else if gang.is_some() && self.task.gpu.is_share {
            Err(JobSpecError::SharingGang)
        } else if self.placement.is_exclusive
            && (self.task.gpu.is_share
                || self.task.gpu_units().is_some_and(|(name, _)| name != crate::model::GPUS))
        {
            Err(JobSpecError::ExclusivePart)
        } else if gang.is_some() && is_throttled {
            Err(JobSpecError::ThrottledGang)
        } else if needs_several_hosts && on.is_some() {
            Err(JobSpecError::GangOnOneAgent)
        } else {
            Ok(())
        }
    }
}

fn is_tag((name, value): (&String, &String)) -> bool {
    is_identifier(name) && value.len() <= MAX_TAG_BYTES && !value.chars().any(char::is_control)
}

/// Replaces each `{}` in the argument. One in the item itself stays.
fn with_item(argument: &OsText, item: &OsText) -> OsText {
    let mut filled = Vec::new();
    let mut rest = argument.0.as_slice();
    while let Some(at) = rest.windows(2).position(|pair| pair == b"{}") {
        filled.extend([&rest[..at], &item.0].concat());
        rest = &rest[at + 2..];
    }
    filled.extend(rest);
    OsText(filled)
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
            resumes: spec.resumes,
            items: spec.items.into_iter().map(|item| item.0).collect(),
            allocates: spec.allocates,
            tags: spec.tags.into_iter().collect(),
            notify: spec.notify.iter().map(NotifyOn::to_string).collect(),
            retry_of: spec.retry_of.map(
                |RetryOf { job, indexes, task_count, reuses_environment }| pb::RetryOf {
                    job,
                    indexes,
                    task_count,
                    reuses_environment,
                },
            ),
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
            task: TaskSpec { is_idle: false, ..task.try_into()? },
            task_count: request.task_count.max(1),
            retries: request.retries,
            requeue: !request.no_requeue,
            queue: non_empty(request.queue).unwrap_or_else(|| DEFAULT_QUEUE.to_owned()),
            placement: request.placement.unwrap_or_default().into(),
            default_resources: BTreeSet::new(),
            resumes: request.resumes,
            items: request.items.into_iter().map(OsText).collect(),
            allocates: request.allocates,
            tags: request.tags.into_iter().collect(),
            notify: request
                .notify
                .iter()
                .map(|on| on.parse().map_err(invalid("notify")))
                .collect::<Result<_, _>>()?,
            retry_of: request.retry_of.map(
                |pb::RetryOf { job, indexes, task_count, reuses_environment }| RetryOf {
                    job,
                    indexes,
                    task_count,
                    reuses_environment,
                },
            ),
        };
        spec.check().map_err(|error| WireError::Spec(error.into()))?;
        Ok(spec)
    }
}
