//! `berth update` and `berth requeue`: changes to a live job. Each is an event in its history.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::Cluster;
use crate::{
    model::{
        Job, JobAction, JobId, JobSpec, JobSpecError, JobState, JobUpdate, MasterMessage, Outcome,
        RanWith, Reason, Refusal, Subject, Target, Task, TaskId, User, units::format_duration,
    },
    scheduler::Delay,
};

/// A task's record lists all its attempts, and must not outgrow what the store takes.
const MAX_ATTEMPTS_FOR_REQUEUE: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error("job {0} has ended, or is ending\n  help: run it again with `berth retry {0}`")]
    Ended(JobId),
    #[error("root or an admin has held job {0}, and you cannot lift that hold")]
    HeldByAdmin(JobId),
    #[error("job {0} has no time limit to add to\n  help: give one with `--time DUR`")]
    NoTimeLimit(JobId),
    #[error(
        "job {0} has started, and its queue and resources change only while all of it waits\n  \
         help: run `berth hold {0}` and `berth requeue {0}` first"
    )]
    Placed(JobId),
    #[error(
        "task {0} was started by an older agent, which cannot change its time limit\n  \
         help: upgrade that agent, and then `berth requeue` the task"
    )]
    OldExecutor(TaskId),
    #[error("task {0} is already being stopped, so more time cannot reach it")]
    Stopping(TaskId),
    #[error(
        "it started ahead of job {} because it would end in time, and could now delay that\n  help: {}",
        .0.job, spare_time(.0.spare)
    )]
    Delays(Delay),
    #[error("job {0} was submitted without --throttle, and cannot get one")]
    NoThrottle(JobId),
    #[error("it would run into the reservation {0}\n  help: see `berth reserve list`, or ask root")]
    Reserved(String),
    #[error("{0} is not running")]
    NotRunning(Target),
    #[error(
        "job {0} may not start again: it has --no-requeue or a terminal\n  help: end it with `berth kill {0}`"
    )]
    NoRequeue(JobId),
    #[error(
        "task {0} has had {MAX_ATTEMPTS_FOR_REQUEUE} attempts, and is not requeued on request any more"
    )]
    TooManyAttempts(TaskId),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Spec(#[from] JobSpecError),
}

fn spare_time(spare: Option<Duration>) -> String {
    match spare.map(|spare| Duration::from_secs(spare.as_secs())) {
        None => "its agent is away or drained; try again when that is back, or ask root".to_owned(),
        Some(Duration::ZERO) => "ask root".to_owned(),
        Some(spare) => format!("add {} at most, or ask root", format_duration(spare)),
    }
}

pub struct Updated {
    /// What has changed, in words. Empty if nothing has.
    pub changes: String,
    /// The agents that are away, and so have yet to hear of a new time limit.
    pub unreached_agents: BTreeSet<String>,
}

impl Cluster {
    /// `caller` is the job's owner, an admin of it, or root. Nothing changes if there is an error.
    pub fn update(
        &mut self,
        id: JobId,
        update: &JobUpdate,
        caller: &User,
    ) -> Result<Updated, ChangeError> {
        let job = self.changeable_job(id)?.clone();
        let spec = self.updated_spec(&job, update, caller)?;
        let has_new_limit = spec.task.time_limit != job.spec.task.time_limit;
        if has_new_limit {
            self.check_time_change(&job, &spec, caller)?;
        }
        let changes = update.describe(&job.spec, &spec);
        let mut updated = Updated { changes, unreached_agents: BTreeSet::new() };
        if updated.changes.is_empty() {
            return Ok(updated);
        }

        self.record_action(id, JobAction::Updated, &updated.changes, caller);
        if update.needs_admission() {
            self.keep_charges_of_past_attempts(&job);
        }
        self.replace_spec(id, spec, update.first);
        self.update_throttle(id);
        if let Some(begin) = update.begin {
            self.set_begin(id, begin);
        }
        for task in self.tasks_where(id, |task| has_new_limit && task.state.is_placed()) {
            self.send_time_limit(task);
            let is_away =
                |name: &String| self.agent(name).is_none_or(|agent| agent.session.is_none());
            updated.unreached_agents.extend(self.agent_of(task).filter(is_away));
        }
        Ok(updated)
    }

    pub(super) fn changeable_job(&self, id: JobId) -> Result<&Job, ChangeError> {
        let is_changeable = |job: &&Job| {
            matches!(job.status.state, JobState::Accepted | JobState::Running)
                && !job.status.is_completing
        };
        self.job(id).filter(is_changeable).ok_or(ChangeError::Ended(id))
    }

    /// Only what changes is held to the queue's rules, which may be stricter than they were.
    fn updated_spec(
        &self,
        job: &Job,
        update: &JobUpdate,
        caller: &User,
    ) -> Result<JobSpec, ChangeError> {
        if let Some(queue) = self.settings.queues.denial(caller, &job.spec.queue) {
            return Err(
                Refusal::Denied { user: caller.name.clone(), queue: queue.name.clone() }.into()
            );
        }
        let mut spec = update.applied_to(&job.spec).ok_or(ChangeError::NoTimeLimit(job.id))?;
        if update.throttle_limit.is_some() && spec.placement.throttle.is_none() {
            return Err(ChangeError::NoThrottle(job.id));
        }
        if update.needs_admission() {
            if self.tasks(job.id).iter().any(|task| task.state.is_placed()) {
                return Err(ChangeError::Placed(job.id));
            }
            let keeps_priority = update.queue.is_none() && update.priority.is_none();
            if keeps_priority {
                spec.placement.priority = 0;
            }
            // An admin moves a job only where its owner could, and root's only where they could.
            let user = if [0, job.user.uid].contains(&caller.uid) || job.user.uid == 0 {
                caller
            } else {
                &job.user
            };
            spec = self.admit(user, spec)?;
            self.check_task_count(
                user,
                &spec.queue,
                spec.task_count as usize,
                Some(&job.spec.queue),
            )?;
            if keeps_priority {
                spec.placement.priority = job.spec.placement.priority;
            }
        } else if let Some(rules) = self.scheduler.rules_of(job.id) {
            if let Some(priority) = update.priority {
                rules.check_priority(&spec.queue, caller, priority)?;
            }
            if spec.task.time_limit > job.spec.task.time_limit {
                rules.check_time(&spec.queue, spec.task.time_limit)?;
            }
        }
        spec.check()?;
        Ok(spec)
    }

