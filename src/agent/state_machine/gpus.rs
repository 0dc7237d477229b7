//! What the state of the GPUs means for the master, and for the tasks that hold them.

use super::{host::Host, state::StateMachine};
use crate::model::{AgentMessage, AttemptId, Kill, Reason};

impl<H: Host> StateMachine<H> {
    /// Notes an error that a task has itself caused on these GPUs. Only the latest is kept.
    pub fn on_task_gpu_error(&mut self, gpus: &[String], note: &str) {
        for id in self.assignments.holders_of(gpus) {
            if let Some(attempt) = self.attempts.get_mut(&id) {
                attempt.gpu_note = Some(note.to_owned());
            }
        }
    }

    pub fn gpu_note_of(&self, id: AttemptId) -> Option<String> {
        self.attempts.get(&id)?.gpu_note.clone()
    }

    /// Takes in which GPUs the host withholds, and tells the master. Returns true if that changed.
    pub(super) fn refresh_withheld_gpus(&mut self) -> bool {
        let withheld = self.host.withheld_gpus(&self.assignments.unheld());
        let has_changed = self.assignments.set_busy(withheld);
        if has_changed && self.is_registered() {
            self.host.send(AgentMessage::BusyGpus(self.assignments.busy().clone()));
        }
        self.kill_holders_of_quarantined_gpus();
        has_changed
    }

    fn kill_holders_of_quarantined_gpus(&mut self) {
        let quarantined =
            self.assignments.busy().iter().filter(|(_, withheld)| withheld.is_quarantined);
        let faults: Vec<(String, String)> =
            quarantined.map(|(gpu, withheld)| (gpu.clone(), withheld.why.clone())).collect();
        for (gpu, why) in faults {
            for id in self.assignments.holders_of(std::slice::from_ref(&gpu)) {
                if let Some(attempt) = self.attempts.get_mut(&id)
                    && attempt.gpu_fault.is_none()
                {
                    attempt.gpu_fault = Some(format!("{gpu} has failed: {why}"));
                    self.kill_attempt(id, Kill { reason: Reason::GpuFault, grace: None });
                }
            }
        }
    }
}
