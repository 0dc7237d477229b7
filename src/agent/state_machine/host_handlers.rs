//! Handlers for what happens on the host: executors' updates and deaths, completions and ticks.

use super::{
    attempt::Stage,
    host::{Completion, Host},
    state::StateMachine,
};
use crate::model::{AttemptId, AttemptReport, Outcome, Reason, TaskState, Update};

impl<H: Host> StateMachine<H> {
    /// Takes back an attempt that an earlier agent started, with its GPUs. Call this before
    /// `on_connected`, so that the registration lists the attempt.
    pub fn recover(&mut self, report: AttemptReport, updates: Vec<Update>) {
        self.track(report, Stage::Executing);
        for update in updates {
            self.on_update(update);
        }
    }

    /// Takes an update from an executor or its journal. Repeats are ignored.
    pub fn on_update(&mut self, update: Update) {
        let id = update.attempt;
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        if attempt.updates.last().is_some_and(|last| !update.state.is_after(last.state)) {
            return;
        }
        if update.state.has_ended() {
            attempt.stage = Stage::TearingDown;
            self.host.tear_down(id);
        }
        let outcome = update.outcome.clone();
        attempt.updates.push(update);
        if outcome.reason == Some(Reason::HostFault) {
            self.on_host_fault(&outcome.message.unwrap_or_default());
        }
        self.forward_updates(id);
    }

    /// Fails the attempt unless it has ended, so pass its journal to `on_update` first. `detail` is
    /// whatever is known of why the executor died.
    pub fn on_executor_gone(&mut self, id: AttemptId, detail: Option<&str>) {
        self.fail_for_lost_executor(id, Reason::ExecutorLost, "its executor died", detail);
    }

    /// The same, for an executor whose journal proves that it had started nothing.
    pub fn on_executor_failed_to_start(&mut self, id: AttemptId, detail: Option<&str>) {
        self.fail_for_lost_executor(id, Reason::HostFault, "an executor could not start", detail);
    }

    fn fail_for_lost_executor(
        &mut self,
        id: AttemptId,
        reason: Reason,
        what: &str,
        detail: Option<&str>,
    ) {
        if !self.attempts.get(&id).is_some_and(|attempt| matches!(attempt.stage, Stage::Executing))
        {
            return;
        }
        let message = detail.map_or_else(|| what.to_owned(), |detail| format!("{what}: {detail}"));
        if reason == Reason::HostFault {
            self.on_host_fault(&message);
        }
        let outcome = Outcome::because(reason, message);
        let mut update = self.new_update(id, TaskState::Failed, outcome);
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        update.gpus = attempt.report.gpus.clone();
        self.host.record_end(&update);
        attempt.updates.push(update);
        attempt.stage = Stage::RecordingLostExecutor;
    }

    pub fn on_completion(&mut self, completion: Completion) {
        match completion {
            Completion::GpusSampled(scope) => self.on_gpus_sampled(&scope),
            Completion::ClusterIdStored(cluster_id) => self.on_cluster_id_stored(&cluster_id),
            Completion::Started(id, result) => self.on_started(id, result),
            Completion::EndRecorded(id) => self.on_end_recorded(id),
            Completion::TornDown(id) => {
                self.release(id);
                self.start_waiting();
            }
            Completion::SelfTested(result) => self.on_self_tested(result),
            Completion::Recalled(id, updates) => self.on_recalled(id, updates),
        }
    }

    /// Call this whenever the withheld GPUs may have changed, and about once a second.
    pub fn on_tick(&mut self) {
        self.self_test_if_faulty();
        self.refresh_withheld_gpus();
        self.start_waiting();
    }

    /// Forgets archived attempts that the host has removed from its disk.
    pub fn on_expired(&mut self, ids: &[AttemptId]) {
        for id in ids {
            self.archived.remove(id);
        }
    }

    fn on_end_recorded(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        if matches!(attempt.stage, Stage::RecordingLostExecutor) {
            attempt.stage = Stage::TearingDown;
            self.host.tear_down(id);
        } else {
            self.release(id);
        }
    }

    fn release(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        attempt.stage = Stage::Released;
        self.assignments.release(id);
        self.forward_updates(id);
    }
}
