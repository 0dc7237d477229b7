//! Jobs with equal environments share one stored copy. A job that does not complete keeps its own
//! for a while, so that `berth retry` can use it.

use std::sync::Arc;

use super::{Change, Cluster, KeptEnvironment};
use crate::model::{Environment, Job, JobState, Secrets, Time};

/// Keeps each round of erasing short.
const ERASED_AT_ONCE: usize = 200;

impl Cluster {
    /// Counts one more live job with that environment, and returns the copy that they all share.
    pub(super) fn share_environment(&mut self, environment: &Environment) -> Environment {
        let shared = self.environments.entry(environment.digest.clone()).or_default();
        shared.live_jobs += 1;
        shared.environment.get_or_insert_with(|| environment.clone()).clone()
    }

    /// For a job that has just ended. Its registry login is always erased.
    pub(super) fn erase_or_keep_secrets(&mut self, job: &Job, secrets: Secrets) {
        let digest = secrets.environment.digest.clone();
        if let Some(shared) = self.environments.get_mut(&digest) {
            shared.live_jobs -= 1;
            shared.environment.take_if(|_| shared.live_jobs == 0);
        }
        if job.status.state == JobState::Completed || self.settings.keep_environments.is_zero() {
            self.store(Change::Secrets(job.id, None));
            return self.erase_if_unused(digest);
        }
        if secrets.login.is_some() {
            self.store(Change::Secrets(job.id, Some(Secrets { login: None, ..secrets })));
        }
        let ended = job.status.ended.unwrap_or(self.record_time);
        self.keep_environment(KeptEnvironment { ended, job: job.id, digest });
    }

    pub(super) fn keep_environment(&mut self, kept: KeptEnvironment) {
        self.environments.entry(kept.digest.clone()).or_default().ended_jobs += 1;
        self.kept_environments.insert(kept);
    }

    /// Erases some of the environments that have been kept long enough by `now`.
    pub fn expire_environments(&mut self, now: Time) {
        let cutoff = now.minus(self.settings.keep_environments);
        let expired = self.kept_environments.iter().take_while(|kept| kept.ended < cutoff);
        for kept in expired.take(ERASED_AT_ONCE).cloned().collect::<Vec<_>>() {
            self.kept_environments.remove(&kept);
            if let Some(shared) = self.environments.get_mut(&kept.digest) {
                shared.ended_jobs -= 1;
            }
            self.store(Change::Secrets(kept.job, None));
            self.erase_if_unused(kept.digest);
        }
    }

    /// When the oldest job that still has its environment ended.
    pub fn oldest_kept_environment(&self) -> Option<Time> {
        self.kept_environments.first().map(|kept| kept.ended)
    }

    fn erase_if_unused(&mut self, digest: Arc<str>) {
        if self.environments.get(&digest).is_some_and(|s| s.live_jobs + s.ended_jobs == 0) {
            self.environments.remove(&digest);
            self.store(Change::EnvironmentRemoved(digest));
        }
    }
}
