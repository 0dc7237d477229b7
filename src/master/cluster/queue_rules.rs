//! The rules of a queue that depend on who asks, and on what else they have: `deny_users` and
//! `max_tasks_per_user`.

use std::sync::Arc;

use super::Cluster;
use crate::model::{
    AuditKind, JobAction, JobId, Outcome, Queues, ROOT_QUEUE, Refusal, Subject, User,
};

impl Cluster {
    pub fn set_queues(&mut self, queues: Arc<Queues>) {
        self.scheduler.set_queues(queues.clone());
        self.settings.queues = queues;
        self.fair_share_due = self.now.monotonic;
        self.apply_denials();
        self.idle_clocks
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.offer_if_idle(id));
        self.batch.needs_scheduling = true;
    }

    pub fn reload_queues(&mut self, queues: Arc<Queues>, by: &str) {
        let denied: Vec<&str> =
            queues.0.iter().flat_map(|queue| &queue.denied.users).map(String::as_str).collect();
        let detail = match (queues == self.settings.queues, denied.is_empty()) {
            (true, _) => "no change".to_owned(),
            (_, true) => String::new(),
            _ => format!("deny_users has {}", denied.join(", ")),
        };
        self.audit(by, AuditKind::Queues, ROOT_QUEUE, "reload", &detail);
        self.set_queues(queues);
    }

    /// Holds the jobs of the users who are denied, and lets those of the others go on.
    pub(super) fn apply_denials(&mut self) {
        let queues = self.settings.queues.clone();
        let has_denials = queues.0.iter().any(|queue| queue.denied != Default::default());
        let changed = self.live_jobs().filter(|job| {
            job.status.is_denied
                != (has_denials && queues.denial(&job.user, &job.spec.queue).is_some())
        });
        for (id, is_denied) in
            changed.map(|job| (job.id, !job.status.is_denied)).collect::<Vec<_>>()
        {
            self.set_denied(id, is_denied);
        }
    }

    pub(super) fn set_denied(&mut self, id: JobId, is_denied: bool) {
        let Some(status) = self.status_mut(id).filter(|status| status.is_denied != is_denied)
        else {
            return;
        };
        status.is_denied = is_denied;
        let (action, message) = match is_denied {
            true => (JobAction::Held, "held: its owner is in deny_users"),
            false => (JobAction::Released, "released: its owner is no longer in deny_users"),
        };
        self.record_event(id, Subject::Action(action), Outcome::with_message(message));
        if is_denied { self.withdraw_pending(id) } else { self.enqueue_pending(id) }
    }

    /// Whether the user may have `added` more tasks in that queue. `from` is where they are counted now.
    pub fn check_task_count(
        &self,
        user: &User,
        queue: &str,
        added: usize,
        from: Option<&str>,
    ) -> Result<(), Refusal> {
        let mut path = self.settings.queues.path_of(queue).filter(|_| user.uid != 0);
        let Some((queue, limit)) =
            path.find_map(|queue| Some((&queue.name, queue.max_tasks_per_user?)))
        else {
            return Ok(());
        };
        let is_within = |name: &str| format!("{name}.").starts_with(&format!("{queue}."));
        let counts = self.backlogs.get(&user.uid).into_iter().flat_map(|backlog| &backlog.tasks);
        let total = added
            + counts.filter(|(name, _)| is_within(name)).map(|(_, count)| count).sum::<usize>();
        if total > limit && !from.is_some_and(is_within) {
            return Err(Refusal::TooManyTasks { queue: queue.clone(), limit, total });
        }
        Ok(())
    }
}
