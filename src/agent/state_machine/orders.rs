//! What the agent does on the master's word.

use super::{Attempt, Host, StartError, StateMachine, ledger::Choice};
use crate::model::{
    AgentMessage, AttemptId, AttemptReport, Kill, Launch, MasterMessage, Outcome, Reason,
    TaskState, Term,
};

impl<H: Host> StateMachine<H> {
    pub fn on_order(&mut self, message: MasterMessage) {
        match message {
            _ if self.is_leaving => {}
            MasterMessage::Registered { term, .. } => self.registered(term),
            MasterMessage::Refused { removed: true, .. } => {
                self.leave(Kill { reason: Reason::AgentRemoved, grace: None });
            }
            MasterMessage::Refused { removed: false, .. } => self.disconnected(),
            _ if self.term.is_none() => {}
            MasterMessage::Launch(launch) => self.launch(*launch),
            MasterMessage::BadLaunch { attempt, problem } => {
                self.end_if_unknown(attempt, TaskState::Failed, Reason::LaunchFailed, problem);
            }
            MasterMessage::Kill(attempt, kill) => self.kill(attempt, kill),
            MasterMessage::Acknowledge { attempt, uuid } => {
                let last = self.attempts.get(&attempt).and_then(Attempt::last_update);
                if last.is_some_and(|last| last.uuid == uuid) {
                    self.archive(attempt);
                }
            }
            MasterMessage::Recall(attempt) => {
                self.end_if_unknown(attempt, TaskState::Failed, Reason::ExecutorLost, NO_TRACE);
            }
            // What is around the machine sees to these.
            MasterMessage::Heartbeat
            | MasterMessage::OpenTunnel(_)
            | MasterMessage::Drain(_)
            | MasterMessage::ResumeGpu(_) => {}
        }
    }

    fn registered(&mut self, term: Term) {
        if self.cluster_id.as_ref() != Some(&term.cluster_id) {
            self.host.remember_cluster(&term.cluster_id);
            self.cluster_id = Some(term.cluster_id.clone());
        }
        self.term = Some(term);
        self.host.send(AgentMessage::BusyGpus(self.ledger.busy().clone()));
        // All of them, since a master restored from a backup has forgotten what it acknowledged.
        self.attempts.values_mut().for_each(|attempt| attempt.sent = 0);
        for id in self.attempts.keys().copied().collect::<Vec<_>>() {
            self.forward(id);
        }
    }

    fn launch(&mut self, launch: Launch) {
        let is_for_us = launch.boot_id == self.info.boot_id
            && launch.agent_id.as_ref().is_none_or(|id| *id == self.info.id);
        if self.term.as_ref() != Some(&launch.term) || !is_for_us {
            tracing::warn!(
                "ignoring a launch of {} that is meant for another session",
                launch.task
            );
            return;
        }
        // One that is known has been sent twice.
        if !self.is_known(launch.id) {
            self.waiting.push_back(launch);
            self.start_waiting();
        }
    }

    /// One that must wait holds up no other.
    pub(super) fn start_waiting(&mut self) {
        let wants_gpus = |launch: &Launch| launch.spec.gpu_units().is_some();
        let has_looked = self.waiting.iter().any(wants_gpus) && self.host.has_just_looked();
        for launch in std::mem::take(&mut self.waiting) {
            let unstarted =
                if has_looked || !wants_gpus(&launch) { self.start(launch) } else { Some(launch) };
            self.waiting.extend(unstarted);
        }
    }

    /// Gives the launch back if it must wait.
    fn start(&mut self, launch: Launch) -> Option<Launch> {
        match self.ledger.choose(&launch) {
            Choice::These(gpus) => match self.host.start(&launch, &gpus) {
                Ok(()) => self.track(launch.report(gpus)),
                Err(StartError::Failed(problem)) => self.fail_launch(&launch, problem),
                Err(StartError::GpuTaken) if self.survey_gpus() => return self.start(launch),
                Err(StartError::GpuTaken) => return Some(launch),
            },
            // The master has been told which are busy or gone, and can find it another place.
            Choice::Busy | Choice::Never if launch.may_be_handed_back => {
                let outcome =
                    Outcome::because(Reason::GpuBusy, "the GPUs that it was to have became busy");
                self.end_unstarted(launch.report(Vec::new()), TaskState::Killed, outcome);
            }
            Choice::Busy | Choice::Held => return Some(launch),
            Choice::Never => {
                let (resource, count) = launch.spec.gpu_units().unwrap_or_default();
                self.fail_launch(
                    &launch,
                    format!("it needs {count} {resource}, and this agent has too few that will do"),
                );
            }
        }
        None
    }

    fn kill(&mut self, id: AttemptId, kill: Kill) {
        if self.attempts.contains_key(&id) {
            return self.host.kill(id, kill);
        }
        self.waiting.retain(|launch| launch.id != id);
        self.end_if_unknown(id, TaskState::Killed, kill.reason, "killed before it started");
        self.start_waiting();
    }

    /// If the attempt is archived, also tells the master again how it went.
    fn is_known(&mut self, id: AttemptId) -> bool {
        if self.attempts.contains_key(&id) || self.waiting.iter().any(|launch| launch.id == id) {
            return true;
        }
        let Some(mut updates) = self.host.recall(id) else { return false };
        if !updates.last().is_some_and(|last| last.state.has_ended()) {
            let outcome = Outcome::because(Reason::ExecutorLost, NO_TRACE);
            updates.push(self.make_update(id, TaskState::Failed, outcome));
        }
        updates.into_iter().for_each(|update| self.host.send(AgentMessage::Update(update)));
        true
    }

    fn end_if_unknown(
        &mut self,
        id: AttemptId,
        state: TaskState,
        reason: Reason,
        why: impl Into<String>,
    ) {
        if !self.is_known(id) {
            self.end_unstarted(AttemptReport::bare(id), state, Outcome::because(reason, why));
        }
    }

    fn fail_launch(&mut self, launch: &Launch, problem: String) {
        let outcome = Outcome::because(Reason::LaunchFailed, problem);
        self.end_unstarted(launch.report(Vec::new()), TaskState::Failed, outcome);
    }

    /// The record makes sure that a launch which arrives late starts nothing.
    fn end_unstarted(&mut self, report: AttemptReport, state: TaskState, outcome: Outcome) {
        let id = report.id;
        let update = self.make_update(id, state, outcome);
        self.host.record(&update);
        self.attempts
            .insert(id, Attempt { updates: vec![update], is_clear: true, ..Attempt::new(report) });
        self.forward(id);
    }
}

const NO_TRACE: &str = "its agent has no record of how it ended";
