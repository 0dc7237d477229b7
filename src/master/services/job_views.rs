//! Jobs, tasks and events as clients see them, less what the caller may not.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::estimates::TimedEstimates;
use crate::{
    master::{access::Caller, cluster::Cluster},
    model::{
        Attempt, Event, Job, JobId, Outcome, PartialSpec, Reason, Subject, Task, TaskCounts,
        TaskSample, TaskState, Time, WaitReason, Waiting, wire::encode_duration,
    },
    rpc::{WireEnum, encode_quantities, pb},
};

/// What the engine knows of a live job, beyond its stored record.
#[derive(Default)]
pub struct LiveStatus {
    pub waiting: Option<Waiting>,
    pub task_counts: Option<TaskCounts>,
    /// When the last of its running tasks started.
    pub last_start: Option<Time>,
    /// Set once its owner has been warned of idle GPUs.
    pub idle: Option<Duration>,
}

impl LiveStatus {
    pub fn of(cluster: &Cluster, ids: &BTreeSet<JobId>) -> BTreeMap<JobId, Self> {
        let mut waits = cluster.explain(ids);
        let status = |&id: &JobId| {
            let tasks = cluster.tasks(id);
            let running = tasks.iter().filter(|task| task.last_reachable == TaskState::Running);
            let status = Self {
                waiting: waits.remove(&id),
                task_counts: Some(TaskCounts::of(tasks)),
                last_start: running.filter_map(|task| task.started).max(),
                idle: cluster.warned_idle_time(id),
            };
            (!tasks.is_empty()).then_some((id, status))
        };
        ids.iter().filter_map(status).collect()
    }

    pub(super) fn may_have_estimate(&self) -> bool {
        use WaitReason::*;
        let reason = self.waiting.as_ref().and_then(Waiting::reason);
        !matches!(reason, None | Some(Held | Image | NoAgentFits))
            && !matches!(self.waiting, Some(Waiting::Throttled(_)))
    }
}

/// The same for a placed task.
#[derive(Default)]
pub(super) struct LiveTask {
    sample: Option<TaskSample>,
    address: String,
}

impl LiveTask {
    /// By index.
    pub fn of(cluster: &Cluster, job: JobId) -> BTreeMap<u32, Self> {
        let own_host =
            nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let describe = |task: &Task| {
            let agent = cluster.agent(&task.current_attempt()?.agent)?;
            let address = agent.record.info.address.clone().unwrap_or_else(|| own_host.clone());
            Some((task.id.index, Self { sample: cluster.sample_of(task).cloned(), address }))
        };
        cluster
            .tasks(job)
            .iter()
            .filter(|task| task.state.is_placed())
            .filter_map(describe)
            .collect()
    }
}

/// A failed launch's message quotes the command or its paths, so others are not shown it.
fn message(outcome: &Outcome, shows_details: bool) -> String {
    match outcome.reason {
        Some(Reason::LaunchFailed) if !shows_details => "the launch failed".to_owned(),
        _ => outcome.message.clone().unwrap_or_default(),
    }
}

fn reason(outcome: &Outcome) -> i32 {
    outcome.reason.map_or(0, Reason::to_wire)
}

pub fn waiting(waiting: &Waiting) -> Option<pb::Waiting> {
    let resource = waiting.lacking_resource().unwrap_or_default().to_owned();
    Some(pb::Waiting { reason: waiting.reason()?.to_wire(), resource, ..pb::Waiting::default() })
}

fn waiting_with_estimate(
    id: JobId,
    live: &LiveStatus,
    forecast: Option<&TimedEstimates>,
) -> Option<pb::Waiting> {
    let forecast = forecast.filter(|_| live.may_have_estimate());
    let estimate = forecast.map(|forecast| forecast.of(id)).unwrap_or_default();
    Some(pb::Waiting {
        position: estimate.position,
        expected_start_ms: estimate.start.map(|time| time.0),
        no_estimate: estimate.why_unknown.unwrap_or_default(),
        ..waiting(live.waiting.as_ref()?)?
    })
}

