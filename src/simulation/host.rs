//! A simulated host: the disk, the executors and the blocking pools under an agent's state machine.
//!
//! It keeps no claims for its own agent, so the state machine alone must keep a GPU from being granted twice.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    mem,
    rc::Rc,
    time::Duration,
};

use uuid::Uuid;

use super::bug::Bug;
use crate::{
    agent::state_machine::{Completion, Host, StartError, StateMachine},
    gpu::nvml::SampleScope,
    model::{
        AgentInfo, AgentMessage, AttemptId, AttemptReport, BusyGpus, Capabilities, FetchId, Gpu,
        Kill, Launch, Outcome, Reason, TaskState, Time, Update, Withheld,
    },
};

pub const BROKEN: &str = "the host is broken";
pub const NO_DIRECTORY: &str = "the directory is missing";

pub type SharedHost = Rc<RefCell<SimulatedHost>>;

pub struct SimulatedHost {
    pub info: AgentInfo,
    /// The attempts in the agent's `live` directory.
    pub live: BTreeMap<AttemptId, LiveAttempt>,
    /// The journals in its `ended` directory.
    pub ended: BTreeMap<AttemptId, Vec<Update>>,
    /// Every attempt that has had a process, and how that really ended, if it has.
    pub true_ends: BTreeMap<AttemptId, Option<Update>>,
    /// The GPUs that another agent on this host has granted.
    pub foreign_claims: BTreeSet<String>,
    /// Its disk is full, say, so that every launch fails.
    pub is_broken: bool,
    /// It lacks the directory that every job needs.
    pub lacks_directory: bool,
    pub agent: AgentMemory,
    cluster_id: Option<String>,
    last_uuid: u128,
    bug: Option<Bug>,
}

/// What is lost when the agent's process ends, besides its state machine.
#[derive(Default)]
pub struct AgentMemory {
    pub outbox: Vec<AgentMessage>,
    /// Work that the state machine has asked for, and that has yet to be done.
    pub jobs: Vec<Job>,
    /// The results of jobs, of which the state machine has yet to hear.
    pub completions: Vec<Completion>,
    /// Archived attempts that have been removed, of which the state machine has yet to hear.
    pub expired: Vec<AttemptId>,
    /// The attempts to whose executors it has a link.
    pub linked: BTreeSet<AttemptId>,
    /// The attempts that the master has told it to kill.
    pub ordered_kills: BTreeSet<AttemptId>,
    /// The agent is killed at this effect, counting from now. At 0 it is dead.
    pub effects_until_crash: Option<u32>,
    /// The reference of each image that it is fetching.
    pub fetches: BTreeMap<FetchId, String>,
    cancelled_starts: BTreeSet<AttemptId>,
    /// The host's `foreign_claims`, as of the last scan.
    seen_claims: BTreeSet<String>,
}

pub enum Job {
    SampleGpus(SampleScope),
    ScanClaims,
    StoreClusterId(String),
    Start(Box<Launch>, Vec<String>),
    RecordEnd(Update),
    TearDown(AttemptId),
    Archive(AttemptId),
    Recall(AttemptId),
    SelfTest,
}

pub struct LiveAttempt {
    pub report: AttemptReport,
    pub journal: Vec<Update>,
    pub has_executor: bool,
    pub has_processes: bool,
    /// The last kill that has reached its executor.
    pub kill: Option<Kill>,
    /// The time limit that its executor has.
    pub time_limit: Option<Duration>,
    is_idle: bool,
}

impl SimulatedHost {
    pub fn new_shared(name: String, capabilities: Capabilities, bug: Option<Bug>) -> SharedHost {
        let gpu = |index: u32| Gpu {
            uuid: format!("{name}-gpu{index}"),
            index,
            minor: index,
            model: String::new(),
            memory_mib: None,
            simulated: true,
            mig_profile: None,
        };
        let info = AgentInfo {
            passes_late_input: true,
            capabilities,
            gpus: (0..3).map(gpu).collect(),
            resources: "cpus:4;gpus:3;ports:[1-4]".parse().unwrap(),
            id: name.clone(),
            name,
            boot_id: "boot".into(),
            version: String::new(),
            device_control: String::new(),
            address: None,
            gpu_problem: None,
        };
        Rc::new(RefCell::new(Self {
            info,
            live: BTreeMap::new(),
            ended: BTreeMap::new(),
            true_ends: BTreeMap::new(),
            foreign_claims: BTreeSet::new(),
            is_broken: false,
            lacks_directory: false,
            agent: AgentMemory::default(),
            cluster_id: None,
            last_uuid: 0,
            bug,
        }))
    }

