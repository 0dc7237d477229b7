//! Takes a launch from the waiting list to an executor: chooses its GPUs, and handles the result.

use std::{borrow::Cow, mem};

use super::{
    attempt::Stage,
    gpu_assignments::{Choice, GpuAssignments},
    host::{Host, StartError},
    state::StateMachine,
};
use crate::{
    gpu::nvml::SampleScope,
    model::{AttemptId, Launch, Outcome, Reason, TaskState},
};

pub const KILLED_BEFORE_START: &str = "killed before it started";

impl<H: Host> StateMachine<H> {
    /// Starts the waiting launches that can start now. One that needs GPUs first waits for a sample,
    /// so that it never gets a GPU on which a process has appeared since the last one.
    pub(super) fn start_waiting(&mut self) {
        let awaits_sample =
            self.scope_to_sample().is_some_and(|scope| self.host.request_gpu_sample(scope));
        self.start_waiting_if(|_, launch| !awaits_sample || !needs_gpus(launch));
    }

    /// The fewest GPUs whose fresh readings could let the waiting launches start.
    fn scope_to_sample(&self) -> Option<SampleScope> {
        let launches: Vec<&Launch> = self.waiting.iter().filter(|l| needs_gpus(l)).collect();
        let mut chosen = Vec::new();
        let mut assignments = Cow::Borrowed(&self.assignments);
        for launch in &launches {
            let Choice::Granted(gpus) = assignments.choose(launch) else {
                return Some(SampleScope::All);
            };
            if launches.len() > 1 {
                assignments.to_mut().grant(&launch.report(gpus.clone()));
            }
            chosen.extend(gpus);
        }
        // One that has become free is then offered again at once. Most of the time there are none.
        chosen.extend(self.assignments.busy().keys().cloned());
        (!launches.is_empty()).then(|| SampleScope::Only(chosen.into_iter().collect()))
    }

    pub(super) fn on_gpus_sampled(&mut self, scope: &SampleScope) {
        self.refresh_withheld_gpus();
        let is_decided = |assignments: &GpuAssignments, launch: &Launch| {
            match assignments.choose(launch) {
                Choice::Granted(gpus) => gpus.iter().all(|gpu| scope.covers(gpu)),
                // A GPU that was not sampled may have become free.
                _ => *scope == SampleScope::All,
            }
        };
        self.start_waiting_if(is_decided);
        if *scope != SampleScope::All && !self.is_storing_cluster_id {
            self.start_waiting();
        }
    }

    /// A launch that must go on waiting holds up none behind it.
    fn start_waiting_if(&mut self, may_start: impl Fn(&GpuAssignments, &Launch) -> bool) {
        if self.is_storing_cluster_id {
            return;
        }
        for launch in mem::take(&mut self.waiting) {
            if may_start(&self.assignments, &launch) {
                self.start_or_wait(launch);
            } else {
                self.waiting.push_back(launch);
            }
        }
    }

    fn start_or_wait(&mut self, launch: Launch) {
        if self.hand_back_if_faulty(&launch) {
            return;
        }
        match self.assignments.choose(&launch) {
            Choice::Granted(gpus) => {
                self.host.start(&launch, &gpus);
                let report = launch.report(gpus);
                self.track(
                    report,
                    Stage::Launching {
                        launch: launch.into(),
                        kills: Vec::new(),
                        has_new_time_limit: false,
                    },
                );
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
        let Stage::Launching { launch, kills, has_new_time_limit } =
            mem::replace(&mut attempt.stage, Stage::Executing)
        else {
            unreachable!("the host completes each start once");
        };
        let Err(error) = result else {
            if let Some(limit) = launch.spec.time_limit.filter(|_| has_new_time_limit) {
                self.host.set_time_limit(id, limit);
            }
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
            (None, StartError::Refused(problem)) => self.fail_launch(&launch, problem),
            (None, StartError::HostFault(problem)) => {
                self.on_host_fault(&problem);
                let outcome = Outcome::because(Reason::HostFault, problem);
                self.end_unstarted(launch.report(Vec::new()), TaskState::Failed, outcome);
            }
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
