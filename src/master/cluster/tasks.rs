//! A task's life: its updates, the end of each attempt, and whether another follows.

use std::time::Duration;

use super::Cluster;
use crate::model::{
    Outcome, Reason, Restart, Subject, Task, TaskId, TaskState, Update, units::format_duration,
};

const FIRST_RETRY_PAUSE: Duration = Duration::from_secs(1);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(300);
/// Short, since the task is not at fault. It only keeps a fault that recurs from spinning.
const MAX_HOST_FAULT_PAUSE: Duration = Duration::from_secs(30);

/// A task is placed only on hosts that pass their self-test. If so many of them in a row cannot start
/// it, the task must have a part in that.
const MAX_HOST_FAULTS: u32 = 20;

/// The pause before a task's retry with this number, counted from 1. It doubles each time.
pub(super) fn retry_pause(retry: u32) -> Duration {
    let factor = 2u32.saturating_pow(retry.saturating_sub(1));
    FIRST_RETRY_PAUSE.saturating_mul(factor).min(MAX_RETRY_PAUSE)
}

impl Cluster {
    /// An update that does not move its attempt forward is a repeat, and changes nothing.
    pub(super) fn on_update(&mut self, id: TaskId, mut update: Update) {
        use TaskState::*;
        let Some(before) = self.task(id).map(|task| task.state) else { return };
        if !update.state.is_after(before) {
            return;
        }
        let now = self.record_time;
        let submitted = self.job(id.job).map_or(now, |job| job.status.submitted);
        // The agent's clock may be wrong.
        let time = if (submitted..=now).contains(&update.time) { update.time } else { now };
        let Some(task) = self.task_mut(id) else { return };
        if !update.gpus.is_empty() {
            task.gpus = update.gpus;
        }
        // The master knows why it asked for the kill, and an old executor may not know that reason.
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
            self.record_final_usage(id, update.usage.unwrap_or_default());
        }
        self.recount_busy_gpus(id);
        // A third party's agent may skip states that a later one implies. The history has them all.
        if matches!(update.state, Running | Finished) {
            for state in [Starting, Running] {
                if state.is_after(before) && update.state.is_after(state) {
                    self.set_task_state(id, state, Outcome::default(), false);
                }
            }
        }
        match update.state {
            Finished if before == Killing => self.end_attempt(id, Killed, update.outcome),
            state if state.has_ended() => self.end_attempt(id, state, update.outcome),
            state => self.set_task_state(id, state, update.outcome, false),
        }
    }

    /// Every change of a task's state goes through here, and so into the history. `task_ended` says
    /// that no other attempt will follow.
    pub(super) fn set_task_state(
        &mut self,
        id: TaskId,
        state: TaskState,
        outcome: Outcome,
        task_ended: bool,
    ) {
        let now = self.record_time;
        let Some(task) = self.task_mut(id) else { return };
        task.ended = task.ended.or(task_ended.then_some(now));
        let is_legal = state == TaskState::Pending || task.state.may_become(state);
        debug_assert!(is_legal, "task {id}: {} to {state}", task.state);
        task.state = state;
        task.outcome = outcome.without_output();
        if state != TaskState::Unreachable {
            task.last_reachable = state;
        }
        if state == TaskState::Starting
            && let Some(attempt) = task.attempts.last_mut()
        {
            attempt.started = true;
        }
        if state == TaskState::Running {
            task.has_run = true;
            task.host_faults = 0;
            task.launch_failures = 0;
        }
        let subject = Subject::Task { index: id.index, attempt: task.attempt, state, task_ended };
        self.record_event(id.job, subject, outcome);
        if state == TaskState::Running {
            self.on_task_running(id.job);
            self.on_launch_succeeded(id);
            self.launch_command_if_ready(id);
        }
    }

    pub(super) fn end_attempt(&mut self, id: TaskId, state: TaskState, mut outcome: Outcome) {
        if let Some(task) = self.task(id).filter(|_| outcome.reason == Some(Reason::HostFault)) {
            if task.state == TaskState::Running {
                // The agent believes that it never started, as it would if the journal were deleted.
                outcome.reason = Some(Reason::ExecutorLost);
            } else if task.host_faults >= MAX_HOST_FAULTS {
                outcome.reason = Some(Reason::LaunchFailed);
            }
        }
        if matches!(outcome.reason, Some(Reason::HostFault | Reason::LaunchFailed))
            && self.agents.len() > 1
            && let Some((agent, message)) = self.agent_of(id).zip(outcome.message.as_mut())
        {
            *message = format!("on {agent}, {message}");
        }
        if matches!(outcome.reason, Some(Reason::ExitCode | Reason::Signal))
            && let Some(peer) = self.gang_member_out_of_time(id)
        {
            outcome.reason = Some(Reason::TimeLimit);
            let how = outcome.message.unwrap_or_else(|| "failed".to_owned());
            outcome.message = Some(format!("{how}, when the time of task {peer} was up"));
        }
        let failure = outcome.reason.filter(|_| state != TaskState::Finished);
        if let Some(reason) = failure {
            *self.counters.failures.entry(reason.to_string()).or_default() += 1;
        }
        if failure == Some(Reason::LaunchFailed) {
            self.on_launch_failed(id, &outcome);
        }
        let failed_on = self.agent_of(id).filter(|_| failure.is_some_and(Reason::allows_retry));
        if let Some(task) = self.task_mut(id) {
            task.failed_on = failed_on;
        }
        let Some(task) = self.task(id) else { return };
        let restart = failure.and_then(|reason| self.restart_after(task, reason));
        if task.state.is_placed() {
            self.release(id);
        } else {
            self.dequeue(id);
        }
        self.batch.needs_scheduling = true;
        if self.job(id.job).is_some_and(|job| job.is_gang()) {
            return self.end_gang_member(id, state, outcome, restart);
        }
        if restart.is_none() && state != TaskState::Finished {
            self.on_task_failed(id, state, &outcome);
        }
        self.set_task_state(id, state, outcome, restart.is_none());
        if let Some(restart) = restart {
            self.begin_next_attempt(id, restart);
        } else if let Some(live) = self.jobs.get_mut(&id.job) {
            live.ended_count += 1;
        }
    }

    /// Whether the task gets another attempt if this one ends for `reason`. One that the master has
    /// killed gets none, unless it was preempted or requeued.
    pub(super) fn restart_after(&self, task: &Task, reason: Reason) -> Option<Restart> {
        let job = self.job(task.id.job)?;
        let spec = &job.spec;
        // An older client or agent passes input only to the first attempt, even if that never runs.
        let can_input_wait = || {
            spec.task.input_awaits_running
                && self.agents.values().all(|agent| agent.record.info.passes_late_input)
        };
        let would_lose_input = spec.task.takes_input && task.attempt == 1 && !can_input_wait();
        let is_requeued = task.kill.is_some_and(|kill| kill.reason == Reason::Requeued);
        if task.kill.is_some_and(|kill| !kill.reason.is_eviction()) {
            None
        } else if reason == Reason::HostFault && !would_lose_input {
            Some(Restart::AfterHostFault)
        } else if reason == Reason::LaunchFailed
            && !would_lose_input
            && self.may_try_another_host(job, task)
        {
            Some(Restart::OnAnotherHost)
        } else if reason == Reason::TimeLimit && !is_requeued {
            (task.resumes_used < spec.resumes).then_some(Restart::Resume)
        } else if reason == Reason::GpuFault {
            (spec.requeue && !task.has_had_fault).then_some(Restart::AfterFault)
        } else if reason == Reason::GpuBusy
            || (spec.requeue && (reason.calls_for_requeue() || reason == Reason::TimeLimit))
        {
            Some(Restart::Requeue)
        } else {
            (task.retries_used < spec.retries && reason.allows_retry()).then_some(Restart::Retry)
        }
    }

    pub(super) fn begin_next_attempt(&mut self, id: TaskId, restart: Restart) {
        let is_retry = restart == Restart::Retry;
        let record_time = self.record_time;
        let Some(task) = self.task_mut(id) else { return };
        let retries_used = task.retries_used + u32::from(is_retry);
        let resumes_used = task.resumes_used + u32::from(restart == Restart::Resume);
        let host_faults = task.host_faults + u32::from(restart == Restart::AfterHostFault);
        let pause = match restart {
            Restart::Retry => Some(retry_pause(retries_used)),
            Restart::AfterHostFault if host_faults > 1 => {
                Some(retry_pause(host_faults - 1).min(MAX_HOST_FAULT_PAUSE))
            }
            _ => None,
        };
        *task = Task {
            attempt: task.attempt + 1,
            attempts: std::mem::take(&mut task.attempts),
            retries_used,
            resumes_used,
            has_had_fault: task.has_had_fault || restart == Restart::AfterFault,
            has_run: task.has_run,
            host_faults,
            launch_failures: task.launch_failures + u32::from(restart == Restart::OnAnotherHost),
            failed_on: task.failed_on.take(),
            not_before: pause.map(|pause| record_time.plus(pause)),
            ..Task::new(id)
        };
        if let Some((pause, live)) = pause.zip(self.jobs.get_mut(&id.job)) {
            live.retry_times.insert(id.index, self.now.monotonic.plus(pause));
        }
        let message = match (restart, pause.map(format_duration)) {
            (Restart::Retry, Some(pause)) => {
                format!("retry {retries_used} after a pause of {pause}")
            }
            (_, Some(pause)) => format!("requeued after a pause of {pause}"),
            (Restart::Resume, None) => format!("requeued for resume {resumes_used}"),
            (Restart::OnAnotherHost, None) => "requeued, to be tried on another host".to_owned(),
            (_, None) => "requeued".to_owned(),
        };
        self.set_task_state(id, TaskState::Pending, Outcome::with_message(message), false);
        self.enqueue(id);
    }
}
