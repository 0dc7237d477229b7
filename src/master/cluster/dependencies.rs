//! `--after`: a job waits for others to complete, and fails if one does not.

use super::Cluster;
use crate::model::{JobId, JobState, Outcome, Reason, TaskState};

impl Cluster {
    /// Releases or fails each job that comes after the job `ended`.
    pub(super) fn on_dependency_ended(&mut self, ended: JobId, state: JobState) {
        let pairs = self.dependents.extract_if((ended, 0)..=(ended, JobId::MAX), |_| true);
        let dependents: Vec<JobId> = pairs.map(|(_, dependent)| dependent).collect();
        for id in dependents {
            if state != JobState::Completed {
                self.fail_dependent(id, ended, state);
            } else if let Some(status) = self.status_mut(id) {
                status.awaits.remove(&ended);
                if status.awaits.is_empty() {
                    for task in self.tasks_where(id, |task| task.state == TaskState::Pending) {
                        self.enqueue(task);
                    }
                }
            }
        }
    }

    pub fn fail_dependent(&mut self, id: JobId, dependency: JobId, state: JobState) {
        let message = format!("it comes after job {dependency}, which ended as {state}");
        self.fail_waiting_job(id, Outcome::because(Reason::DependencyFailed, message));
    }
}
