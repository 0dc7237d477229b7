//! After a launch has failed by the host's fault, the agent takes no tasks until a self-test passes.
//! Only that test keeps it closed, so no job can close a sound host for longer than one test takes.

use super::{host::Host, state::StateMachine};
use crate::model::{AgentMessage, Launch, Outcome, Reason, TaskState};

impl<H: Host> StateMachine<H> {
    /// Call this before the attempt's end is sent, so that the master places it elsewhere.
    pub fn on_host_fault(&mut self, problem: &str) {
        if self.host_problem.is_none() {
            self.set_host_problem(Some(problem.to_owned()));
        }
        self.self_test_if_faulty();
    }

    pub(super) fn self_test_if_faulty(&mut self) {
        if self.host_problem.is_some() && !self.is_self_testing {
            self.is_self_testing = true;
            self.host.self_test();
        }
    }

    pub(super) fn on_self_tested(&mut self, result: Result<(), String>) {
        self.is_self_testing = false;
        self.has_failed_self_test = result.is_err();
        self.set_host_problem(result.err());
        self.start_waiting();
    }

    /// Returns a launch to the master without trying it, if the host is known to be at fault.
    pub(super) fn hand_back_if_faulty(&mut self, launch: &Launch) -> bool {
        let is_faulty = self.has_failed_self_test && self.master_requeues_host_faults;
        let Some(problem) = self.host_problem.clone().filter(|_| is_faulty) else { return false };
        let outcome = Outcome::because(Reason::HostFault, problem);
        self.end_unstarted(launch.report(Vec::new()), TaskState::Failed, outcome);
        true
    }

    fn set_host_problem(&mut self, problem: Option<String>) {
        if problem != self.host_problem {
            self.host_problem = problem;
            self.send_host_problem();
        }
    }

    pub(super) fn send_host_problem(&mut self) {
        if self.is_registered() && self.master_requeues_host_faults {
            self.host.send(AgentMessage::HostProblem(self.host_problem.clone()));
        }
    }
}
