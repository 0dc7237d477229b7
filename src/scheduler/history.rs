//! Past use, which fair share counts beside what runs now. The master works it out from its ledger.

use std::time::Duration;

use super::{dominant_share::ShareScale, job::Job, queue_tree::Account, state::Scheduler};
use crate::model::{CPUS, GPUS, JobId, MonotonicTime, Quantities, Scalar};

/// A user or a queue that has had no task for this long, while its job waits, goes before the others.
const STARVATION: Duration = Duration::from_hours(24);

/// A user's place in the fair share of a queue that takes jobs.
pub struct Standing {
    pub used: Quantities,
    /// The dominant share of that and of past use. It is only good for comparing.
    pub share: f64,
}

impl Account {
    /// What fair share goes by.
    pub fn counted(&self) -> Quantities {
        let mut all = self.past.clone();
        all.add(&self.projected);
        all
    }

    pub fn is_starved(&self, next: &Job, now: MonotonicTime) -> bool {
        self.projected == Quantities::default()
            && now.since(self.active_at.max(next.waiting_since)) >= STARVATION
    }
}

impl Scheduler {
    /// Forgets all past use, before `add_past_use` gives it anew.
    pub fn clear_past_use(&mut self, now: MonotonicTime) {
        for queue in &mut self.tree.queues {
            for account in queue.users.values_mut().chain([&mut queue.total]) {
                account.past = Quantities::default();
                if account.current != Quantities::default() {
                    account.active_at = now;
                }
            }
        }
    }

    /// `hours` gives what a user has used in that queue, as faded with a half-life. `uid` is unknown
    /// for a user who has had no job of late.
    pub fn add_past_use(
        &mut self,
        queue: &str,
        uid: Option<u32>,
        hours: impl Fn(Duration) -> Quantities,
    ) {
        let config = self.tree.config.clone();
        let mut path = config.path_of(queue).peekable();
        if let Some((leaf, uid)) = path.peek().zip(uid)
            && let Some(index) = config.find(&leaf.name)
        {
            self.tree.queues[index]
                .users
                .entry(uid)
                .or_default()
                .past
                .add(&hours(leaf.rules.usage_half_life));
        }
        // Siblings are compared by their parent's half-life.
        while let Some(child) = path.next()
            && let Some(parent) = path.peek()
            && let Some(index) = config.find(&child.name)
        {
            self.tree.queues[index].total.past.add(&hours(parent.rules.usage_half_life));
        }
    }

    /// For an estimate, in which a task of the job has run for `time`.
    pub(super) fn charge(&mut self, id: JobId, time: Duration) {
        let Some(job) = self.jobs.get(&id) else { return };
        if self.tree.queues[job.leaf].config.rules.usage_half_life.is_zero() {
            return;
        }
        let hours = |name| {
            let thousandths =
                job.shape().resources.get(name).thousandths().saturating_mul(time.as_secs()) / 3600;
            (name, Scalar::from_thousandths(thousandths).unwrap_or(Scalar::MAX))
        };
        let hours: Quantities = [CPUS, GPUS].into_iter().map(hours).collect();
        self.tree.edit_accounts(job, |account| account.past.add(&hours));
    }

    /// `past` is the user's in that queue, in hours.
    pub fn standing(&self, queue: &str, uid: Option<u32>, past: &Quantities) -> Standing {
        let account = self
            .tree
            .config
            .find(queue)
            .zip(uid)
            .and_then(|(index, uid)| self.tree.queues[index].users.get(&uid));
        let used = account.map(|account| account.current.clone()).unwrap_or_default();
        let mut all = past.clone();
        all.add(&used);
        Standing { used, share: ShareScale::new(&self.nodes.total).share(&all) as f64 }
    }
}
