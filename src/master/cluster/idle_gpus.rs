//! Times how long granted GPUs go unused. At its queue's `idle_limit` a task's owner is warned, and
//! after a notice the scheduler may give its GPUs to another job.
//!
//! Only the time between two samples of one session counts. So a restart of either daemon, like a
//! reading that is unknown, stops a clock and does not reset it.

use std::time::Duration;

use super::{Cluster, state::IdleClock};
use crate::model::{
    IdleTime, JobAction, JobId, JobNotice, Notice, Outcome, Subject, TaskId, TaskState,
    units::format_duration,
};

/// In percent. A monitoring tool or a display causes this much.
const MAX_IDLE_UTILIZATION: u32 = 1;
/// From the warning until the task may be ended, unless the limit is shorter.
const NOTICE: Duration = Duration::from_mins(15);
/// A task's clock is stored each time that it has gone on by this much.
const STORAGE_STEP: Duration = Duration::from_mins(5);

impl Cluster {
    /// Call this when the agent has sent new readings.
    pub(super) fn time_idle_gpus(&mut self, agent: &str) {
        let mut tasks = self.tasks_on(agent);
        tasks.retain(|&id| {
            self.task(id).is_some_and(|task| {
                task.state == TaskState::Running && task.kill.is_none() && !task.gpus.is_empty()
            })
        });
        for &id in &tasks {
            self.advance_idle_clock(id, agent);
            self.store_or_warn(id);
        }
        tasks.into_iter().for_each(|id| self.offer_if_idle(id));
    }

    /// `None` unless the latest sample has all of the task's GPUs, and none is in use.
    pub fn idle_time(&self, id: TaskId) -> Option<Duration> {
        let clock = self.idle_clocks.get(&id)?;
        let agent = self.agent(&self.task(id)?.current_attempt()?.agent)?;
        clock.sampled.filter(|(session, _)| agent.session == Some(*session))?;
        clock.gpus.values().copied().min().filter(|time| !time.is_zero())
    }

    pub fn idle_time_of_gpu(&self, holder: TaskId, gpu: &str) -> Option<Duration> {
        self.idle_clocks.get(&holder)?.gpus.get(gpu).copied()
    }

    /// The longest among the job's tasks whose owner has been warned.
    pub fn warned_idle_time(&self, job: JobId) -> Option<Duration> {
        let clocks =
            self.idle_clocks.range(TaskId { job, index: 0 }..=TaskId { job, index: u32::MAX });
        let is_warned =
            |id: &&TaskId| self.task(**id).and_then(|task| task.idle?.warned_at).is_some();
        clocks.map(|(id, _)| id).filter(is_warned).filter_map(|&id| self.idle_time(id)).max()
    }

    fn advance_idle_clock(&mut self, id: TaskId, agent: &str) {
        let Some(agent) = self.agents.get(agent) else { return };
        let Some(task) = self.jobs.get(&id.job).and_then(|live| live.tasks.get(id.index as usize))
        else {
            return;
        };
        let stored = task.idle.unwrap_or_default().total;
        let clock = self.idle_clocks.entry(id).or_insert_with(|| IdleClock {
            gpus: task.gpus.iter().map(|gpu| (gpu.clone(), stored)).collect(),
            sampled: None,
        });
        let now = self.now.monotonic;
        let last = clock.sampled.filter(|(session, _)| agent.session == Some(*session));
        let elapsed = last.map_or(Duration::ZERO, |(_, time)| now.since(time));
        clock.sampled = agent.session.map(|session| (session, now));
        for (gpu, time) in &mut clock.gpus {
            match agent.observed.latest.gpus.get(gpu).and_then(|sample| sample.utilization) {
                Some(percent) if percent <= MAX_IDLE_UTILIZATION => *time += elapsed,
                Some(_) => *time = Duration::ZERO,
                None => clock.sampled = None,
            }
        }
    }

    fn idle_limit(&self, job: JobId) -> Option<Duration> {
        self.scheduler.rules_of(job)?.idle_limit
    }

    /// A gang is idle only for as long as all of its tasks have been.
    fn idle_time_with_gang(&self, id: TaskId) -> Option<Duration> {
        if !self.job(id.job)?.is_gang() {
            return self.idle_time(id);
        }
        self.tasks(id.job)
            .iter()
            .try_fold(Duration::MAX, |least, task| Some(least.min(self.idle_time(task.id)?)))
    }

    fn store_or_warn(&mut self, id: TaskId) {
        let Some(total) =
            self.idle_clocks.get(&id).and_then(|clock| clock.gpus.values().copied().min())
        else {
            return;
        };
        let Some(stored) = self.task(id).map(|task| task.idle.unwrap_or_default()) else { return };
        let is_reset = total < stored.total;
        let limit = self.idle_limit(id.job);
        let must_warn = stored.warned_at.is_none()
            && limit
                .is_some_and(|limit| total >= limit && self.idle_time_with_gang(id) >= Some(limit));
        if !is_reset && !must_warn && total < stored.total + STORAGE_STEP {
            return;
        }
        let is_first_warning = must_warn && self.warned_idle_time(id.job).is_none();
        if let Some(task) = self.task_mut(id) {
            let warned_at = stored.warned_at.or(must_warn.then_some(total));
            task.idle = (!is_reset).then_some(IdleTime { total, warned_at });
        }
        if let Some(limit) = limit.filter(|_| is_first_warning) {
            let message = format!(
                "the GPUs of task {id} have been idle for {}; unless it uses them, it may be ended \
                 in {}, once another job wants them",
                format_duration(limit),
                format_duration(limit.min(NOTICE))
            );
            self.record_event(
                id.job,
                Subject::Action(JobAction::Idle),
                Outcome::with_message(&message),
            );
            let notice =
                self.job(id.job).map(|job| Notice::JobIdle(JobNotice::of(job, Some(message))));
            self.batch.effects.notices.extend(notice);
        }
    }

    /// Tells the scheduler whether the task, or its gang, may be evicted for being idle.
    pub(super) fn offer_if_idle(&mut self, id: TaskId) {
        let is_due = |id: TaskId| {
            let (limit, idle) = (self.idle_limit(id.job)?, self.idle_time(id)?);
            (idle >= limit && idle >= self.task(id)?.idle?.warned_at? + limit.min(NOTICE))
                .then_some(())
        };
        if is_due(id).is_some() == self.scheduler.is_idle(id) {
            return;
        }
        let is_gang = self.job(id.job).is_some_and(|job| job.is_gang());
        let unit = if is_gang { self.tasks_where(id.job, |_| true) } else { vec![id] };
        let is_idle = unit.iter().all(|&id| is_due(id).is_some());
        for id in unit {
            self.batch.needs_scheduling |= self.scheduler.set_idle(id, is_idle);
        }
    }
}
