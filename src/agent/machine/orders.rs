//! What the agent does on the master's word.

use super::{Attempt, Host, Machine, StartError};
use crate::model::{
    AgentMessage, AttemptId, AttemptReport, Kill, Launch, MasterMessage, Outcome, Reason,
    TaskState, Term,
};

impl<H: Host> Machine<H> {
    pub fn obey(&mut self, message: MasterMessage) {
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
            // The link itself sees to these.
            MasterMessage::Heartbeat | MasterMessage::Relay(_) => {}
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
        let (wanted, managed) = (launch.spec.resources.gpus(), self.ledger.len());
        if self.is_known(launch.id) {
            // Sent twice.
        } else if wanted > managed {
            let problem = format!("it needs {wanted} GPUs, and this agent has {managed}");
            self.fail_launch(&launch, problem);
        } else {
            // A task without GPUs has nothing to wait for.
            let place = if wanted == 0 { 0 } else { self.waiting.len() };
            self.waiting.insert(place, launch);
            self.start_waiting();
        }
    }

    pub(super) fn start_waiting(&mut self) {
        while let Some(gpus) =
            self.waiting.front().and_then(|l| self.ledger.choose(l.spec.resources.gpus()))
            && let Some(launch) = self.waiting.pop_front()
        {
            match self.host.start(&launch, &gpus) {
                Ok(()) => self.track(launch.report(gpus)),
                Err(StartError::Failed(problem)) => self.fail_launch(&launch, problem),
                Err(StartError::GpuTaken) => {
                    self.waiting.push_front(launch);
                    if !self.survey_gpus() {
                        break;
                    }
                }
            }
        }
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
            .insert(id, Attempt { report, updates: vec![update], sent: 0, is_clear: true });
        self.forward(id);
    }
}

const NO_TRACE: &str = "its agent has no record of how it ended";
