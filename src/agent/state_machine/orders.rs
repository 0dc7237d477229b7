//! Handlers for the session with the master, and for the orders that come over it.

use std::{sync::Arc, time::Duration};

use super::{
    attempt::{Attempt, Stage},
    host::Host,
    launches::KILLED_BEFORE_START,
    state::{StateMachine, update_message},
};
use crate::model::{
    AgentMessage, AttemptId, AttemptReport, Kill, Launch, MasterMessage, Outcome, Reason,
    Registration, TaskState, Term, Update,
};

const END_UNKNOWN: &str = "its agent has no record of how it ended";

impl<H: Host> StateMachine<H> {
    /// Registers, with every attempt that the master has yet to acknowledge as ended.
    pub fn on_connected(&mut self) {
        self.term = None;
        self.refresh_withheld_gpus();
        let tracked = self.attempts.values().map(|attempt| AttemptReport {
            ended: attempt.last_update().is_some(),
            ..attempt.report.clone()
        });
        let waiting = self.waiting.iter().map(|launch| launch.report(Vec::new()));
        self.host.send(AgentMessage::Register(Box::new(Registration {
            info: self.info.clone(),
            cluster_id: self.cluster_id.clone(),
            busy_gpus: self.assignments.busy().clone(),
            master_address: None,
            attempts: tracked.chain(waiting).collect(),
        })));
    }

    pub fn on_disconnected(&mut self) {
        self.term = None;
    }

    pub fn on_order(&mut self, message: MasterMessage) {
        match message {
            _ if self.is_leaving => {}
            MasterMessage::Registered { term, requeues_host_faults, .. } => {
                self.master_requeues_host_faults = requeues_host_faults;
                self.on_registered(term);
            }
            MasterMessage::Refused { removed: true, .. } => {
                self.leave(Kill { reason: Reason::AgentRemoved, grace: None });
            }
            MasterMessage::Refused { removed: false, .. } => self.on_disconnected(),
            _ if !self.is_registered() => {}
            MasterMessage::Launch(launch) => self.on_launch(*launch),
            MasterMessage::BadLaunch { attempt, problem } => {
                let outcome = Outcome::because(Reason::LaunchFailed, problem);
                self.end_if_unknown(attempt, TaskState::Failed, outcome);
            }
            MasterMessage::Kill(attempt, kill) => self.on_kill(attempt, kill),
            MasterMessage::SetTimeLimit(attempt, limit) => self.on_time_limit(attempt, limit),
            MasterMessage::Acknowledge { attempt, uuid } => {
                let last = self.attempts.get(&attempt).and_then(Attempt::last_update);
                if last.is_some_and(|last| last.uuid == uuid) {
                    self.archive_if_released(attempt);
                }
            }
            MasterMessage::Recall(attempt) => {
                let outcome = Outcome::because(Reason::ExecutorLost, END_UNKNOWN);
                self.end_if_unknown(attempt, TaskState::Failed, outcome);
            }
            // The link to the master and the event loop handle these.
            MasterMessage::Heartbeat
            | MasterMessage::OpenTunnel(_)
            | MasterMessage::CloseTunnel(_)
            | MasterMessage::Drain(_)
            | MasterMessage::FetchImage(_)
            | MasterMessage::CancelFetch(_)
            | MasterMessage::BadFetch { .. }
            | MasterMessage::QuarantineGpu { .. }
            | MasterMessage::ResumeGpu(_) => {}
        }
    }

    fn on_registered(&mut self, term: Term) {
        if self.cluster_id.as_ref() != Some(&term.cluster_id) {
            self.cluster_id = Some(term.cluster_id.clone());
            if !self.is_storing_cluster_id {
                self.is_storing_cluster_id = true;
                self.host.store_cluster_id(&term.cluster_id);
            }
        }
        self.term = Some(term);
        self.host.send(AgentMessage::BusyGpus(self.assignments.busy().clone()));
        if self.host_problem.is_some() {
            self.send_host_problem();
        }
        // Send every update again: a master restored from a backup has forgotten what it acknowledged.
        for attempt in self.attempts.values_mut() {
            attempt.sent = 0;
        }
        for id in self.attempt_ids() {
            self.forward_updates(id);
        }
    }

    pub(super) fn on_cluster_id_stored(&mut self, stored: &str) {
        match &self.cluster_id {
            // Another cluster has accepted the agent meanwhile.
            Some(current) if current != stored => self.host.store_cluster_id(current),
            _ => {
                self.is_storing_cluster_id = false;
                self.start_waiting();
            }
        }
    }

    fn on_launch(&mut self, launch: Launch) {
        let is_for_this_agent = launch.boot_id == self.info.boot_id
            && launch.agent_id.as_ref().is_none_or(|id| *id == self.info.id);
        if self.term.as_ref() != Some(&launch.term) || !is_for_this_agent {
            tracing::warn!(
                "ignoring a launch of {} that is meant for another session",
                launch.task
            );
        } else if self.archived.contains(&launch.id) {
            self.host.recall(launch.id);
        } else if !self.is_current(launch.id) {
            self.waiting.push_back(launch);
            self.start_waiting();
        }
    }

    fn on_kill(&mut self, id: AttemptId, kill: Kill) {
        if self.attempts.contains_key(&id) {
            return self.kill_attempt(id, kill);
        }
        self.waiting.retain(|launch| launch.id != id);
        let outcome = Outcome::because(kill.reason, KILLED_BEFORE_START);
        self.end_if_unknown(id, TaskState::Killed, outcome);
        self.start_waiting();
    }

    fn on_time_limit(&mut self, id: AttemptId, limit: Duration) {
        let launch = match self.attempts.get_mut(&id).map(|attempt| &mut attempt.stage) {
            Some(Stage::Launching { launch, has_new_time_limit, .. }) => {
                *has_new_time_limit = true;
                Some(&mut **launch)
            }
            Some(_) => return self.host.set_time_limit(id, limit),
            None => self.waiting.iter_mut().find(|launch| launch.id == id),
        };
        if let Some(launch) = launch {
            Arc::make_mut(&mut launch.spec).time_limit = Some(limit);
        }
    }

    /// If the attempt is archived, tells the master again how it really ended.
    fn end_if_unknown(&mut self, id: AttemptId, state: TaskState, outcome: Outcome) {
        if self.archived.contains(&id) {
            self.host.recall(id);
        } else if !self.is_current(id) {
            self.end_unstarted(AttemptReport::bare(id), state, outcome);
        }
    }

    fn is_current(&self, id: AttemptId) -> bool {
        self.attempts.contains_key(&id) || self.waiting.iter().any(|launch| launch.id == id)
    }

    /// If the session has ended meanwhile, the master asks again in the next one.
    pub(super) fn on_recalled(&mut self, id: AttemptId, mut updates: Vec<Update>) {
        if !self.is_registered() {
            return;
        }
        if !updates.last().is_some_and(|last| last.state.has_ended()) {
            let outcome = Outcome::because(Reason::ExecutorLost, END_UNKNOWN);
            updates.push(self.new_update(id, TaskState::Failed, outcome));
        }
        for update in updates {
            self.host.send(update_message(update, self.master_requeues_host_faults));
        }
    }
}