    /// Counts one effect of the agent's. Returns false if the agent is killed before it.
    fn survives_effect(&mut self) -> bool {
        if let Some(left) = &mut self.agent.effects_until_crash {
            *left = left.saturating_sub(1);
        }
        !self.is_agent_killed()
    }

    pub fn is_agent_killed(&self) -> bool {
        self.agent.effects_until_crash == Some(0)
    }

    fn new_uuid(&mut self) -> Uuid {
        self.last_uuid += 1;
        Uuid::from_u128(self.last_uuid)
    }

    pub fn reboot(&mut self) {
        self.info.boot_id.push('+');
        self.foreign_claims.clear();
        // No journal was synced, so all are lost.
        self.ended = mem::take(&mut self.live).into_keys().map(|id| (id, Vec::new())).collect();
    }

    /// Has the attempt's executor write its next update, or exit if it has written its last.
    pub fn advance_executor(&mut self, id: AttemptId, task_succeeds: bool) {
        let uuid = self.new_uuid();
        let attempt = self.live.get_mut(&id).unwrap();
        if !attempt.has_executor {
            return;
        }
        let last_state = attempt.journal.last().map(|update| update.state);
        let (state, reason) = match (last_state, attempt.kill) {
            (None, _) => (TaskState::Starting, None),
            (Some(TaskState::Starting), None) if self.is_broken => {
                (TaskState::Failed, Some(Reason::HostFault))
            }
            (Some(TaskState::Starting), None) if self.lacks_directory => {
                (TaskState::Failed, Some(Reason::LaunchFailed))
            }
            (Some(TaskState::Starting), None) => (TaskState::Running, None),
            (Some(TaskState::Running), Some(kill)) if kill.reason == Reason::AllocationEnded => {
                (TaskState::Finished, None)
            }
            (Some(TaskState::Running), None) if attempt.is_idle => return,
            (Some(TaskState::Running), None)
                if attempt.time_limit.is_some() && uuid.as_u128().is_multiple_of(3) =>
            {
                (TaskState::Failed, Some(Reason::TimeLimit))
            }
            (Some(TaskState::Running), Some(kill)) => (TaskState::Killing, Some(kill.reason)),
            (Some(TaskState::Starting | TaskState::Killing), Some(kill)) => {
                (TaskState::Killed, Some(kill.reason))
            }
            (Some(TaskState::Running), None) if task_succeeds => (TaskState::Finished, None),
            (Some(TaskState::Running), None) => (TaskState::Failed, Some(Reason::ExitCode)),
            _ => {
                attempt.has_executor = false;
                return;
            }
        };
        let message = match reason {
            Some(Reason::HostFault) => Some(BROKEN.to_owned()),
            Some(Reason::LaunchFailed) => Some(NO_DIRECTORY.to_owned()),
            _ => None,
        };
        let update = Update {
            uuid,
            attempt: id,
            state,
            time: Time(0),
            outcome: Outcome { reason, message, ..Outcome::default() },
            gpus: attempt.report.gpus.clone(),
            usage: None,
        };
        attempt.has_processes = !state.has_ended();
        if state == TaskState::Starting {
            assert!(self.true_ends.insert(id, None).is_none(), "the attempt {id} is started twice");
        } else if state.has_ended() {
            self.true_ends.insert(id, Some(update.clone()));
        }
        attempt.journal.push(update);
    }

    /// Does one of the agent's jobs, as a thread of a blocking pool would.
    pub fn run_job(&mut self, index: usize) {
        let job = self.agent.jobs.remove(index);
        if !self.survives_effect() {
            return;
        }
        let completion = match job {
            Job::SampleGpus(scope) => Completion::GpusSampled(scope),
            Job::ScanClaims => return self.scan_claims(),
            Job::StoreClusterId(id) => {
                self.cluster_id = Some(id.clone());
                Completion::ClusterIdStored(id)
            }
            Job::Start(launch, gpus) => {
                Completion::Started(launch.id, self.start_executor(&launch, gpus))
            }
            Job::RecordEnd(update) => {
                let id = update.attempt;
                match self.live.get_mut(&id) {
                    Some(attempt) => attempt.journal.push(update),
                    None => self.ended.entry(id).or_default().push(update),
                }
                Completion::EndRecorded(id)
            }
            Job::TearDown(id) => {
                self.live.get_mut(&id).unwrap().has_processes = false;
                Completion::TornDown(id)
            }
            Job::SelfTest if self.is_broken => Completion::SelfTested(Err(BROKEN.into())),
            Job::SelfTest => Completion::SelfTested(Ok(())),
            Job::Archive(id) => return self.archive(id),
            Job::Recall(id) => Completion::Recalled(id, self.journal_of(id).to_vec()),
        };
        self.agent.completions.push(completion);
    }

