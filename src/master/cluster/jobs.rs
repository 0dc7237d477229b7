//! A job's life: submitted, and then led by its tasks.

use std::sync::Arc;

use uuid::Uuid;

use super::{Change, Cluster, LiveJob, StoredSpec, kills::killed_on_request};
use crate::model::{
    Job, JobId, JobSpec, JobState, Outcome, Reason, Subject, Task, TaskId, TaskState, User,
};

const MAX_LIVE_TASKS: usize = 200_000;
const MAX_LIVE_BYTES: usize = 512 << 20;

/// The size of one user's live jobs.
#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    tasks: usize,
    bytes: usize,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "one user's live jobs may have {MAX_LIVE_TASKS} tasks, and {} MiB of commands and \
     environments\n  help: wait for some of yours to end, or kill them", MAX_LIVE_BYTES >> 20
)]
pub struct BacklogError;

impl Cluster {
    /// For a job that its queue has admitted. Those that it comes after must be live, or completed.
    pub fn submit(&mut self, user: User, spec: JobSpec, request_id: Option<Uuid>) -> JobId {
        self.head.last_job += 1;
        let id = self.head.last_job;
        let job = Job {
            id,
            request_id,
            name: spec.name,
            user,
            queue: spec.queue,
            command: spec.task.command.clone(),
            workdir: spec.task.workdir.clone(),
            image: spec.task.image.as_ref().map(|image| image.source.to_string()),
            resources: spec.task.resources.clone(),
            task_count: spec.task_count,
            state: JobState::Accepted,
            submitted: self.now,
            started: None,
            ended: None,
            outcome: Outcome::default(),
            awaits: spec
                .placement
                .after
                .iter()
                .copied()
                .filter(|id| self.jobs.contains_key(id))
                .collect(),
            placement: spec.placement,
            time_limit: spec.task.time_limit,
            grace: Some(spec.task.grace),
            waiting_since: None,
            is_disbanded: false,
            restart: None,
        };
        let task_ids = (0..spec.task_count).map(|index| TaskId { job: id, index });
        let tasks = task_ids.clone().map(Task::new).collect();
        let (task, retries, requeue) = (Arc::new(spec.task), spec.retries, spec.requeue);
        let spec = Arc::new(StoredSpec { task, retries, requeue });
        self.step.effects.changes.push(Change::Spec(id, spec.clone()));
        self.step.changed_jobs.insert(id);
        self.add_job(LiveJob { job, spec, tasks, placed: 0, ended: 0 });
        self.record(id, Subject::Job(JobState::Accepted), Outcome::default());
        for task in task_ids {
            self.enter(task, TaskState::Pending, Outcome::default(), false);
            self.enqueue(task);
        }
        id
    }

    /// Live jobs are kept in memory, so each user but root may have only so much of them.
    pub fn check_backlog(&self, user: &User, spec: &JobSpec) -> Result<(), BacklogError> {
        let Backlog { tasks, bytes } = self.backlogs.get(&user.uid).copied().unwrap_or_default();
        let fits = tasks + spec.task_count as usize <= MAX_LIVE_TASKS
            && bytes + spec.task.text_bytes() <= MAX_LIVE_BYTES;
        if fits || user.uid == 0 { Ok(()) } else { Err(BacklogError) }
    }

    pub(super) fn add_job(&mut self, live: LiveJob) {
        let backlog = self.backlogs.entry(live.job.user.uid).or_default();
        backlog.tasks += live.tasks.len();
        backlog.bytes += live.spec.task.text_bytes();
        self.scheduler.add_job(live.job.id, live.ask());
        self.dependents.extend(live.job.awaits.iter().map(|&first| (first, live.job.id)));
        self.jobs.insert(live.job.id, live);
    }

    pub(super) fn remove_job(&mut self, id: JobId) {
        let Some(live) = self.jobs.remove(&id) else { return };
        let backlog = self.backlogs.entry(live.job.user.uid).or_default();
        backlog.tasks -= live.tasks.len();
        backlog.bytes -= live.spec.task.text_bytes();
        self.scheduler.remove_job(id);
    }

    /// A job that this batch has submitted, and that the store therefore cannot find yet.
    pub fn unstored_job(&self, request_id: Uuid) -> Option<&Job> {
        let mut jobs = self.step.changed_jobs.iter().filter_map(|&id| self.job(id));
        jobs.find(|job| job.request_id == Some(request_id))
    }

    pub(super) fn task_is_running(&mut self, id: JobId) {
        if self.job(id).is_some_and(|job| job.state == JobState::Accepted) {
            self.move_job(id, JobState::Running, Outcome::default());
        }
    }

    /// The first task to fail gives the job its reason. Until one has, the first to be killed does.
    pub(super) fn task_went_wrong(&mut self, id: TaskId, state: TaskState, outcome: &Outcome) {
        let Some(job) = self.edit_job(id.job) else { return };
        if job.outcome == Outcome::default()
            || (was_killed(&job.outcome) && state != TaskState::Killed)
        {
            job.outcome = outcome.clone();
            if job.task_count > 1 {
                let what = outcome.message.clone().unwrap_or_else(|| state.to_string());
                job.outcome.message = Some(format!("task {id}: {what}"));
            }
        }
    }

    /// Comes after placement, so that a job does not flicker between one task and the next.
    pub(super) fn follow_tasks(&mut self, id: JobId) {
        use JobState::*;
        let Some(LiveJob { job, tasks, placed, ended, .. }) = self.jobs.get(&id) else { return };
        let any = |state: TaskState| tasks.iter().any(|task| task.state == state);
        let path: &[JobState] = match job.state {
            Running if *ended < tasks.len() && *placed == 0 => &[Accepted],
            _ if *ended < tasks.len() => &[],
            Completed | Failed | Killed => &[],
            Failing => &[Failed],
            Killing => &[Killed],
            _ if any(TaskState::Failed) || any(TaskState::Gone) => &[Failing, Failed],
            _ if any(TaskState::Killed) => &[Killing, Killed],
            Accepted => &[Running, Completed],
            _ => &[Completed],
        };
        let outcome = match path {
            [Accepted] => Outcome::default(),
            [Killed] if !was_killed(&job.outcome) => Outcome {
                exit_code: job.outcome.exit_code,
                signal: job.outcome.signal,
                ..killed_on_request()
            },
            _ => job.outcome.clone(),
        };
        path.iter().for_each(|&state| self.move_job(id, state, outcome.clone()));
    }

    pub(super) fn move_job(&mut self, id: JobId, state: JobState, outcome: Outcome) {
        self.step.changed_jobs.insert(id);
        let Some(LiveJob { job, tasks, .. }) = self.jobs.get_mut(&id) else { return };
        debug_assert!(job.state.may_become(state), "job {id}: {} to {state}", job.state);
        job.state = state;
        if state == JobState::Running && job.started.is_none() {
            job.started = tasks.iter().filter_map(|task| task.started).min().or(Some(self.now));
        } else if state.has_ended() {
            job.ended = tasks
                .iter()
                .filter_map(|task| task.ended)
                .chain(job.started)
                .max()
                .or(Some(self.now));
            job.outcome = outcome.clone();
        }
        self.record(id, Subject::Job(state), outcome);
        if state.has_ended() {
            self.tell_dependents(id, state);
        }
    }
}

fn was_killed(outcome: &Outcome) -> bool {
    matches!(outcome.reason, Some(Reason::KilledByUser | Reason::Preempted))
}
