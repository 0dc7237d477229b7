//! The agent's decisions, with no I/O of their own: what to start, what to tell the master, and
//! when a GPU is free. Everything else is asked of a [`Host`], which a simulation can stand in for.

mod faults;
mod ledger;
mod orders;

use std::collections::{BTreeMap, VecDeque};

use uuid::Uuid;

use self::ledger::Ledger;
use crate::gpu::Topology;
use crate::model::{
    AgentInfo, AgentMessage, AttemptId, AttemptReport, BusyGpus, Kill, Launch, Outcome, Reason,
    Registration, TaskState, Term, Time, Update,
};

/// The agent may be killed between any two of these calls, and within one.
pub trait Host {
    fn send(&mut self, message: AgentMessage);
    fn stamp(&mut self) -> (Uuid, Time);
    fn remember_cluster(&mut self, cluster_id: &str);
    /// The GPUs that cannot be granted, or shared further. No attempt of ours holds `unheld`.
    fn withheld(&mut self, unheld: &[String]) -> BusyGpus;
    /// Whether `withheld` was up to date just now. If not, [`StateMachine::tick`] is called once it is.
    fn has_just_looked(&mut self) -> bool;
    /// Records the attempt, claims its GPUs and starts its executor. On error, nothing is left.
    fn start(&mut self, launch: &Launch, gpus: &[String]) -> Result<(), StartError>;
    fn kill(&mut self, attempt: AttemptId, kill: Kill);
    /// Stores a last update that no executor wrote.
    fn record(&mut self, update: &Update);
    /// Empties the attempt's cgroups and drops its claims, and then calls [`StateMachine::torn_down`].
    fn tear_down(&mut self, attempt: AttemptId);
    /// Lets the executor go, and keeps the attempt's updates and output for later.
    fn archive(&mut self, last: &Update);
    /// The updates of an archived attempt.
    fn recall(&mut self, attempt: AttemptId) -> Option<Vec<Update>>;
}

pub enum StartError {
    /// Something else on the host has claimed one of the GPUs.
    GpuTaken,
    Failed(String),
}

pub struct StateMachine<H> {
    pub host: H,
    info: AgentInfo,
    cluster_id: Option<String>,
    /// Set while registered.
    term: Option<Term>,
    ledger: Ledger,
    attempts: BTreeMap<AttemptId, Attempt>,
    /// Launches that wait for GPUs, oldest first.
    waiting: VecDeque<Launch>,
    is_leaving: bool,
}

struct Attempt {
    report: AttemptReport,
    updates: Vec<Update>,
    /// How many of them this session has carried.
    sent: usize,
    /// It has no processes and holds no GPUs.
    is_clear: bool,
    /// An error that it has caused on a GPU.
    note: Option<String>,
    /// Why one of its GPUs is quarantined.
    fault: Option<String>,
}

impl Attempt {
    fn new(report: AttemptReport) -> Self {
        Self { report, updates: Vec::new(), sent: 0, is_clear: false, note: None, fault: None }
    }

    fn last_update(&self) -> Option<&Update> {
        self.updates.last().filter(|update| update.state.has_ended())
    }
}

impl<H: Host> StateMachine<H> {
    pub fn new(host: H, info: AgentInfo, topology: Topology, cluster_id: Option<String>) -> Self {
        let (mut ledger, attempts, waiting) = (Ledger::default(), BTreeMap::new(), VecDeque::new());
        ledger.manage(info.gpus.clone(), topology);
        Self { host, info, cluster_id, term: None, ledger, attempts, waiting, is_leaving: false }
    }

    /// Says whether that is a change, for which the agent must register again.
    pub fn set_info(&mut self, info: AgentInfo, topology: Topology) -> bool {
        self.ledger.manage(info.gpus.clone(), topology);
        std::mem::replace(&mut self.info, info) != self.info
    }

    pub fn is_registered(&self) -> bool {
        self.term.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.attempts.is_empty() && self.waiting.is_empty()
    }

    pub fn info(&self) -> &AgentInfo {
        &self.info
    }