pub fn job(
    job: &Job,
    live: Option<&LiveStatus>,
    forecast: Option<&TimedEstimates>,
    caller: &Caller,
) -> pb::Job {
    let Job { spec, status, .. } = job;
    let shows_details = caller.may_see_details_of(job.user.uid);
    let live = live.filter(|_| !status.state.has_ended());
    let waiting = live.and_then(|live| live.waiting.as_ref());
    let task_counts = live.and_then(|live| live.task_counts).or(status.task_counts);
    let running = live.and_then(|live| live.last_start).zip(spec.task.time_limit);
    let knows_grace = job.partial_spec != Some(PartialSpec::SummaryWithoutLimits);
    let mut view = pb::Job {
        id: job.id,
        name: spec.name.clone(),
        user: job.user.name.clone(),
        queue: spec.queue.clone(),
        state: status.state.to_wire(),
        submitted_ms: status.submitted.0,
        started_ms: status.started.map(|time| time.0),
        ended_ms: status.ended.map(|time| time.0),
        reason: reason(&status.outcome),
        waiting: live.and_then(|live| waiting_with_estimate(job.id, live, forecast)),
        message: waiting
            .map_or_else(|| message(&status.outcome, shows_details), Waiting::to_string),
        task_count: spec.task_count,
        resources: encode_quantities(&spec.task.resources),
        time_limit_ms: spec.task.time_limit.map(encode_duration),
        grace_ms: knows_grace.then(|| encode_duration(spec.task.grace)),
        placement: Some(spec.placement.clone().into()),
        task_counts: task_counts.map(
            |TaskCounts { waiting, running, finished, failed, killed }| pb::TaskCounts {
                waiting,
                running,
                finished,
                failed,
                killed,
            },
        ),
        deadline_ms: running.map(|(start, limit)| start.plus(limit).0),
        idle_ms: live.and_then(|live| live.idle).map(encode_duration),
        held: (status.hold.is_some() || status.is_denied) && !status.state.has_ended(),
        resumes: spec.resumes,
        tags: spec.tags.clone().into_iter().collect(),
        retry_of: spec.retry_of.as_ref().map(|of| of.job),
        ..pb::Job::default()
    };
    if shows_details {
        view.command = spec.task.command.iter().map(|argument| argument.0.clone()).collect();
        view.workdir = spec.task.workdir.0.clone();
        view.image = spec.task.image.as_ref().map(|i| i.source.to_string()).unwrap_or_default();
    }
    view
}

pub(super) fn task(
    job: &Job,
    task: Task,
    live: LiveTask,
    waiting: Option<&Waiting>,
    shows_details: bool,
) -> pb::Task {
    let note = waiting.and_then(Waiting::task_message).filter(|_| task.state == TaskState::Pending);
    let ended = task
        .current_attempt()
        .filter(|attempt| attempt.ended.is_some())
        .map(|attempt| TaskSample { usage: attempt.usage, ..TaskSample::default() });
    let sample = ended.or(live.sample);
    let note = note.or(sample.as_ref().and_then(|sample| sample.note.clone()));
    let attempt = |attempt: &Attempt| {
        let so_far = sample.as_ref().filter(|_| attempt.ended.is_none());
        pb::Attempt {
            number: attempt.number,
            agent: attempt.agent.clone(),
            placed_ms: attempt.placed.max(job.status.submitted).0,
            ended_ms: attempt.ended.map(|time| time.0),
            usage: Some(so_far.map_or(attempt.usage, |sample| sample.usage).into()),
        }
    };
    let item = job.spec.items.get(task.id.index as usize).filter(|_| shows_details);
    pb::Task {
        attempts: task.attempts.iter().map(attempt).collect(),
        address: live.address,
        reported_index: Some(job.spec.reported_index(task.id.index).0),
        resumes_used: task.resumes_used,
        item: item.map(|item| item.0.clone()).unwrap_or_default(),
        sample: sample.map(Into::into),
        id: Some(task.id.into()),
        attempt: task.attempt,
        ports: task
            .current_attempt()
            .iter()
            .flat_map(|attempt| job.ports_of(attempt))
            .map(|&p| p.into())
            .collect(),
        agent: task.current_attempt().map(|attempt| attempt.agent.clone()).unwrap_or_default(),
        state: task.state.to_wire(),
        reason: reason(&task.outcome),
        message: note.unwrap_or_else(|| message(&task.outcome, shows_details)),
        exit_code: task.outcome.exit_code,
        signal: task.outcome.signal,
        gpus: task.gpus,
    }
}

pub fn event(event: &Event, caller: &Caller) -> pb::Event {
    let change = match event.subject {
        Subject::Job(state) => pb::event::Change::JobState(state.to_wire()),
        Subject::Action(action) => pb::event::Change::Action(action.to_wire()),
        Subject::Task { index, attempt, state, task_ended } => {
            pb::event::Change::Task(pb::TaskChange {
                index,
                attempt,
                state: state.to_wire(),
                attempt_ended: state.has_ended(),
                task_ended,
            })
        }
    };
    let shows_details = caller.may_see_details_of(event.owner);
    let last_lines = event.outcome.last_lines.clone().filter(|_| shows_details);
    pb::Event {
        last_lines: last_lines.map(|lines| (*lines).into()),
        seq: event.seq,
        time_ms: event.time.0,
        job: event.job,
        change: Some(change),
        reason: reason(&event.outcome),
        message: message(&event.outcome, shows_details),
        exit_code: event.outcome.exit_code,
        signal: event.outcome.signal,
        by: event.by.clone().unwrap_or_default(),
    }
}
