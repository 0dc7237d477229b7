//! Chooses what the master's `--notify` program is told.

use super::Cluster;
use crate::model::{BusyGpus, JobId, JobNotice, JobState, Notice, NotifyOn};

impl Cluster {
    /// For a job that has just started for the first time, or has ended.
    pub(super) fn notify_of_job(&mut self, id: JobId) {
        let Some(job) = self.job(id).filter(|job| !job.spec.notify.is_empty()) else { return };
        let wants = |on| job.spec.notify.contains(&on);
        let notice = JobNotice::of(job, job.status.outcome.message.clone());
        let notice = match job.status.state {
            JobState::Running => wants(NotifyOn::Start).then_some(Notice::JobStarted(notice)),
            JobState::Failed if wants(NotifyOn::Fail) => Some(Notice::JobEnded(notice)),
            _ => wants(NotifyOn::End).then_some(Notice::JobEnded(notice)),
        };
        self.batch.effects.notices.extend(notice);
    }

    /// Call this before `busy` replaces what the agent had said.
    pub(super) fn notify_of_quarantines(&mut self, agent: &str, busy: &BusyGpus) {
        let earlier = self.agents.get(agent).map(|agent| &agent.busy_gpus);
        let was_quarantined =
            |gpu| earlier.and_then(|earlier| earlier.get(gpu)).is_some_and(|w| w.is_quarantined);
        for (gpu, withheld) in
            busy.iter().filter(|(gpu, withheld)| withheld.is_quarantined && !was_quarantined(*gpu))
        {
            let (agent, gpu, message) = (agent.to_owned(), gpu.clone(), withheld.why.clone());
            self.batch.effects.notices.push(Notice::GpuQuarantined { agent, gpu, message });
        }
    }
}