    /// Takes back an attempt of an earlier agent, with its GPUs. Comes before `connected`.
    pub fn recover(&mut self, report: AttemptReport, updates: Vec<Update>) {
        self.track(report);
        updates.into_iter().for_each(|update| self.update(update));
    }

    pub fn connected(&mut self) {
        self.term = None;
        self.survey_gpus();
        let started = self.attempts.values().map(|attempt| AttemptReport {
            ended: attempt.last_update().is_some(),
            ..attempt.report.clone()
        });
        let waiting = self.waiting.iter().map(|launch| launch.report(Vec::new()));
        self.host.send(AgentMessage::Register(Box::new(Registration {
            info: self.info.clone(),
            cluster_id: self.cluster_id.clone(),
            busy_gpus: self.ledger.busy().clone(),
            master_address: None,
            attempts: started.chain(waiting).collect(),
        })));
    }

    pub fn disconnected(&mut self) {
        self.term = None;
    }

    /// From an executor or its journal. Repeats are ignored.
    pub fn update(&mut self, update: Update) {
        let id = update.attempt;
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        if attempt.updates.last().is_none_or(|last| update.state.is_after(last.state)) {
            let has_ended = update.state.has_ended();
            attempt.updates.push(update);
            if has_ended {
                self.host.tear_down(id);
            }
            self.forward(id);
        }
    }

    /// To be called after the updates in its journal. `detail` is whatever else is known.
    pub fn executor_gone(&mut self, id: AttemptId, detail: Option<&str>) {
        let Some(attempt) = self.attempts.get(&id).filter(|a| a.last_update().is_none()) else {
            return;
        };
        let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
        let outcome = Outcome::because(Reason::ExecutorLost, format!("its executor died{detail}"));
        let gpus = attempt.report.gpus.clone();
        let update = Update { gpus, ..self.make_update(id, TaskState::Failed, outcome) };
        self.host.record(&update);
        self.update(update);
    }

    pub fn torn_down(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        attempt.is_clear = true;
        self.ledger.release(id);
        self.forward(id);
        self.start_waiting();
    }

    /// Called at any news of the GPUs, and every second or so: nothing tells us when a claim ends.
    pub fn tick(&mut self) {
        self.survey_gpus();
        self.start_waiting();
    }

    /// Ends every task and starts no other. No master is told.
    pub fn leave(&mut self, kill: Kill) {
        self.is_leaving = true;
        self.term = None;
        self.waiting.clear();
        for id in self.attempts.keys().copied().collect::<Vec<_>>() {
            self.host.kill(id, kill);
            self.forward(id);
        }
    }

    pub fn has_left(&self) -> bool {
        self.is_leaving && self.attempts.is_empty()
    }

    fn track(&mut self, report: AttemptReport) {
        self.ledger.grant(&report);
        self.attempts.insert(report.id, Attempt::new(report));
    }

    /// The last update is held back until the GPUs are free, since the master will grant them.
    fn forward(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        if self.term.is_some() {
            let ready = |update: &&Update| attempt.is_clear || !update.state.has_ended();
            for update in attempt.updates[attempt.sent..].iter().filter(ready) {
                self.host.send(AgentMessage::Update(attempt.explained(update.clone())));
                attempt.sent += 1;
            }
        } else if self.is_leaving {
            self.archive(id);
        }
    }

    fn archive(&mut self, id: AttemptId) {
        let cleared = self.attempts.get(&id).filter(|attempt| attempt.is_clear);
        if let Some(last) = cleared.and_then(Attempt::last_update) {
            self.host.archive(last);
            self.attempts.remove(&id);
        }
    }

    fn make_update(&mut self, attempt: AttemptId, state: TaskState, outcome: Outcome) -> Update {
        let (uuid, time) = self.host.stamp();
        Update { uuid, attempt, state, time, outcome, gpus: Vec::new(), usage: None }
    }

    /// Says whether anything has changed.
    fn survey_gpus(&mut self) -> bool {
        let busy = self.host.withheld(&self.ledger.unheld());
        let has_changed = self.ledger.set_busy(busy);
        if has_changed && self.term.is_some() {
            self.host.send(AgentMessage::BusyGpus(self.ledger.busy().clone()));
        }
        self.end_faulted();
        has_changed
    }
}
