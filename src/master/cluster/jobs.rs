//! A job's life: it is submitted, and from then on its state follows those of its tasks.

use std::{collections::BTreeMap, sync::Arc};

use uuid::Uuid;

use super::{
    Change, Cluster,
    kills::killed_on_request,
    state::{Backlog, LiveJob, SharedEnvironment},
};
use crate::model::{
    Job, JobId, JobSpec, JobState, JobStatus, Outcome, Reason, Secrets, Subject, Task, TaskId,
    TaskState, User,
};

const MAX_LIVE_TASKS: usize = 200_000;
const MAX_LIVE_BYTES: usize = 512 << 20;

#[derive(Debug, thiserror::Error)]
#[error(
    "one user's live jobs may have {MAX_LIVE_TASKS} tasks, and {} MiB of commands and \
     environments\n  help: wait for some of yours to end, or kill them", MAX_LIVE_BYTES >> 20
)]
pub struct BacklogError;

impl Cluster {
    /// Adds a job that its queue has admitted. Each job that it comes after is live, or completed.
    pub fn submit(&mut self, user: User, mut spec: JobSpec, request_id: Option<Uuid>) -> JobId {
        self.head.last_job += 1;
        let id = self.head.last_job;
        let secrets = Secrets::take_from(&mut spec.task);
        if !self.environments.contains_key(&secrets.environment.digest) {
            self.store(Change::Environment(secrets.environment.clone()));
        }
        self.store(Change::Secrets(id, Some(secrets.clone())));

        let awaited = spec.placement.after.iter().filter(|id| self.jobs.contains_key(id));
        let status = JobStatus::accepted(self.record_time, awaited.copied().collect());
        let task_ids = (0..spec.task_count).map(|index| TaskId { job: id, index });
        self.batch.changed_jobs.insert(id);
        self.add_job(LiveJob {
            tasks: task_ids.clone().map(Task::new).collect(),
            job: Job { id, request_id, user, spec: Arc::new(spec), partial_spec: None, status },
            secrets,
            placed_count: 0,
            ended_count: 0,
            waiting_since: None,
            retry_times: BTreeMap::new(),
        });
        self.record_event(id, Subject::Job(JobState::Accepted), Outcome::default());
        for task in task_ids {
            self.set_task_state(task, TaskState::Pending, Outcome::default(), false);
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

    pub(super) fn add_job(&mut self, mut live: LiveJob) {
        let environment = &mut live.secrets.environment;
        let shared = self.environments.entry(environment.digest.clone()).or_insert_with(|| {
            SharedEnvironment { environment: environment.clone(), job_count: 0 }
        });
        shared.job_count += 1;
        *environment = shared.environment.clone();

        let id = live.job.id;
        let backlog = self.backlogs.entry(live.job.user.uid).or_default();
        backlog.tasks += live.tasks.len();
        backlog.bytes += live.job.spec.task.text_bytes() + live.secrets.text_bytes();
        self.scheduler.add_job(id, live.scheduler_request());
        self.dependents.extend(live.job.status.awaits.iter().map(|&awaited| (awaited, id)));
        self.jobs.insert(id, live);
    }

    /// Forgets a job that has ended, and has its secrets erased from the store.
    pub(super) fn remove_job(&mut self, id: JobId) {
        let Some(live) = self.jobs.remove(&id) else { return };
        let backlog = self.backlogs.entry(live.job.user.uid).or_default();
        backlog.tasks -= live.tasks.len();
        backlog.bytes -= live.job.spec.task.text_bytes() + live.secrets.text_bytes();
        self.scheduler.remove_job(id);
        self.avoidances.remove(&id);

        self.store(Change::Secrets(id, None));
        let digest = live.secrets.environment.digest;
        let Some(shared) = self.environments.get_mut(&digest) else { return };
        shared.job_count -= 1;
        if shared.job_count == 0 {
            self.environments.remove(&digest);
            self.store(Change::EnvironmentRemoved(digest));
        }
    }

    /// A job that this batch has submitted, and that the store therefore cannot find yet.
    pub fn unstored_job(&self, request_id: Uuid) -> Option<&Job> {
        let mut jobs = self.batch.changed_jobs.iter().filter_map(|&id| self.job(id));
        jobs.find(|job| job.request_id == Some(request_id))
    }

    pub(super) fn on_task_running(&mut self, id: JobId) {
        if self.job(id).is_some_and(|job| job.status.state == JobState::Accepted) {
            self.set_job_state(id, JobState::Running, Outcome::default());
        }
    }

    /// The first task to fail gives the job its outcome. Until one has, the first to be killed does.
    pub(super) fn on_task_failed(&mut self, id: TaskId, state: TaskState, outcome: &Outcome) {
        let has_several_tasks = self.job(id.job).is_some_and(|job| job.spec.task_count > 1);
        let Some(status) = self.status_mut(id.job) else { return };
        let replaces_kill = was_killed(&status.outcome) && state != TaskState::Killed;
        if status.outcome == Outcome::default() || replaces_kill {
            status.outcome = outcome.clone();
            if has_several_tasks {
                let what = outcome.message.clone().unwrap_or_else(|| state.to_string());
                status.outcome.message = Some(format!("task {id}: {what}"));
            }
        }
    }

    /// Moves the job to the state that its tasks imply. This runs after scheduling, so that a job
    /// does not fall back to ACCEPTED between the end of one task and the start of the next.
    pub(super) fn update_job_state(&mut self, id: JobId) {
        use JobState::*;
        let Some(live) = self.jobs.get(&id) else { return };
        let status = &live.job.status;
        let has_live_tasks = live.ended_count < live.tasks.len();
        let any_task_is = |state: TaskState| live.tasks.iter().any(|task| task.state == state);
        let next_states: &[JobState] = match status.state {
            Running if has_live_tasks && live.placed_count == 0 => &[Accepted],
            _ if has_live_tasks => &[],
            Completed | Failed | Killed => &[],
            Failing => &[Failed],
            Killing => &[Killed],
            _ if any_task_is(TaskState::Failed) || any_task_is(TaskState::Gone) => {
                &[Failing, Failed]
            }
            _ if any_task_is(TaskState::Killed) => &[Killing, Killed],
            Accepted => &[Running, Completed],
            _ => &[Completed],
        };
        let outcome = match next_states {
            [Accepted] => Outcome::default(),
            [Killed] if !was_killed(&status.outcome) => Outcome {
                exit_code: status.outcome.exit_code,
                signal: status.outcome.signal,
                ..killed_on_request()
            },
            _ => status.outcome.clone(),
        };
        for &state in next_states {
            self.set_job_state(id, state, outcome.clone());
        }
    }

    pub(super) fn set_job_state(&mut self, id: JobId, state: JobState, outcome: Outcome) {
        self.batch.changed_jobs.insert(id);
        let Some(LiveJob { job: Job { status, .. }, tasks, .. }) = self.jobs.get_mut(&id) else {
            return;
        };
        debug_assert!(status.state.may_become(state), "job {id}: {} to {state}", status.state);
        status.state = state;
        if state == JobState::Running && status.started.is_none() {
            let first_start = tasks.iter().filter_map(|task| task.started).min();
            status.started = first_start.or(Some(self.record_time));
        } else if state.has_ended() {
            let last_end = tasks.iter().filter_map(|task| task.ended).chain(status.started).max();
            status.ended = last_end.or(Some(self.record_time));
            status.outcome = outcome.clone();
        }
        self.record_event(id, Subject::Job(state), outcome);
        if state.has_ended() {
            self.on_dependency_ended(id, state);
        }
    }
}

fn was_killed(outcome: &Outcome) -> bool {
    matches!(outcome.reason, Some(Reason::KilledByUser | Reason::Preempted))
}
