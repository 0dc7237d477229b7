//! `--after`: a job waits for others to complete, and fails if one does not.

use super::Cluster;
use crate::model::{JobId, JobState, Outcome, Reason, TaskState};

impl Cluster {
    /// The job has ended so.
    pub(super) fn tell_dependents(&mut self, first: JobId, state: JobState) {
        let entries = self.dependents.extract_if((first, 0)..=(first, JobId::MAX), |_| true);
        for id in entries.map(|(_, id)| id).collect::<Vec<_>>() {
            if state != JobState::Completed {
                self.fail_dependent(id, first, state);
            } else if let Some(job) = self.edit_job(id) {
                job.awaits.remove(&first);
                if job.awaits.is_empty() {
                    let pending = self.tasks_where(id, |task| task.state == TaskState::Pending);
                    pending.into_iter().for_each(|task| self.enqueue(task));
                }
            }
        }
    }

    pub fn fail_dependent(&mut self, id: JobId, first: JobId, state: JobState) {
        let message = format!("it comes after job {first}, which ended as {state}");
        self.fail_waiting(id, Outcome::because(Reason::DependencyFailed, message));
    }
}