    /// Takes one of the completions, to be passed to the state machine.
    pub fn take_completion(&mut self, index: usize) -> Completion {
        let completion = self.agent.completions.remove(index);
        if let Completion::Started(id, Ok(())) = completion {
            self.agent.linked.insert(id);
        }
        completion
    }

    fn scan_claims(&mut self) {
        self.agent.seen_claims = self.foreign_claims.clone();
    }

    fn start_executor(&mut self, launch: &Launch, gpus: Vec<String>) -> Result<(), StartError> {
        let id = launch.id;
        let cluster_id = Some(&launch.term.cluster_id);
        assert_eq!(
            self.cluster_id.as_ref(),
            cluster_id,
            "{id} starts before its cluster is stored"
        );
        let needs_newer_agent = launch.spec.warning.is_some() || launch.spec.is_idle;
        assert!(
            !needs_newer_agent || self.info.capabilities.protocol_revision > 0,
            "{id} is on an old agent"
        );
        // Half of the cancellations come too late.
        let is_cancelled =
            self.agent.cancelled_starts.remove(&id) && self.last_uuid.is_multiple_of(2);
        if gpus.iter().any(|gpu| self.foreign_claims.contains(gpu)) {
            self.scan_claims();
            return Err(StartError::GpuTaken);
        } else if id.0.as_u128().is_multiple_of(23) {
            return Err(StartError::Refused("a simulated failure".into()));
        } else if self.is_broken && self.last_uuid.is_multiple_of(2) {
            // The other half of the time, it is the executor that meets the fault.
            return Err(match self.bug {
                Some(Bug::HostFaultCounts) => StartError::Refused(BROKEN.into()),
                _ => StartError::HostFault(BROKEN.into()),
            });
        } else if is_cancelled {
            return Err(StartError::Cancelled);
        }
        let attempt = LiveAttempt {
            report: launch.report(gpus),
            journal: Vec::new(),
            // The agent may be killed between making the directory and starting the executor.
            has_executor: self.survives_effect(),
            has_processes: false,
            kill: None,
            time_limit: launch.spec.time_limit,
            is_idle: launch.spec.is_idle,
        };
        assert!(self.live.insert(id, attempt).is_none(), "the attempt {id} is started twice");
        Ok(())
    }

    fn archive(&mut self, id: AttemptId) {
        let Some(attempt) = self.live.remove(&id) else { return };
        assert!(!attempt.has_processes, "{id} is archived while it has processes");
        if self.bug == Some(Bug::ArchiveIsNotKept) {
            self.agent.expired.push(id);
        } else {
            self.ended.insert(id, attempt.journal);
        }
    }

    fn journal_of(&self, id: AttemptId) -> &[Update] {
        let live = self.live.get(&id).map(|attempt| &attempt.journal);
        live.or(self.ended.get(&id)).map_or(&[], Vec::as_slice)
    }

    /// The master grants an attempt's GPUs again once it hears of its end, and never launches it
    /// again. So by then the attempt must have no processes, and its end must outlive the agent.
    fn check_end_may_be_sent(&self, id: AttemptId) {
        let is_stored = match self.live.get(&id) {
            Some(attempt) => {
                assert!(!attempt.has_processes, "the end of {id} is sent while it has processes");
                attempt.journal.last().is_some_and(|last| last.state.has_ended())
            }
            None => self.ended.contains_key(&id) || self.bug == Some(Bug::ArchiveIsNotKept),
        };
        assert!(is_stored, "the end of {id} is sent before it is stored");
    }
}

