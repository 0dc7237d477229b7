//! A simulated host: what outlives its agent. It has no claims of its own agent's, so that the
//! ledger alone must keep a GPU from being granted twice.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use uuid::Uuid;

use super::Bug;
use crate::{
    agent::state_machine::{Host, StartError, StateMachine},
    model::{
        AgentInfo, AgentMessage, AttemptId, AttemptReport, BusyGpus, Gpu, Kill, Launch, Outcome,
        Reason, TaskState, Time, Update, Withheld,
    },
};

pub type Shared = Rc<RefCell<State>>;

pub struct State {
    pub info: AgentInfo,
    pub live: BTreeMap<AttemptId, Attempt>,
    pub ended: BTreeMap<AttemptId, Vec<Update>>,
    /// Every attempt that has had a process, and how that ended, if it has.
    pub truth: BTreeMap<AttemptId, Option<Update>>,
    /// GPUs that another agent on this host has granted.
    pub strangers: BTreeSet<String>,
    pub outbox: Vec<AgentMessage>,
    /// After how many more effects the agent is killed. At 0 it is dead, and does nothing more.
    pub fuse: Option<u32>,
    cluster_id: Option<String>,
    last_uuid: u128,
    bug: Option<Bug>,
}

pub struct Attempt {
    pub report: AttemptReport,
    pub journal: Vec<Update>,
    pub has_executor: bool,
    pub has_processes: bool,
    pub is_tearing_down: bool,
    kill: Option<Kill>,
}

impl State {
    pub fn new(name: String, bug: Option<Bug>) -> Shared {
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
            truth: BTreeMap::new(),
            strangers: BTreeSet::new(),
            outbox: Vec::new(),
            fuse: None,
            cluster_id: None,
            last_uuid: 0,
            bug,
        }))
    }

    fn survives(&mut self) -> bool {
        self.fuse = self.fuse.map(|left| left.saturating_sub(1));
        self.fuse != Some(0)
    }

    fn new_uuid(&mut self) -> Uuid {
        self.last_uuid += 1;
        Uuid::from_u128(self.last_uuid)
    }

    pub fn reboot(&mut self) {
        self.info.boot_id.push('+');
        self.strangers.clear();
        let live = std::mem::take(&mut self.live);
        // What was not synced is lost.
        self.ended = live.into_keys().map(|id| (id, Vec::new())).collect();
    }

    /// Moves an executor one step on.
    pub fn advance(&mut self, id: AttemptId, succeeds: bool) {
        let uuid = self.new_uuid();
        let attempt = self.live.get_mut(&id).unwrap();
        let (state, reason) =
            match (attempt.journal.last().map(|update| update.state), attempt.kill) {
                _ if !attempt.has_executor => return,
                (None, _) => (TaskState::Starting, None),
                (Some(TaskState::Starting), None) => (TaskState::Running, None),
                (Some(TaskState::Running), Some(kill)) => (TaskState::Killing, Some(kill.reason)),
                (Some(TaskState::Starting | TaskState::Killing), Some(kill)) => {
                    (TaskState::Killed, Some(kill.reason))
                }
                (Some(TaskState::Running), None) if succeeds => (TaskState::Finished, None),
                (Some(TaskState::Running), None) => (TaskState::Failed, Some(Reason::ExitCode)),
                _ => return attempt.has_executor = false,
            };
        let outcome = Outcome { reason, ..Outcome::default() };
        let update = Update {
            uuid,
            attempt: id,
            state,
            time: Time(0),
            outcome,
            gpus: attempt.report.gpus.clone(),
            usage: None,
        };
        attempt.has_processes = !state.has_ended();
        if state == TaskState::Starting {
            assert!(self.truth.insert(id, None).is_none(), "the attempt {id} is started twice");
        } else if state.has_ended() {
            self.truth.insert(id, Some(update.clone()));
        }
        attempt.journal.push(update);
    }
}

