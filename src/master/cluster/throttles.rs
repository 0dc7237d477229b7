//! `--throttle`: of one user's jobs with the same throttle, only so many go to the scheduler at
//! once, in the order of their ids.

use super::{
    Cluster,
    state::{ThrottleId, ThrottledJobs},
};
use crate::model::{Job, JobId, JobSpec, User};

fn throttle_of(user: &User, spec: &JobSpec) -> Option<ThrottleId> {
    Some((user.uid, spec.placement.throttle.as_ref()?.name.clone()))
}

impl ThrottledJobs {
    fn has_room_for(&self, spec: &JobSpec) -> bool {
        let limit = spec.placement.throttle.as_ref().map_or(u32::MAX, |t| t.limit.get());
        self.admitted.len() < limit as usize
    }
}

impl Cluster {
    /// Whether a new job must wait for its throttle.
    pub(super) fn is_throttled(&self, user: &User, spec: &JobSpec) -> bool {
        let others = throttle_of(user, spec).and_then(|id| self.throttles.get(&id));
        others.is_some_and(|others| !others.waiting.is_empty() || !others.has_room_for(spec))
    }

    pub(super) fn join_throttle(&mut self, job: &Job) {
        if let Some(id) = throttle_of(&job.user, &job.spec) {
            let ThrottledJobs { admitted, waiting } = self.throttles.entry(id).or_default();
            if job.status.is_throttled { waiting } else { admitted }.insert(job.id);
        }
    }

    /// Call this when the job has ended, or has got another limit.
    pub(super) fn update_throttle(&mut self, changed: JobId) {
        let Some(job) = self.job(changed) else { return };
        let Some(id) = throttle_of(&job.user, &job.spec) else { return };
        let has_ended = job.status.state.has_ended();
        let Some(mut jobs) = self.throttles.remove(&id) else { return };
        if has_ended {
            jobs.admitted.remove(&changed);
            jobs.waiting.remove(&changed);
        }
        while let Some(&next) = jobs.waiting.first()
            && let Some(live) = self.jobs.get_mut(&next)
            && jobs.has_room_for(&live.job.spec)
        {
            live.job.status.is_throttled = false;
            jobs.waiting.remove(&next);
            jobs.admitted.insert(next);
            self.batch.changed_jobs.insert(next);
            self.enqueue_pending(next);
        }
        if !jobs.admitted.is_empty() {
            self.throttles.insert(id, jobs);
        }
    }
}
