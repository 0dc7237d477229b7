//! A job's life: it is submitted, and from then on its state follows those of its tasks.

use std::{collections::BTreeMap, sync::Arc};

use uuid::Uuid;

use super::{
    Change, Cluster,
    kills::killed_on_request,
    state::{Backlog, LiveJob},
};
use crate::model::{
    CPUS, GPUS, Hold, Job, JobId, JobSpec, JobState, JobStatus, Outcome, Reason, Refusal, Secrets,
    Subject, Task, TaskCounts, TaskId, TaskState, User,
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
    /// Adds a job that its queue has admitted. If a job that it comes after has ended already, call
    /// `apply_ended_dependencies` next.
    pub fn submit(&mut self, user: User, mut spec: JobSpec, request_id: Option<Uuid>) -> JobId {
        self.head.last_job += 1;
        let id = self.head.last_job;
        let secrets = Secrets::take_from(&mut spec.task);
        if !self.environments.contains_key(&secrets.environment.digest) {
            self.store(Change::Environment(secrets.environment.clone()));
        }
        self.store(Change::Secrets(id, Some(secrets.clone())));

        let status = self.first_status(&user, &spec);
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

    pub(super) fn first_status(&self, user: &User, spec: &JobSpec) -> JobStatus {
        let placement = &spec.placement;
        let awaits = placement.dependencies().filter(|id| self.jobs.contains_key(id)).collect();
        JobStatus {
            hold: placement.hold.then_some(Hold::Owner),
            begin: placement.begin.filter(|&begin| begin > self.now.wall),
            is_throttled: self.is_throttled(user, spec),
            ..JobStatus::accepted(self.record_time, awaits)
        }
    }

    /// Checks a job against its queue, and fills in what the queue and `--exclusive` add.
    pub fn admit(&self, user: &User, mut spec: JobSpec) -> Result<JobSpec, Refusal> {
        if spec.placement.is_exclusive {
            self.grow_to_whole_host(user, &mut spec)?;
        }
        let spec = self.settings.queues.admit(user, spec)?;
        self.check_reservation(user, &spec).map(|()| spec)
    }

    /// What nobody else can use is the job's to use, and counts against its queue.
    fn grow_to_whole_host(&self, user: &User, spec: &mut JobSpec) -> Result<(), Refusal> {
        spec.queue = self.settings.queues.resolve(user, &spec.queue);
        let request = self.scheduler_request(user, spec, &self.first_status(user, spec));
        let host = self.scheduler.smallest_host_for(request).ok_or(Refusal::NoWholeHost)?;
        for resource in [CPUS, GPUS] {
            spec.task.resources.set(resource, host.get(resource));
        }
        spec.has_default_cpus = false;
        Ok(())
    }

    /// Live jobs are kept in memory, so each user but root may have only so much of them.
    pub fn check_backlog(&self, user: &User, spec: &JobSpec) -> Result<(), BacklogError> {
        let size = |backlog: &Backlog| (backlog.tasks.values().sum::<usize>(), backlog.bytes);
        let (tasks, bytes) = self.backlogs.get(&user.uid).map_or((0, 0), size);
        let fits = tasks + spec.task_count as usize <= MAX_LIVE_TASKS
            && bytes + spec.text_bytes() <= MAX_LIVE_BYTES;
        if fits || user.uid == 0 { Ok(()) } else { Err(BacklogError) }
    }

    pub(super) fn add_job(&mut self, mut live: LiveJob) {
        live.secrets.environment = self.share_environment(&live.secrets.environment);
        let id = live.job.id;
        let backlog = self.backlogs.entry(live.job.user.uid).or_default();
        *backlog.tasks.entry(live.job.spec.queue.clone()).or_default() += live.tasks.len();
        backlog.bytes += live.job.spec.text_bytes() + live.secrets.text_bytes();
        let Job { user, spec, status, .. } = &live.job;
        if !self.uids.contains_key(&user.name) {
            self.uids.insert(user.name.clone(), user.uid);
            self.fair_share_due = self.now.monotonic;
        }
        let mut request = self.scheduler_request(user, spec, status);
        std::sync::Arc::make_mut(&mut request.shape).image = live.image_need();
        self.scheduler.add_job(id, request);
        self.begin_times.extend(status.begin.map(|begin| (begin, id)));
        self.dependents.extend(live.job.status.awaits.iter().map(|&awaited| (awaited, id)));
        self.join_throttle(&live.job);
        self.jobs.insert(id, Box::new(live));
    }

    /// Forgets a job that has ended.
    pub(super) fn remove_job(&mut self, id: JobId) {
        let Some(live) = self.jobs.remove(&id) else { return };
        let backlog = self.backlogs.entry(live.job.user.uid).or_default();
        backlog
            .tasks
            .entry(live.job.spec.queue.clone())
            .and_modify(|count| *count -= live.tasks.len());
        backlog.bytes -= live.job.spec.text_bytes() + live.secrets.text_bytes();
        self.scheduler.remove_job(id);
        self.avoidances.remove(&id);

        if let Some(begin) = live.job.status.begin {
            self.begin_times.remove(&(begin, id));
        }
        self.erase_or_keep_secrets(&live.job, live.secrets);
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
            status.outcome = outcome.without_output();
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
            Running if status.is_completing => &[Completed],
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
        let Some(LiveJob { job: Job { status, .. }, tasks, .. }) =
            self.jobs.get_mut(&id).map(Box::as_mut)
        else {
            return;
        };
        debug_assert!(status.state.may_become(state), "job {id}: {} to {state}", status.state);
        status.state = state;
        let is_first_start = state == JobState::Running && status.started.is_none();
        if is_first_start {
            let first_start = tasks.iter().filter_map(|task| task.started).min();
            status.started = first_start.or(Some(self.record_time));
        } else if state.has_ended() {
            let last_end = tasks.iter().filter_map(|task| task.ended).chain(status.started).max();
            status.ended = last_end.or(Some(self.record_time));
            status.outcome = outcome.clone();
            status.task_counts = Some(TaskCounts::of(tasks));
        }
        self.record_event(id, Subject::Job(state), outcome);
        if is_first_start || state.has_ended() {
            self.notify_of_job(id);
        }
        if state.has_ended() {
            self.update_throttle(id);
            self.on_dependency_ended(id, state);
        }
    }
}

fn was_killed(outcome: &Outcome) -> bool {
    matches!(outcome.reason, Some(Reason::KilledByUser | Reason::Preempted | Reason::GpuIdle))
}