/// Starts an agent as `agent::recovery` does.
pub fn start_agent(host: &Shared) -> StateMachine<Shared> {
    let mut state = host.borrow_mut();
    (state.fuse, state.outbox) = (None, Vec::new());
    state.live.retain(|_, attempt| attempt.has_executor || !attempt.journal.is_empty());
    state.live.values_mut().for_each(|attempt| attempt.is_tearing_down = false);
    let mut machine = StateMachine::new(
        host.clone(),
        state.info.clone(),
        Default::default(),
        state.cluster_id.clone(),
    );
    let forgets = state.bug == Some(Bug::RecoveryForgetsGpus);
    let found: Vec<_> = state
        .live
        .values()
        .map(|a| (a.report.clone(), a.journal.clone(), a.has_executor))
        .collect();
    drop(state);
    for (mut report, journal, has_executor) in found {
        let id = report.id;
        report.gpus.retain(|_| !forgets);
        machine.recover(report, journal);
        if !has_executor {
            machine.executor_gone(id, None);
        }
    }
    machine
}

/// Does `effect` unless the agent has been killed by now.
fn unless_dead(host: &Shared, effect: impl FnOnce(&mut State)) {
    let mut state = host.borrow_mut();
    if state.survives() {
        effect(&mut state);
    }
}

impl Host for Shared {
    fn send(&mut self, message: AgentMessage) {
        unless_dead(self, |state| state.outbox.push(message));
    }

    fn stamp(&mut self) -> (Uuid, Time) {
        (self.borrow_mut().new_uuid(), Time(0))
    }

    fn remember_cluster(&mut self, cluster_id: &str) {
        unless_dead(self, |state| state.cluster_id = Some(cluster_id.into()));
    }

    fn has_just_looked(&mut self) -> bool {
        true
    }

    fn withheld(&mut self, gpus: &[String]) -> BusyGpus {
        let state = self.borrow();
        gpus.iter()
            .filter(|gpu| state.strangers.contains(*gpu))
            .map(|gpu| (gpu.clone(), Withheld::busy("")))
            .collect()
    }

    fn start(&mut self, launch: &Launch, gpus: &[String]) -> Result<(), StartError> {
        if !self.withheld(gpus).is_empty() {
            return Err(StartError::GpuTaken);
        } else if launch.id.0.as_u128().is_multiple_of(23) {
            return Err(StartError::Failed("bad luck".into()));
        }
        unless_dead(self, |state| {
            let attempt = Attempt {
                report: launch.report(gpus.to_vec()),
                journal: Vec::new(),
                has_executor: state.survives(),
                has_processes: false,
                is_tearing_down: false,
                kill: None,
            };
            assert!(
                state.live.insert(launch.id, attempt).is_none(),
                "{} is started twice",
                launch.id
            );
        });
        Ok(())
    }

    fn kill(&mut self, id: AttemptId, kill: Kill) {
        unless_dead(self, |state| {
            state.live.get_mut(&id).into_iter().for_each(|a| a.kill = Some(kill))
        });
    }

    fn record(&mut self, update: &Update) {
        unless_dead(self, |state| match state.live.get_mut(&update.attempt) {
            Some(attempt) => attempt.journal.push(update.clone()),
            None => state.ended.entry(update.attempt).or_default().push(update.clone()),
        });
    }

    fn tear_down(&mut self, id: AttemptId) {
        unless_dead(self, |state| state.live.get_mut(&id).unwrap().is_tearing_down = true);
    }

    fn archive(&mut self, last: &Update) {
        unless_dead(self, |state| {
            if let Some(attempt) = state.live.remove(&last.attempt) {
                assert!(
                    !attempt.has_processes,
                    "{} is archived while it has processes",
                    last.attempt
                );
                if state.bug != Some(Bug::ArchiveIsNotKept) {
                    state.ended.insert(last.attempt, attempt.journal);
                }
            }
        });
    }

    fn recall(&mut self, id: AttemptId) -> Option<Vec<Update>> {
        self.borrow().ended.get(&id).cloned()
    }
}
