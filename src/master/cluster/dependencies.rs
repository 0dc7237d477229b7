//! `--after`, `--after-any` and `--after-failure`: a job waits for others to end, and fails if they
//! do not end as it needs.

use super::Cluster;
use crate::model::{Job, JobId, JobState, Outcome, Reason};

impl Cluster {
    /// Releases or fails each job that comes after the job `ended`.
    pub(super) fn on_dependency_ended(&mut self, ended: JobId, state: JobState) {
        let pairs = self.dependents.extract_if((ended, 0)..=(ended, JobId::MAX), |_| true);
        let dependents: Vec<JobId> = pairs.map(|(_, dependent)| dependent).collect();
        for id in dependents {
            self.apply_ended_dependencies(id, &[(ended, state)]);
        }
    }

    /// Tells a job how some of the jobs that it comes after have ended.
    pub fn apply_ended_dependencies(&mut self, id: JobId, ended: &[(JobId, JobState)]) {
        let Some(live) = self.jobs.get_mut(&id).filter(|_| !ended.is_empty()) else { return };
        self.batch.changed_jobs.insert(id);
        match count_ended(&mut live.job, ended) {
            Ok(()) => self.enqueue_pending(id),
            Err(why) => self.fail_waiting_job(id, Outcome::because(Reason::DependencyFailed, why)),
        }
    }
}

/// The error says why the job can never start.
pub(super) fn count_ended(job: &mut Job, ended: &[(JobId, JobState)]) -> Result<(), String> {
    let Job { spec, status, .. } = job;
    let placement = &spec.placement;
    for (id, state) in ended {
        let has_failed = *state != JobState::Completed;
        if has_failed && placement.after.contains(id) {
            return Err(format!("it comes after job {id}, which ended as {state}"));
        }
        status.awaits.remove(id);
        status.has_seen_failure |= has_failed && placement.after_failure.contains(id);
    }
    let may_yet_fail = || !placement.after_failure.is_disjoint(&status.awaits);
    if placement.after_failure.is_empty() || status.has_seen_failure || may_yet_fail() {
        Ok(())
    } else {
        Err("it was to run after a failure, and there was none".to_owned())
    }
}
