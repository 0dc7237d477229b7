//! Estimates when waiting jobs will start: runs a copy of the scheduler forward, as if each task
//! ran until its time limit and no job were added.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    job::JobRequest, pass::Decision, snapshot::Snapshot, state::Scheduler, user_queue::UserQueueId,
};
use crate::model::{JobId, MonotonicTime, TaskId, Unschedulable};

/// What the master knows of how a job's tasks end.
#[derive(Clone, Copy, Default)]
pub struct Lifetime {
    pub time_limit: Option<Duration>,
    /// How many more times a task starts again at its limit.
    pub resumes: u32,
    /// Whether it starts again after a preemption.
    pub requeues: bool,
    /// Nobody can tell when its tasks that wait will start, and so when it will end.
    pub is_held: bool,
}

/// Tasks that the master has yet to give to the scheduler.
pub struct Deferred {
    pub job: JobId,
    pub tasks: Vec<u32>,
    pub not_before: MonotonicTime,
    /// The jobs that must end first.
    pub after: BTreeSet<JobId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// Its place, from 1, in the order in which the waiting jobs start.
    pub position: u32,
    /// When its next task starts. The error is a job with no time limit, which must end first.
    pub start: Result<MonotonicTime, JobId>,
}

#[derive(Default)]
pub struct Estimates {
    pub by_job: BTreeMap<JobId, Estimate>,
    /// The run has stopped early, so a job without an estimate may just be too far back.
    pub is_cut_short: bool,
    /// How many of the trial job's tasks are not placed at once, and why.
    pub trial_obstacle: Option<(usize, Unschedulable)>,
}

pub struct Estimator {
    scheduler: Scheduler,
    truncated: Vec<UserQueueId>,
    began: MonotonicTime,
    now: MonotonicTime,
    lifetimes: BTreeMap<JobId, Lifetime>,
    deferred: Vec<Deferred>,
    /// The jobs that have yet to get an estimate.
    waiting: BTreeSet<JobId>,
    /// The placed tasks that have a time limit, by when they reach it.
    ends: BTreeSet<(MonotonicTime, TaskId)>,
    /// The others, by when they were placed.
    unlimited: BTreeSet<(MonotonicTime, TaskId)>,
    resumes_used: BTreeMap<TaskId, u32>,
    /// Once no limit is left to reach, the run goes on only to find the order, by ending tasks that
    /// have none. This is the job of the last one.
    ended_without_limit: Option<JobId>,
    /// Jobs whose next task gets the room of one of their own, which may end at any time.
    await_own_tasks: BTreeSet<JobId>,
    trial: Option<JobId>,
    estimates: Estimates,
}

impl Estimator {
    /// Only this needs the scheduler. The run can then be on another thread.
    pub fn new(
        scheduler: &Scheduler,
        now: MonotonicTime,
        deferred: Vec<Deferred>,
        lifetime_of: impl Fn(JobId) -> Lifetime,
    ) -> Self {
        let Snapshot { scheduler, truncated } = scheduler.snapshot(deferred.iter().map(|d| d.job));
        let with_pending = scheduler.jobs.values().filter(|job| !job.pending.is_empty());
        Self {
            waiting: with_pending.map(|job| job.id).chain(deferred.iter().map(|d| d.job)).collect(),
            lifetimes: scheduler.jobs.keys().map(|&id| (id, lifetime_of(id))).collect(),
            scheduler,
            truncated,
            began: now,
            now,
            deferred,
            ends: BTreeSet::new(),
            unlimited: BTreeSet::new(),
            resumes_used: BTreeMap::new(),
            ended_without_limit: None,
            await_own_tasks: BTreeSet::new(),
            trial: None,
            estimates: Estimates::default(),
        }
    }

    /// Adds a job that has not been submitted.
    pub fn add_trial(&mut self, request: JobRequest, lifetime: Lifetime, tasks: Deferred) {
        let id = tasks.job;
        self.scheduler.add_job(id, request);
        self.lifetimes.insert(id, lifetime);
        self.waiting.insert(id);
        self.deferred.push(tasks);
        self.trial = Some(id);
    }