/// Starts an agent on the host, and has it recover as `agent/tasks/recovery.rs` does.
pub fn start_agent(shared: &SharedHost) -> StateMachine<SharedHost> {
    let mut host = shared.borrow_mut();
    host.live.retain(|_, attempt| attempt.has_executor || !attempt.journal.is_empty());
    host.agent = AgentMemory { linked: host.live.keys().copied().collect(), ..Default::default() };
    host.scan_claims();
    let mut machine = StateMachine::new(
        shared.clone(),
        host.info.clone(),
        Default::default(),
        host.cluster_id.clone(),
        host.ended.keys().copied().collect(),
    );
    let forgets_gpus = host.bug == Some(Bug::RecoveryForgetsGpus);
    let found: Vec<_> = host
        .live
        .values()
        .map(|attempt| (attempt.report.clone(), attempt.journal.clone(), attempt.has_executor))
        .collect();
    drop(host);
    for (mut report, journal, has_executor) in found {
        let id = report.id;
        if forgets_gpus {
            report.gpus.clear();
        }
        machine.recover(report, journal);
        if !has_executor {
            machine.on_executor_gone(id, None);
        }
    }
    machine
}

fn submit(host: &SharedHost, job: Job) {
    host.borrow_mut().agent.jobs.push(job);
}

impl Host for SharedHost {
    fn send(&mut self, message: AgentMessage) {
        let mut host = self.borrow_mut();
        if let AgentMessage::Update(update) = &message
            && update.state.has_ended()
        {
            host.check_end_may_be_sent(update.attempt);
        }
        if host.survives_effect() {
            host.agent.outbox.push(message);
        }
    }

    fn new_update_stamp(&mut self) -> (Uuid, Time) {
        (self.borrow_mut().new_uuid(), Time(0))
    }

    fn withheld_gpus(&mut self, unheld: &[String]) -> BusyGpus {
        let mut host = self.borrow_mut();
        if host.agent.seen_claims != host.foreign_claims {
            host.agent.jobs.push(Job::ScanClaims);
        }
        let claimed = unheld.iter().filter(|gpu| host.agent.seen_claims.contains(*gpu));
        claimed.map(|gpu| (gpu.clone(), Withheld::busy(""))).collect()
    }

    /// As with NVML, one sample answers all the requests that are made before it begins.
    fn request_gpu_sample(&mut self, scope: SampleScope) -> bool {
        let jobs = &mut self.borrow_mut().agent.jobs;
        match jobs.iter_mut().find(|job| matches!(job, Job::SampleGpus(_))) {
            Some(Job::SampleGpus(queued)) => queued.extend(scope),
            _ => jobs.push(Job::SampleGpus(scope)),
        }
        true
    }

    fn store_cluster_id(&mut self, cluster_id: &str) {
        submit(self, Job::StoreClusterId(cluster_id.to_owned()));
    }

    fn start(&mut self, launch: &Launch, gpus: &[String]) {
        submit(self, Job::Start(Box::new(launch.clone()), gpus.to_vec()));
    }

    fn cancel_start(&mut self, id: AttemptId) {
        self.borrow_mut().agent.cancelled_starts.insert(id);
    }

    fn kill(&mut self, id: AttemptId, kill: Kill) {
        let host = &mut *self.borrow_mut();
        if host.survives_effect()
            && host.agent.linked.contains(&id)
            && let Some(attempt) = host.live.get_mut(&id)
            && !(host.bug == Some(Bug::EarlyKillIsDropped) && attempt.journal.is_empty())
        {
            attempt.kill = Some(kill);
        }
    }

    fn set_time_limit(&mut self, id: AttemptId, limit: Duration) {
        let host = &mut *self.borrow_mut();
        assert!(
            host.info.capabilities.can_change_time_limits(),
            "an old agent is sent a time limit"
        );
        if host.survives_effect()
            && host.agent.linked.contains(&id)
            && let Some(attempt) = host.live.get_mut(&id)
        {
            attempt.time_limit = Some(limit);
        }
    }

    fn record_end(&mut self, update: &Update) {
        submit(self, Job::RecordEnd(update.clone()));
    }

    fn tear_down(&mut self, id: AttemptId) {
        submit(self, Job::TearDown(id));
    }

    fn archive(&mut self, last: &Update) {
        self.borrow_mut().agent.linked.remove(&last.attempt);
        submit(self, Job::Archive(last.attempt));
    }

    fn self_test(&mut self) {
        submit(self, Job::SelfTest);
    }

    fn recall(&mut self, id: AttemptId) {
        submit(self, Job::Recall(id));
    }
}
