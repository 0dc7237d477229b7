//! A task's life: its updates, the end of each attempt, and what comes after.

use std::time::Duration;

use super::Cluster;
use crate::model::{
    Outcome, Reason, Restart, Subject, Task, TaskId, TaskState, Update, units::format_duration,
};

const FIRST_RETRY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(300);

impl Cluster {
    /// An update that does not move its attempt forward is a repeat, and changes nothing.
    pub(super) fn apply_update(&mut self, id: TaskId, mut update: Update) {
        use TaskState::*;
        let Some(before) = self.task(id).map(|task| task.state) else { return };
        if !update.state.is_after(before) {
            return;
        }
        let submitted = self.job(id.job).map_or(self.now, |job| job.submitted);
        let is_credible = (submitted..=self.now).contains(&update.time);
        let time = if is_credible { update.time } else { self.now };
        let Some(task) = self.edit_task(id) else { return };
        if !update.gpus.is_empty() {
            task.gpus = update.gpus;
        }
        // We know best why we asked, and an executor may be too old to know the reason.
        if let Some(kill) = task.kill
            && matches!(update.state, Killing | Killed)
            && update.outcome.reason != Some(Reason::TimeLimit)
        {
            update.outcome.reason = Some(kill.reason);
            update.outcome.message = task.kill_message.clone().or(update.outcome.message);
        }
        task.started = task.started.or((update.state == Running).then_some(time));
        task.ended = update.state.has_ended().then_some(time);
        if update.state.has_ended() {
            self.close_run(id, update.usage.unwrap_or_default());
        }
        self.recount_busy_gpus(id);
        // Another kind of agent may leave out states that these imply. The history does not.
        if matches!(update.state, Running | Finished) {
            let implied =
                |state: &TaskState| state.is_after(before) && update.state.is_after(*state);
            for state in [Starting, Running].into_iter().filter(implied) {
                self.enter(id, state, Outcome::default(), false);
            }
        }
        match update.state {
            Finished if before == Killing => self.end_attempt(id, Killed, update.outcome),
            state if state.has_ended() => self.end_attempt(id, state, update.outcome),
            state => self.enter(id, state, update.outcome, false),
        }
    }

    /// Every change of a task's state goes through here, and so into the history.
    pub(super) fn enter(
        &mut self,
        id: TaskId,
        state: TaskState,
        outcome: Outcome,
        task_ended: bool,
    ) {
        let now = self.now;
        let Some(task) = self.edit_task(id) else { return };
        task.ended = task.ended.or(task_ended.then_some(now));
        let is_legal = state == TaskState::Pending || task.state.may_become(state);
        debug_assert!(is_legal, "task {id}: {} to {state}", task.state);
        (task.state, task.outcome) = (state, outcome.clone());
        if state != TaskState::Unreachable {
            task.last_reachable = state;
        }
        if let Some(run) = task.runs.last_mut().filter(|_| state == TaskState::Starting) {
            run.started = true;
        }
        let subject = Subject::Task { index: id.index, attempt: task.attempt, state, task_ended };
        self.record(id.job, subject, outcome);
        if state == TaskState::Running {
            self.task_is_running(id.job);
        }
    }

    pub(super) fn end_attempt(&mut self, id: TaskId, state: TaskState, outcome: Outcome) {
        let Some(task) = self.task(id) else { return };
        let restart = outcome.reason.filter(|_| state != TaskState::Finished);
        let restart = restart.and_then(|reason| self.restart_after(task, reason));
        if task.state.is_placed() {
            self.discharge(id);
        } else {
            self.dequeue(id);
        }
        self.step.may_place = true;
        if self.job(id.job).is_some_and(|job| job.is_gang()) {
            return self.end_member(id, state, outcome, restart);
        }
        if restart.is_none() && state != TaskState::Finished {
            self.task_went_wrong(id, state, &outcome);
        }
        self.enter(id, state, outcome, restart.is_none());
        if let Some(restart) = restart {
            self.begin_next_attempt(id, restart);
        } else if let Some(live) = self.jobs.get_mut(&id.job) {
            live.ended += 1;
        }
    }

    /// What follows if its attempt ends for that reason. Of our own kills, only eviction allows any.
    pub(super) fn restart_after(&self, task: &Task, reason: Reason) -> Option<Restart> {
        let spec = &self.jobs.get(&task.id.job)?.spec;
        if task.kill.is_some_and(|kill| kill.reason != Reason::Preempted) {
            None
        } else if reason == Reason::GpuFault {
            (spec.requeue && !task.has_had_fault).then_some(Restart::AfterFault)
        } else if reason == Reason::GpuBusy || (spec.requeue && reason.calls_for_requeue()) {
            Some(Restart::Requeue)
        } else {
            (task.retries_used < spec.retries && reason.allows_retry()).then_some(Restart::Retry)
        }
    }

    pub(super) fn begin_next_attempt(&mut self, id: TaskId, restart: Restart) {
        let is_retry = restart == Restart::Retry;
        let now = self.now;
        let Some(task) = self.edit_task(id) else { return };
        let pause = FIRST_RETRY_PAUSE.saturating_mul(2u32.saturating_pow(task.retries_used));
        let pause = is_retry.then_some(pause.min(LONGEST_RETRY_PAUSE));
        *task = Task {
            attempt: task.attempt + 1,
            runs: std::mem::take(&mut task.runs),
            retries_used: task.retries_used + u32::from(is_retry),
            has_had_fault: task.has_had_fault || restart == Restart::AfterFault,
            not_before: pause.map(|pause| now.plus(pause)),
            ..Task::new(id)
        };
        let message = match pause {
            Some(pause) => {
                format!("retry {} after a pause of {}", task.retries_used, format_duration(pause))
            }
            None => "requeued".to_owned(),
        };
        self.enter(id, TaskState::Pending, Outcome::saying(message), false);
        self.enqueue(id);
    }
}
