//! Gives the scheduler's estimator what only the master knows: how tasks end, and which are not in
//! the scheduler yet.

use std::{collections::BTreeSet, sync::Arc};

use super::{Cluster, dependencies::count_ended};
use crate::{
    model::{Job, JobId, JobSpec, JobState, Task, TaskId, TaskState, User, Waiting},
    scheduler::{Deferred, Estimator, Lifetime},
};

/// Of each kind of wait outside the scheduler, only so many get an estimate.
const MAX_DEFERRED: usize = 300;

/// A job as it would be if it were submitted now.
pub struct Trial {
    pub job: Job,
    /// Set if it would not go to the scheduler at once.
    pub waiting: Option<Waiting>,
    pub estimator: Estimator,
}

impl Cluster {
    pub fn estimator(&self) -> Estimator {
        let beginning = self.begin_times.iter().map(|(_, id)| *id).take(MAX_DEFERRED);
        let dependent = self.dependents.iter().map(|(_, id)| *id).take(MAX_DEFERRED);
        let ids: BTreeSet<JobId> = beginning.chain(dependent).collect();
        let mut deferred: Vec<Deferred> =
            ids.iter().filter_map(|&id| self.deferred(self.job(id)?, self.tasks(id))).collect();
        for &(due, task) in self.retry_timers.iter().take(MAX_DEFERRED) {
            if self.job(task.job).is_some_and(|job| job.status.is_ready()) {
                let after = BTreeSet::new();
                deferred.push(Deferred {
                    job: task.job,
                    tasks: vec![task.index],
                    not_before: due,
                    after,
                });
            }
        }
        let lifetime_of =
            |id| self.job(id).map(|job| lifetime(job, self.tasks(id))).unwrap_or_default();
        Estimator::new(&self.scheduler, self.now.monotonic, deferred, lifetime_of)
    }

    /// `ended` is as for `apply_ended_dependencies`. The error says why the job would fail at once.
    pub fn trial(
        &self,
        user: User,
        spec: JobSpec,
        ended: &[(JobId, JobState)],
    ) -> Result<Trial, String> {
        let id = self.head.last_job + 1;
        let status = self.first_status(&user, &spec);
        let mut job =
            Job { id, request_id: None, user, spec: Arc::new(spec), partial_spec: None, status };
        count_ended(&mut job, ended)?;
        let tasks = (0..job.spec.task_count).map(|index| Task::new(TaskId { job: id, index }));
        let mut estimator = self.estimator();
        if let Some(tasks) = self.deferred(&job, &tasks.collect::<Vec<_>>()) {
            let request = self.scheduler_request(&job.user, &job.spec, &job.status);
            estimator.add_trial(request, lifetime(&job, &[]), tasks);
        }
        Ok(Trial { waiting: self.wait_to_be_ready(&job), job, estimator })
    }

    /// `None` if nobody can tell when its pending tasks will go to the scheduler.
    fn deferred(&self, Job { id, spec, status, .. }: &Job, tasks: &[Task]) -> Option<Deferred> {
        let needs_failure = !spec.placement.after_failure.is_empty() && !status.has_seen_failure;
        let pending = tasks.iter().filter(|task| task.state == TaskState::Pending);
        let tasks: Vec<u32> = pending.map(|task| task.id.index).collect();
        (status.hold.is_none()
            && !status.is_throttled
            && !status.is_denied
            && !needs_failure
            && !tasks.is_empty())
        .then(|| Deferred {
            job: *id,
            tasks,
            not_before: status
                .begin
                .map_or(self.now.monotonic, |begin| self.now.to_monotonic(begin)),
            after: status.awaits.clone(),
        })
    }
}

fn lifetime(Job { spec, status, .. }: &Job, tasks: &[Task]) -> Lifetime {
    let resumes_used =
        tasks.iter().filter(|_| spec.resumes > 0).map(|task| task.resumes_used).min();
    Lifetime {
        time_limit: spec.task.time_limit,
        resumes: spec.resumes.saturating_sub(resumes_used.unwrap_or(0)),
        requeues: spec.requeue && !matches!(status.state, JobState::Killing | JobState::Failing),
        is_held: (status.hold.is_some() || status.is_throttled || status.is_denied)
            && tasks.iter().any(|task| task.state == TaskState::Pending),
    }
}
