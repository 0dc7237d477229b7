//! The operator's prolog, epilog and health check. A failure of any is a fault of the host, which
//! lasts until the next health check passes.

use std::sync::Arc;

use tokio::sync::{mpsc::UnboundedSender, watch};

use super::{config::HookConfig, event::Event};
use crate::{model::AttemptReport, os::hook::Hook};

pub struct Hooks {
    config: HookConfig,
    agent_name: String,
    /// `None` until the first health check has ended.
    health: watch::Sender<Option<Result<(), String>>>,
    events: UnboundedSender<Event>,
}

impl Hooks {
    pub fn new(config: HookConfig, agent_name: String, events: UnboundedSender<Event>) -> Self {
        let health = watch::Sender::new(config.health_check.is_none().then_some(Ok(())));
        Self { config, agent_name, health, events }
    }

    pub fn is_any_set(&self) -> bool {
        self.config.prolog.is_some() || self.has_epilog() || self.config.health_check.is_some()
    }

    pub fn has_epilog(&self) -> bool {
        self.config.epilog.is_some()
    }

    /// Waits for the first health check.
    pub async fn health(&self) -> Result<(), String> {
        let mut health = self.health.subscribe();
        let known = health.wait_for(Option::is_some).await;
        known.ok().and_then(|known| known.clone()).unwrap_or(Ok(()))
    }

    pub async fn check_periodically(self: Arc<Self>) {
        while self.is_any_set() {
            let earlier = self.health.subscribe();
            let variables = [("BERTH_AGENT", self.agent_name.clone())];
            let passed = self.run(&self.config.health_check, &variables).await.is_ok();
            // A check that began before a hook failed proves nothing.
            if passed && earlier.has_changed().is_ok_and(|has_changed| !has_changed) {
                self.health.send_replace(Some(Ok(())));
            }
            tokio::time::sleep(self.config.health_interval).await;
        }
    }

    pub async fn prolog(&self, attempt: &AttemptReport) -> Result<(), String> {
        self.run(&self.config.prolog, &self.variables(attempt)).await
    }

    pub async fn epilog(&self, attempt: &AttemptReport) {
        self.run(&self.config.epilog, &self.variables(attempt)).await.ok();
    }

    async fn run(&self, hook: &Option<Hook>, variables: &[(&str, String)]) -> Result<(), String> {
        let Some(hook) = hook else { return Ok(()) };
        hook.run(variables, b"").await.inspect_err(|problem| {
            if self.health.send_replace(Some(Err(problem.clone()))) != Some(Err(problem.clone())) {
                tracing::warn!("{problem}");
            }
            self.events.send(Event::HookFailed(problem.clone())).ok();
        })
    }

    fn variables(&self, attempt: &AttemptReport) -> [(&'static str, String); 7] {
        [
            ("BERTH_AGENT", self.agent_name.clone()),
            ("BERTH_JOB", attempt.task.job.to_string()),
            ("BERTH_TASK", attempt.task.to_string()),
            ("BERTH_USER", attempt.user.name.clone()),
            ("BERTH_UID", attempt.user.uid.to_string()),
            ("BERTH_QUEUE", attempt.queue.clone()),
            ("BERTH_GPUS", attempt.gpus.join(",")),
        ]
    }
}
