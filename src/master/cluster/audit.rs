//! Records who has done what.

use super::{Change, Cluster};
use crate::model::{AuditEntry, AuditKind, JobAction, JobId, Subject, Target};

impl Cluster {
    pub fn audit(&mut self, by: &str, kind: AuditKind, subject: &str, action: &str, detail: &str) {
        self.audit_count += 1;
        let [by, subject, action, detail] = [by, subject, action, detail].map(str::to_owned);
        let entry = AuditEntry { time: self.record_time, by, kind, subject, action, detail };
        self.store(Change::Audit([self.head.epoch, self.audit_count], entry));
    }

    /// Runs a user's call on a job. Its events name the user, and so does the audit log if the call
    /// has changed anything.
    pub fn on_behalf_of<T>(
        &mut self,
        by: &str,
        action: &str,
        target: Target,
        call: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let before = self.change_marks(target.job);
        self.batch.caller = Some((target.job, by.to_owned()));
        let result = call(self);
        self.batch.caller = None;
        if let Some(job) = self.job(target.job).filter(|_| self.change_marks(target.job) != before)
        {
            let subject =
                target.index.map_or(job.id.to_string(), |index| format!("{}.{index}", job.id));
            let last_event = self
                .batch
                .effects
                .events()
                .last()
                .filter(|event| event.subject == Subject::Action(JobAction::Updated));
            let changes = last_event
                .and_then(|event| event.outcome.message.as_ref())
                .filter(|_| action == "update")
                .map(|message| format!(": {message}"));
            let detail =
                format!("{}, of {}{}", job.spec.name, job.user.name, changes.unwrap_or_default());
            self.audit(by, AuditKind::Job, &subject, action, &detail);
        }
        result
    }

    /// The kill of one running task is no event until its agent has answered.
    fn change_marks(&self, job: JobId) -> (u64, usize) {
        (self.head.last_seq, self.tasks(job).iter().filter(|task| task.kill.is_some()).count())
    }
}
