//! A launch can fail for a missing directory, program or user, which may be the host's fault or the
//! job's. The job then avoids that agent, for as long as some other agent could run it.

use std::{collections::BTreeSet, mem::take, time::Duration};

use super::{Agent, Cluster, state::Avoidance};
use crate::model::{Job, JobId, Outcome, Task, TaskId};

/// A task of a job that has never run is tried on this many hosts. It is most likely mistyped.
const MAX_HOSTS_TRIED: u32 = 3;
/// The other tasks of a gang run again each time, and may keep clearing the host's name.
const MAX_GANG_RESTARTS: u32 = 5;
/// How long a job whose program or image has been found nowhere waits for another host to have room.
const MISTYPED_PATIENCE: Duration = Duration::from_secs(10);
/// After this long, a job that has run tries the avoided agents again. They may have been mended.
const AVOIDANCE_TIME: Duration = Duration::from_secs(300);

impl Cluster {
    pub(super) fn on_launch_failed(&mut self, id: TaskId, outcome: &Outcome) {
        let Some((agent, job)) = self.agent_of(id).zip(self.job(id.job)) else { return };
        // Only a program that cannot be run has an exit code.
        let is_program_doubtful = outcome.exit_code.is_some() && !job.spec.task.is_program_known;
        let is_likely_mistyped =
            job.status.started.is_none() && (is_program_doubtful || job.spec.task.image.is_some());
        let wait = if is_likely_mistyped { MISTYPED_PATIENCE } else { AVOIDANCE_TIME };
        let avoidance = self.avoidances.entry(id.job).or_default();
        avoidance.review_at = self.now.monotonic.plus(wait);
        avoidance.is_likely_mistyped = is_likely_mistyped;
        if let Some(status) = self.status_mut(id.job) {
            status.failed_agents.insert(agent);
        }
        self.batch.stale_exclusions.insert(id.job);
    }

    pub(super) fn on_launch_succeeded(&mut self, id: TaskId) {
        if self.avoidances.contains_key(&id.job)
            && let Some(agent) = self.agent_of(id)
            && let Some(status) = self.status_mut(id.job)
        {
            status.failed_agents.remove(&agent);
            self.batch.stale_exclusions.insert(id.job);
            self.batch.needs_scheduling = true;
        }
    }

    /// Lets jobs return to the agents that they have avoided for long enough.
    pub(super) fn review_avoidances(&mut self) {
        let now = self.now.monotonic;
        let due = self.avoidances.iter().filter(|(_, avoidance)| avoidance.review_at <= now);
        for (id, avoidance) in due.map(|(id, due)| (*id, *due)).collect::<Vec<_>>() {
            if self.job(id).is_some_and(|job| job.status.started.is_some()) {
                self.avoidances.remove(&id);
                if let Some(status) = self.status_mut(id) {
                    status.failed_agents.clear();
                }
            } else {
                let review_at = now.plus(AVOIDANCE_TIME);
                let has_given_up = avoidance.is_likely_mistyped;
                self.avoidances.insert(id, Avoidance { review_at, has_given_up, ..avoidance });
            }
            self.batch.stale_exclusions.insert(id);
            self.batch.needs_scheduling = true;
        }
    }

    pub(super) fn agent_of(&self, id: TaskId) -> Option<String> {
        Some(self.task(id)?.current_attempt()?.agent.clone())
    }

    /// For a task whose launch has just failed.
    pub(super) fn may_try_another_host(&self, job: &Job, task: &Task) -> bool {
        let has_tries = job.status.started.is_some() || task.launch_failures + 1 < MAX_HOSTS_TRIED;
        // The other tasks of a gang may have run.
        let may_run_again =
            !job.is_gang() || (job.spec.requeue && task.launch_failures < MAX_GANG_RESTARTS);
        has_tries && may_run_again && self.has_untried_host(job)
    }

    /// A job that has run somewhere is sound, so it waits even for an agent that is out of service.
    fn has_untried_host(&self, job: &Job) -> bool {
        let has_run = job.status.started.is_some();
        if !has_run && self.avoidances.get(&job.id).is_some_and(|avoidance| avoidance.has_given_up)
        {
            return false;
        }
        let is_in_service = |agent: &Agent| {
            !(agent.record.draining || agent.record.unreachable || agent.host_problem.is_some())
        };
        self.scheduler.could_run_on(job.id, |name| {
            !job.status.failed_agents.contains(name)
                && !job.spec.placement.exclude.contains(name)
                && self.agents.get(name).is_some_and(|agent| has_run || is_in_service(agent))
        })
    }

    /// Tells the scheduler which agents each job avoids. Call this before each pass.
    pub(super) fn update_exclusions(&mut self) {
        let mut stale: BTreeSet<JobId> = take(&mut self.batch.stale_exclusions);
        if take(&mut self.batch.have_agents_changed) {
            stale.extend(self.avoidances.keys());
        }
        for id in stale {
            let Some(job) = self.job(id) else { continue };
            let mut excluded = job.spec.placement.exclude.clone();
            if self.has_untried_host(job) {
                excluded.extend(job.status.failed_agents.iter().cloned());
            }
            self.scheduler.set_excluded(id, excluded);
        }
    }
}
