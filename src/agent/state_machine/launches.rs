//! Takes a launch from the waiting list to an executor: chooses its GPUs, and handles the result.

use std::mem;

use super::{
    attempt::Stage,
    gpu_assignments::Choice,
    host::{Host, StartError},
    state::StateMachine,
};
use crate::model::{AttemptId, Launch, Outcome, Reason, TaskState};

pub const KILLED_BEFORE_START: &str = "killed before it started";

impl<H: Host> StateMachine<H> {
    /// Starts the waiting launches that can start now. One that needs GPUs first waits for a sample,
    /// so that it never gets a GPU on which a process has appeared since the last one.
    pub(super) fn start_waiting(&mut self) {
        let awaits_survey = self.waiting.iter().any(needs_gpus) && self.host.request_gpu_sample();
        self.start_waiting_if(|launch| !awaits_survey || !needs_gpus(launch));
    }

    pub(super) fn on_gpus_sampled(&mut self) {
        self.refresh_withheld_gpus();
        self.start_waiting_if(|_| true);
    }

    /// A launch that must go on waiting holds up none behind it.
    fn start_waiting_if(&mut self, may_start: impl Fn(&Launch) -> bool) {
        if self.is_storing_cluster_id {
            return;
        }
        for launch in mem::take(&mut self.waiting) {
            if may_start(&launch) {
                self.start_or_wait(launch);
            } else {
                self.waiting.push_back(launch);
            }
        }
    }

    fn start_or_wait(&mut self, launch: Launch) {
        match self.assignments.choose(&launch) {
            Choice::Granted(gpus) => {
                self.host.start(&launch, &gpus);
                let report = launch.report(gpus);
                self.track(report, Stage::Launching { launch: launch.into(), kills: Vec::new() });
            }
            // The master has been told which GPUs are busy or gone, and can place it elsewhere.
            Choice::Busy | Choice::Impossible if launch.may_be_handed_back => {
                let outcome =
                    Outcome::because(Reason::GpuBusy, "the GPUs that it was to have became busy");
                self.end_unstarted(launch.report(Vec::new()), TaskState::Killed, outcome);
            }
            Choice::Busy | Choice::Held => self.waiting.push_back(launch),
            Choice::Impossible => {
                let (resource, count) = launch.spec.gpu_units().unwrap_or_default();
                let problem =
                    format!("it needs {count} {resource}, and this agent has too few that will do");
                self.fail_launch(&launch, problem);
            }
        }
    }

    pub(super) fn on_started(&mut self, id: AttemptId, result: Result<(), StartError>) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        let Stage::Launching { launch, kills } = mem::replace(&mut attempt.stage, Stage::Executing)
        else {
            unreachable!("the host completes each start once");
        };
        let Err(error) = result else {
            for kill in kills {
                self.host.kill(id, kill);
            }
            return;
        };
        let gpu_fault = attempt.gpu_fault.take();
        self.attempts.remove(&id);
        self.assignments.release(id);
        let have_gpus_changed = self.refresh_withheld_gpus();
        match (kills.first(), error) {
            (Some(kill), _) => {
                let outcome = Outcome::because(kill.reason, KILLED_BEFORE_START);
                self.end_unstarted(launch.report(Vec::new()), TaskState::Killed, outcome);
                self.attempts.entry(id).and_modify(|ended| ended.gpu_fault = gpu_fault);
            }
            (None, StartError::Failed(problem)) => self.fail_launch(&launch, problem),
            (None, StartError::GpuTaken | StartError::Cancelled) => {
                self.waiting.push_front(*launch);
                if !have_gpus_changed {
                    // It would only choose the same GPUs again, so leave it to the next tick.
                    return;
                }
            }
        }
        self.start_waiting();
    }

    fn fail_launch(&mut self, launch: &Launch, problem: String) {
        let outcome = Outcome::because(Reason::LaunchFailed, problem);
        self.end_unstarted(launch.report(Vec::new()), TaskState::Failed, outcome);
    }
}

fn needs_gpus(launch: &Launch) -> bool {
    launch.spec.gpu_units().is_some()
}