    /// Runs until every job has an estimate, nothing more can happen, or `may_go_on` says no.
    pub fn run(mut self, may_go_on: impl Fn() -> bool) -> Estimates {
        let mut placed = Vec::new();
        for job in self.scheduler.jobs.values() {
            let tasks =
                job.placed.iter().map(|(&index, at)| (TaskId { job: job.id, index }, at.since));
            placed.extend(
                tasks.map(|(task, since)| (task, since, job.stopping.contains(&task.index))),
            );
        }
        for (task, since, is_stopping) in placed {
            if is_stopping {
                self.end(task);
            } else {
                self.plan_end(task, since);
            }
        }
        self.schedule();
        self.await_own_tasks = self.unlimited.iter().map(|(_, task)| task.job).collect();
        let mut obstacles = self.scheduler.explain(self.trial.into_iter(), self.now);
        self.estimates.trial_obstacle =
            obstacles.pop_first().map(|(id, obstacle)| (self.scheduler.waiting(id), obstacle));
        loop {
            // Its jobs that were not copied would now be served in place of those that were.
            let has_run_out = |id: &UserQueueId| self.scheduler.tree.user_queue(*id).is_none();
            if self.truncated.iter().any(has_run_out) || !may_go_on() {
                self.estimates.is_cut_short = true;
                return self.estimates;
            } else if self.waiting.is_empty() || !self.advance() {
                self.estimates.is_cut_short = !self.truncated.is_empty();
                return self.estimates;
            }
            self.schedule();
        }
    }

    /// Queues the deferred tasks that are due, and runs a pass.
    fn schedule(&mut self) {
        let Self { scheduler, deferred, lifetimes, now, .. } = self;
        let not_ended: BTreeSet<JobId> = deferred.iter().map(|tasks| tasks.job).collect();
        let has_ended = |id: &JobId| {
            let job = scheduler.jobs.get(id).filter(|_| !not_ended.contains(id));
            job.is_some_and(|job| job.pending.is_empty() && job.placed.is_empty())
                && !lifetimes[id].is_held
        };
        let is_due =
            |tasks: &mut Deferred| tasks.not_before <= *now && tasks.after.iter().all(has_ended);
        for Deferred { job, tasks, .. } in deferred.extract_if(.., is_due).collect::<Vec<_>>() {
            tasks.into_iter().for_each(|index| scheduler.enqueue(TaskId { job, index }, *now));
        }

        for decision in self.scheduler.schedule(self.now) {
            match decision {
                Decision::Place(tasks) => {
                    tasks.into_iter().for_each(|(task, _)| self.on_placed(task))
                }
                Decision::Evict { victims, .. } => {
                    for task in victims {
                        self.cancel_end(task);
                        self.ends.insert((self.now, task));
                    }
                }
            }
        }
    }

    fn on_placed(&mut self, task: TaskId) {
        self.plan_end(task, self.now);
        if self.waiting.remove(&task.job) {
            let position = self.estimates.by_job.len() as u32 + 1;
            let own = self.await_own_tasks.get(&task.job).copied();
            let start = own.or(self.ended_without_limit).map_or(Ok(self.now), Err);
            self.estimates.by_job.insert(task.job, Estimate { position, start });
        }
    }

    fn plan_end(&mut self, task: TaskId, since: MonotonicTime) {
        match self.lifetimes[&task.job].time_limit {
            Some(limit) => self.ends.insert((since.plus(limit), task)),
            None => self.unlimited.insert((since, task)),
        };
    }

    fn cancel_end(&mut self, task: TaskId) {
        let since = self.scheduler.jobs[&task.job].placed[&task.index].since;
        match self.lifetimes[&task.job].time_limit {
            Some(limit) => self.ends.remove(&(since.plus(limit), task)),
            None => self.unlimited.remove(&(since, task)),
        };
    }

    /// Moves on to the next moment at which something may start. Returns false if there is none.
    fn advance(&mut self) -> bool {
        let begins = self.deferred.iter().map(|tasks| tasks.not_before);
        let wakes = begins.chain(self.scheduler.next_wake()).filter(|&time| time > self.now);
        let Some(next) = wakes.chain(self.ends.first().map(|(end, _)| *end)).min() else {
            let Some((_, task)) = self.unlimited.pop_first() else { return false };
            self.ended_without_limit = Some(task.job);
            self.scheduler.release(task);
            return true;
        };
        self.now = self.now.max(next);
        while let Some(&(_, task)) = self.ends.first().filter(|(end, _)| *end <= self.now) {
            self.ends.pop_first();
            self.end(task);
        }
        true
    }

    /// Ends a task that was evicted or has reached its limit.
    fn end(&mut self, task: TaskId) {
        let Lifetime { resumes, requeues, is_held, .. } = self.lifetimes[&task.job];
        let starts_again = if self.scheduler.jobs[&task.job].stopping.contains(&task.index) {
            requeues
        } else {
            let used = self.resumes_used.entry(task).or_default();
            *used += 1;
            *used <= resumes
        };
        let since = self.scheduler.jobs[&task.job].placed[&task.index].since;
        self.scheduler.charge(task.job, self.now.since(since.max(self.began)));
        self.scheduler.release(task);
        if starts_again && !is_held {
            self.scheduler.enqueue(task, self.now);
        }
    }
}
