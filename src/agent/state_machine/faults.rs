//! What a GPU's errors mean for the tasks that hold it.

use super::{Attempt, Host, StateMachine};
use crate::model::{AttemptId, Kill, Reason, TaskState, Update};

impl<H: Host> StateMachine<H> {
    fn holders_of(&self, gpus: &[String]) -> Vec<AttemptId> {
        let holders =
            self.ledger.holders().filter(|holder| holder.gpus.iter().any(|gpu| gpus.contains(gpu)));
        holders.map(|holder| holder.id).collect()
    }

    /// For an error that the task itself caused. The latest is kept.
    pub fn note(&mut self, gpus: &[String], note: &str) {
        for id in self.holders_of(gpus) {
            self.attempts.entry(id).and_modify(|attempt| attempt.note = Some(note.to_owned()));
        }
    }

    pub fn note_on(&self, id: AttemptId) -> Option<String> {
        self.attempts.get(&id)?.note.clone()
    }

    /// Ends the tasks of each GPU that is quarantined.
    pub(super) fn end_faulted(&mut self) {
        let quarantined = self.ledger.busy().iter().filter(|(_, withheld)| withheld.is_quarantined);
        let faults: Vec<(String, String)> =
            quarantined.map(|(gpu, withheld)| (gpu.clone(), withheld.why.clone())).collect();
        for (gpu, why) in faults {
            for id in self.holders_of(std::slice::from_ref(&gpu)) {
                if let Some(attempt) =
                    self.attempts.get_mut(&id).filter(|attempt| attempt.fault.is_none())
                {
                    attempt.fault = Some(format!("{gpu} has failed: {why}"));
                    self.host.kill(id, Kill { reason: Reason::GpuFault, grace: None });
                }
            }
        }
    }
}

impl Attempt {
    /// A task often dies of its GPU's fault before it is told to, and its executor cannot know why.
    pub(super) fn explained(&self, mut update: Update) -> Update {
        let outcome = &mut update.outcome;
        match (&self.fault, &self.note) {
            (Some(fault), _)
                if matches!(
                    update.state,
                    TaskState::Killing | TaskState::Failed | TaskState::Killed
                ) =>
            {
                (outcome.reason, outcome.message) = (Some(Reason::GpuFault), Some(fault.clone()));
                update.state =
                    if update.state.has_ended() { TaskState::Failed } else { update.state };
            }
            (_, Some(note)) if update.state.has_ended() => {
                outcome.message = Some(
                    outcome.message.as_ref().map_or(note.clone(), |own| format!("{own}; {note}")),
                );
            }
            _ => {}
        }
        update
    }
}