    fn check_time_change(
        &mut self,
        job: &Job,
        spec: &JobSpec,
        caller: &User,
    ) -> Result<(), ChangeError> {
        let limited = |task: &&Task| task.state.is_placed() && !spec.is_idle(task.id.index);
        let running: Vec<&Task> = self.tasks(job.id).iter().filter(limited).collect();
        let is_old =
            |task: &&&Task| task.current_attempt().is_some_and(|a| !a.can_change_time_limit);
        if let Some(task) = running.iter().find(is_old) {
            return Err(ChangeError::OldExecutor(task.id));
        }
        // Where another attempt or task may follow, the new limit is still of use.
        if let [only] = running[..]
            && only.outcome.reason == Some(Reason::TimeLimit)
            && spec.task_count == 1
            && only.resumes_used >= spec.resumes
        {
            return Err(ChangeError::Stopping(only.id));
        }
        if caller.uid == 0 {
            return Ok(());
        }
        let request = self.scheduler_request(&job.user, spec, &job.status);
        if let Some(name) = self.scheduler.reservation_crossed_by(job.id, request.clone()) {
            return Err(ChangeError::Reserved(name));
        }
        let delay = self.scheduler.delay_by(job.id, request, self.now.monotonic);
        delay.map_or(Ok(()), |delay| Err(ChangeError::Delays(delay)))
    }

    fn keep_charges_of_past_attempts(&mut self, job: &Job) {
        let ran_with =
            RanWith { queue: job.spec.queue.clone(), resources: job.spec.task.resources.clone() };
        for id in self.tasks_where(job.id, |task| !task.attempts.is_empty()) {
            for attempt in self.task_mut(id).into_iter().flat_map(|task| &mut task.attempts) {
                attempt.ran_with.get_or_insert_with(|| ran_with.clone().into());
            }
        }
    }

    fn replace_spec(&mut self, id: JobId, spec: JobSpec, goes_first: bool) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        let (job, count) = (&mut live.job, live.tasks.len());
        let counts = &mut self.backlogs.entry(job.user.uid).or_default().tasks;
        counts.entry(job.spec.queue.clone()).and_modify(|all| *all -= count);
        *counts.entry(spec.queue.clone()).or_default() += count;
        job.spec = Arc::new(spec);
        job.status.was_updated = true;
        if goes_first {
            job.status.precedence = self.head.last_seq;
        }
        let job = job.clone();
        self.scheduler.update_job(id, self.scheduler_request(&job.user, &job.spec, &job.status));
        self.set_denied(id, self.settings.queues.denial(&job.user, &job.spec.queue).is_some());
        self.batch.changed_jobs.insert(id);
        self.batch.stale_exclusions.insert(id);
        self.batch.needs_scheduling = true;
    }

    /// Tells a placed task's agent its time limit, if that may have changed since its launch.
    pub(super) fn send_time_limit(&mut self, id: TaskId) {
        let job =
            self.job(id.job).filter(|job| job.status.was_updated && !job.spec.is_idle(id.index));
        let attempt =
            self.task(id).and_then(Task::current_attempt).filter(|a| a.can_change_time_limit);
        if let Some((limit, attempt)) = job.and_then(|job| job.spec.task.time_limit).zip(attempt) {
            self.send(&attempt.agent.clone(), MasterMessage::SetTimeLimit(attempt.id, limit));
        }
    }

    /// Stops the running tasks of `target`, or its whole gang, so that they wait again.
    pub fn requeue(&mut self, target: Target, caller: &User) -> Result<(), ChangeError> {
        let job = self.changeable_job(target.job)?;
        let runs = |task: &&Task| target.includes(task.id.index) && task.state.is_placed();
        let running: Vec<&Task> = self.tasks(job.id).iter().filter(runs).collect();
        if !job.spec.requeue {
            return Err(ChangeError::NoRequeue(job.id));
        } else if running.is_empty() {
            return Err(ChangeError::NotRunning(target));
        } else if let Some(task) =
            running.iter().find(|t| t.attempts.len() >= MAX_ATTEMPTS_FOR_REQUEUE)
        {
            return Err(ChangeError::TooManyAttempts(task.id));
        }
        let victims: Vec<TaskId> =
            running.iter().filter(|t| t.kill.is_none()).map(|t| t.id).collect();
        if !victims.is_empty() {
            self.record_action(
                target.job,
                JobAction::Requeued,
                &format!("requeued {target}"),
                caller,
            );
            self.evict(victims, &Outcome::because(Reason::Requeued, "requeued on request"));
        }
        Ok(())
    }

    pub(super) fn record_action(
        &mut self,
        id: JobId,
        action: JobAction,
        what: &str,
        caller: &User,
    ) {
        let message = format!("{what} (by {})", caller.name);
        self.record_event(id, Subject::Action(action), Outcome::with_message(message));
    }
}
