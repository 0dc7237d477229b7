//! The state machine's data, and the steps that several of its handlers share.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{
    attempt::{Attempt, Stage},
    gpu_assignments::GpuAssignments,
    host::Host,
};
use crate::{
    gpu::Topology,
    model::{
        AgentInfo, AgentMessage, AttemptId, AttemptReport, Kill, Launch, Outcome, Reason,
        TaskState, Term, Update,
    },
};

/// Each attempt that the agent knows is in exactly one of `waiting`, `attempts` and `archived`.
pub struct StateMachine<H> {
    pub host: H,
    pub(super) info: AgentInfo,
    /// The cluster that last accepted this agent.
    pub(super) cluster_id: Option<String>,
    /// While this is set, nothing is launched. An agent that restarted with its former cluster's id
    /// and this cluster's tasks would be refused.
    pub(super) is_storing_cluster_id: bool,
    /// The master's term, while the agent is registered.
    pub(super) term: Option<Term>,
    pub(super) assignments: GpuAssignments,
    /// Launches that have yet to be given GPUs, oldest first.
    pub(super) waiting: VecDeque<Launch>,
    pub(super) attempts: BTreeMap<AttemptId, Attempt>,
    /// The ended attempts that are still on disk. A launch that comes twice or late is recognised
    /// by this, with no wait for the disk.
    pub(super) archived: BTreeSet<AttemptId>,
    pub(super) is_leaving: bool,
    /// Why the host cannot launch tasks.
    pub(super) host_problem: Option<String>,
    pub(super) is_self_testing: bool,
    /// Whether `host_problem` is confirmed, and so more than one launch's bad luck.
    pub(super) has_failed_self_test: bool,
    pub(super) master_requeues_host_faults: bool,
}

impl<H: Host> StateMachine<H> {
    pub fn new(
        host: H,
        info: AgentInfo,
        topology: Topology,
        cluster_id: Option<String>,
        archived: BTreeSet<AttemptId>,
    ) -> Self {
        let mut assignments = GpuAssignments::default();
        assignments.set_managed(info.gpus.clone(), topology);
        Self {
            host,
            info,
            cluster_id,
            is_storing_cluster_id: false,
            term: None,
            assignments,
            waiting: VecDeque::new(),
            attempts: BTreeMap::new(),
            archived,
            is_leaving: false,
            host_problem: None,
            is_self_testing: false,
            has_failed_self_test: false,
            master_requeues_host_faults: false,
        }
    }

    pub fn info(&self) -> &AgentInfo {
        &self.info
    }

    /// Returns true if `info` has changed, in which case the agent must register again.
    pub fn set_info(&mut self, info: AgentInfo, topology: Topology) -> bool {
        self.assignments.set_managed(info.gpus.clone(), topology);
        let has_changed = info != self.info;
        self.info = info;
        has_changed
    }

    pub fn is_registered(&self) -> bool {
        self.term.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.attempts.is_empty() && self.waiting.is_empty()
    }

    /// Kills every task and starts no other. The master is told nothing.
    pub fn leave(&mut self, kill: Kill) {
        self.is_leaving = true;
        self.term = None;
        self.waiting.clear();
        for id in self.attempt_ids() {
            self.kill_attempt(id, kill);
            self.forward_updates(id);
        }
    }

    pub fn has_left(&self) -> bool {
        self.is_leaving && self.attempts.is_empty()
    }

    pub(super) fn attempt_ids(&self) -> Vec<AttemptId> {
        self.attempts.keys().copied().collect()
    }

    /// Adds the attempt, and counts its GPUs as held.
    pub(super) fn track(&mut self, report: AttemptReport, stage: Stage) {
        self.assignments.grant(&report);
        self.attempts.insert(report.id, Attempt::new(report, stage));
    }

    /// During a launch there is no executor to tell, so the kill waits for the launch's result.
    pub(super) fn kill_attempt(&mut self, id: AttemptId, kill: Kill) {
        match self.attempts.get_mut(&id).map(|attempt| &mut attempt.stage) {
            Some(Stage::Launching { kills, .. }) => {
                kills.push(kill);
                self.host.cancel_start(id);
            }
            Some(_) => self.host.kill(id, kill),
            None => {}
        }
    }

    /// Ends an attempt that has no executor. Its end is stored before the master hears of it, so
    /// that a launch which arrives late starts nothing.
    pub(super) fn end_unstarted(
        &mut self,
        report: AttemptReport,
        state: TaskState,
        outcome: Outcome,
    ) {
        let id = report.id;
        let update = self.new_update(id, state, outcome);
        self.host.record_end(&update);
        let mut attempt = Attempt::new(report, Stage::RecordingUnstarted);
        attempt.updates.push(update);
        self.attempts.insert(id, attempt);
    }

    /// Sends the attempt's unsent updates. The last is held back until the attempt is released,
    /// because the master will then grant its GPUs again.
    pub(super) fn forward_updates(&mut self, id: AttemptId) {
        if self.is_leaving {
            // No acknowledgement will come.
            return self.archive_if_released(id);
        }
        if !self.is_registered() {
            return;
        }
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        while let Some(update) = attempt.updates.get(attempt.sent)
            && (attempt.is_released() || !update.state.has_ended())
        {
            let update = attempt.with_gpu_errors(update.clone());
            self.host.send(update_message(update, self.master_requeues_host_faults));
            attempt.sent += 1;
        }
    }

    pub(super) fn archive_if_released(&mut self, id: AttemptId) {
        if let Some(attempt) = self.attempts.get(&id)
            && attempt.is_released()
            && let Some(last) = attempt.last_update()
        {
            self.host.archive(last);
            self.attempts.remove(&id);
            self.archived.insert(id);
        }
    }

    pub(super) fn new_update(
        &mut self,
        attempt: AttemptId,
        state: TaskState,
        outcome: Outcome,
    ) -> Update {
        let (uuid, time) = self.host.new_update_stamp();
        Update { uuid, attempt, state, time, outcome, gpus: Vec::new(), usage: None }
    }
}

/// A master that does not know HOST_FAULT would not even retry the task.
pub(super) fn update_message(
    mut update: Update,
    master_requeues_host_faults: bool,
) -> AgentMessage {
    if update.outcome.reason == Some(Reason::HostFault) && !master_requeues_host_faults {
        update.outcome.reason = Some(Reason::LaunchFailed);
    }
    AgentMessage::Update(update)
}
