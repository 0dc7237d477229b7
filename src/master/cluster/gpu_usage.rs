//! Who holds each GPU and how much they use it. Only each attempt's totals and the ledger are stored.

use std::collections::BTreeSet;

use super::{Agent, Cluster};
use crate::model::{
    Attempt, AttemptId, JobId, Task, TaskId, TaskSample, Time, Usage,
    ledger::{self, Charge, Day, LedgerKey},
};

/// GPU time as the state machine knows it.
pub struct UsageReport {
    pub charges: Vec<(LedgerKey, Charge)>,
    /// The attempts that are counted although they have not ended.
    pub live_attempts: BTreeSet<AttemptId>,
}

impl Cluster {
    pub fn holders_of<'a>(
        &'a self,
        agent: &'a Agent,
        gpu: &'a String,
    ) -> impl Iterator<Item = TaskId> {
        let holds = |id: &TaskId| self.task(*id).is_some_and(|task| task.gpus.contains(gpu));
        agent.attempts.values().copied().filter(holds)
    }

    pub fn sample_of(&self, task: &Task) -> Option<&TaskSample> {
        let attempt = task.current_attempt().filter(|_| task.state.is_placed())?;
        self.agents.get(&attempt.agent)?.observed.latest.attempts.get(&attempt.id)
    }

    /// Sets the attempt's end and totals, unless they are set. `reported` is from its last update.
    pub(super) fn record_final_usage(&mut self, id: TaskId, reported: Usage) {
        let now = self.record_time;
        let sample = self.task(id).and_then(|task| self.sample_of(task));
        let sampled = sample.map(|sample| sample.usage).unwrap_or_default();
        let Some(task) = self.task_mut(id) else { return };
        if let Some(attempt) = task.attempts.last_mut()
            && attempt.number == task.attempt
            && attempt.ended.is_none()
        {
            attempt.ended = Some(task.ended.unwrap_or(now));
            attempt.usage = reported.or(sampled);
        }
    }

    /// For the task's current attempt, which has just ended.
    pub(super) fn charge_ledger(&mut self, id: TaskId) {
        let Some(job) = self.job(id.job) else { return };
        let Some(attempt) = self.task(id).and_then(Task::current_attempt) else { return };
        let Some(ended) = attempt.ended else { return };
        for (key, time) in ledger::charges(job, attempt, Time::default(), ended) {
            self.ledger.entry(key.clone()).or_default().add(time);
            self.batch.changed_ledger.insert(key);
        }
    }

    /// Applies the charges of all the job's ended attempts to the ledger, as by `Charge::add`.
    pub(super) fn apply_charges(&mut self, id: JobId, apply: fn(&mut Charge, Charge)) {
        let Some(live) = self.jobs.get(&id) else { return };
        for attempt in live.tasks.iter().flat_map(|task| &task.attempts) {
            let Some(ended) = attempt.ended else { continue };
            for (key, time) in ledger::charges(&live.job, attempt, Time::default(), ended) {
                apply(self.ledger.entry(key.clone()).or_default(), time);
                self.batch.changed_ledger.insert(key);
            }
        }
    }

    /// The ledger's days that begin at `since` or later, and the live attempts' time since then.
    pub fn usage_since(&self, since: Time) -> UsageReport {
        let first = LedgerKey { day: Day::of(since), user: String::new(), queue: String::new() };
        let whole_days = self.ledger.range(first..).filter(|(key, _)| key.day.start() >= since);
        let mut report = UsageReport {
            charges: whole_days.map(|(key, time)| (key.clone(), *time)).collect(),
            live_attempts: BTreeSet::new(),
        };
        for &id in self.agents.values().flat_map(|agent| agent.attempts.values()) {
            let Some((job, task)) = self.job(id.job).zip(self.task(id)) else { continue };
            let Some(attempt) = task.current_attempt() else { continue };
            let usage = self.sample_of(task).map_or(attempt.usage, |sample| sample.usage);
            let so_far = Attempt { usage, ..attempt.clone() };
            report.charges.extend(ledger::charges(job, &so_far, since, self.record_time));
            report.live_attempts.insert(attempt.id);
        }
        report
    }
}
