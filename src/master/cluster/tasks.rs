//! A task's life: its updates, the end of each attempt, and what comes after.

use std::time::Duration;

use super::Cluster;
use crate::model::{Outcome, Subject, Task, TaskId, TaskState, Update, units::format_duration};

const FIRST_RETRY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(300);

impl Cluster {
    /// An update that does not move its attempt forward is a repeat, and changes nothing.
    pub(super) fn apply_update(&mut self, id: TaskId, update: Update) {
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
        task.started = task.started.or((update.state == Running).then_some(time));
        task.ended = update.state.has_ended().then_some(time);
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
        let (Some(live), Some(task)) = (self.jobs.get(&id.job), self.task(id)) else { return };
        let reason = outcome.reason.filter(|_| task.kill.is_none() && state != TaskState::Finished);
        let is_requeued = live.spec.requeue && reason.is_some_and(|r| r.calls_for_requeue());
        let is_retried =
            task.retries_used < live.spec.retries && reason.is_some_and(|r| r.allows_retry());
        let task_ended = !is_requeued && !is_retried;
        if task.state.is_placed() {
            self.discharge(id);
        } else {
            self.dequeue(id);
        }
        self.step.may_place = true;
        if task_ended && state != TaskState::Finished {
            self.task_went_wrong(id, state, &outcome);
        }
        self.enter(id, state, outcome, task_ended);
        if !task_ended {
            self.begin_next_attempt(id, is_retried);
        } else if let Some(live) = self.jobs.get_mut(&id.job) {
            live.ended += 1;
        }
    }

    fn begin_next_attempt(&mut self, id: TaskId, is_retry: bool) {
        let now = self.now;
        let Some(task) = self.edit_task(id) else { return };
        let pause = FIRST_RETRY_PAUSE.saturating_mul(2u32.saturating_pow(task.retries_used));
        let pause = is_retry.then_some(pause.min(LONGEST_RETRY_PAUSE));
        *task = Task {
            attempt: task.attempt + 1,
            runs: std::mem::take(&mut task.runs),
            retries_used: task.retries_used + u32::from(is_retry),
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

    /// Lines up a pending task, now or when its pause is over.
    pub(super) fn enqueue(&mut self, id: TaskId) {
        if let Some(due) =
            self.task(id).and_then(|task| task.not_before).filter(|due| *due > self.now)
        {
            self.deferred.insert((due, id));
        } else if let Some(live) = self.jobs.get_mut(&id.job) {
            live.ready.insert(id.index);
            self.waiting.insert(id.job);
            self.step.may_place = true;
        }
    }

    pub(super) fn dequeue(&mut self, id: TaskId) {
        if let Some(due) = self.task(id).and_then(|task| task.not_before) {
            self.deferred.remove(&(due, id));
        }
        if let Some(live) = self.jobs.get_mut(&id.job) {
            live.ready.remove(&id.index);
            if live.ready.is_empty() {
                self.waiting.remove(&id.job);
            }
        }
    }

    /// Counts the task's current attempt against its agent.
    pub(super) fn charge(&mut self, id: TaskId) {
        let Some(run) = self.task(id).and_then(Task::current_run).cloned() else { return };
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        live.placed += 1;
        if let Some(agent) = self.agents.get_mut(&run.agent) {
            agent.attempts.insert(run.id, id);
            agent.used.add(&live.job.resources);
        }
    }

    fn discharge(&mut self, id: TaskId) {
        let Some(run) = self.task(id).and_then(Task::current_run).cloned() else { return };
        let Some(live) = self.jobs.get_mut(&id.job) else { return };
        live.placed -= 1;
        if let Some(agent) = self.agents.get_mut(&run.agent) {
            agent.attempts.remove(&run.id);
            if let Err(error) = agent.used.subtract(&live.job.resources) {
                tracing::error!("the accounts of agent {} are wrong: {error}", run.agent);
            }
        }
    }
}
