//! A master, its agents and the network between them, and the list of all that can happen to them.

use std::collections::{BTreeSet, VecDeque};

use super::{
    bug::Bug,
    host::{self, SharedHost, SimulatedHost},
    store::Store,
    workload::{self, AGENTS},
};
use crate::{
    agent::state_machine::StateMachine,
    master::cluster::{AgentChange, Cluster},
    model::{AgentMessage, Capabilities, JobId, MasterMessage, Now, Time},
};

/// An agent crashes after one in this many of the events that it handles.
const AGENT_CRASH_ODDS: u32 = 50;

/// Far enough from 1970 that no step of the wall clock passes it.
const START_TIME: Time = Time(1_800_000_000_000);

pub struct World {
    pub store: Store,
    pub master: Option<Cluster>,
    pub nodes: Vec<Node>,
    /// The jobs whose ids a client has been given, with their names.
    pub acknowledged: Vec<(JobId, String)>,
    /// The cases that a check has met, and that no event names.
    pub cases_checked: BTreeSet<&'static str>,
    /// Indexed by session. A stream keeps its order, and what is on it when it breaks is lost.
    pub links: Vec<Link>,
    pub random: fastrand::Rng,
    pub now: Now,
    pub bug: Option<Bug>,
    /// Set for the end of a run, in which nothing fails any more.
    pub is_healing: bool,
    /// In such a run most tasks go on until they are stopped, so that jobs compete for room.
    pub has_long_tasks: bool,
}

pub struct Node {
    pub host: SharedHost,
    /// `None` while the agent is down.
    pub agent: Option<StateMachine<SharedHost>>,
    /// The images whose fetch has ever ended here.
    pub fetched: BTreeSet<String>,
    /// The index of its current link.
    pub link: Option<usize>,
    pub is_partitioned: bool,
    /// The updates that it has ever sent and the orders that it has received, for `repeat_message`.
    pub sent: Vec<AgentMessage>,
    pub received: Vec<MasterMessage>,
}

#[derive(Default)]
pub struct Link {
    pub node: usize,
    pub to_master: VecDeque<AgentMessage>,
    pub to_agent: VecDeque<MasterMessage>,
    pub is_closed_by_master: bool,
}

/// A step's weight in the random choice, and its function. That is given the index of a node.
type Step = (u32, fn(&mut World, usize));

/// How many of `STEPS`, from the first, are the normal work of a cluster and not failures or input.
const PROGRESS_STEPS: usize = 8;

const STEPS: &[Step] = &[
    (150, World::master_receives),
    (150, World::agent_receives),
    (120, World::executor_advances),
    (120, World::agent_receives_updates),
    (260, World::agent_jobs_advance),
    (30, World::fetch_advances),
    (60, World::agent_connects),
    (40, World::start_daemons),
    (25, World::time_passes),
    (30, World::agent_samples),
    (22, World::submit),
    (20, World::change_job),
    (15, World::repeat_message),
    (10, World::old_session_delivers),
    (8, World::link_breaks),
    (8, World::agent_crashes),
    (6, World::partition),
    (6, World::foreign_claim_changes),
    (5, World::kill),
    (4, World::executor_crashes),
    (3, |world, _| world.master_crashes()),
    (4, World::host_breaks_or_recovers),
    (3, World::drain),
    (5, World::reserve_or_delete),
    (3, World::estimate),
    (3, World::wall_clock_steps),
    (2, World::reboot),
    (1, World::remove),
];

impl World {
    pub fn new(seed: u64, bug: Option<Bug>) -> Self {
        // In every fourth run, one agent is of the first release.
        let capabilities = |n: usize| match n == 1 && seed.is_multiple_of(4) {
            true => Capabilities::default(),
            false => Capabilities::current(Default::default()),
        };
        let node = |n: usize| Node {
            host: SimulatedHost::new_shared(format!("node{n}"), capabilities(n), bug),
            agent: None,
            fetched: BTreeSet::new(),
            link: None,
            is_partitioned: false,
            sent: Vec::new(),
            received: Vec::new(),
        };
        Self {
            store: Store::new(),
            master: None,
            nodes: (0..AGENTS).map(node).collect(),
            acknowledged: Vec::new(),
            cases_checked: BTreeSet::new(),
            links: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            now: Now { wall: START_TIME, ..Now::default() },
            bug,
            is_healing: false,
            has_long_tasks: seed.is_multiple_of(3),
        }
    }

    pub fn random_step(&mut self) {
        let mut pick = self.random.u32(..STEPS.iter().map(|(weight, _)| weight).sum::<u32>());
        let node = self.random.usize(..AGENTS);
        for (weight, step) in STEPS {
            if pick < *weight {
                return step(self, node);
            }
            pick -= weight;
        }
    }

    /// Stops all failures, and runs the cluster until every job has ended.
    pub fn heal(&mut self) {
        self.is_healing = true;
        for node in &mut self.nodes {
            node.is_partitioned = false;
            let mut host = node.host.borrow_mut();
            host.foreign_claims.clear();
            host.is_broken = false;
            host.lacks_directory = false;
        }
        for round in 0..1000 {
            for node in 0..AGENTS {
                for (_, step) in STEPS[..PROGRESS_STEPS].iter().rev() {
                    step(self, node);
                }
                if round % 4 == 0 {
                    self.change_agent(node, AgentChange::Resume);
                    self.time_passes(node);
                    self.let_all_jobs_begin();
                    self.end_reservations();
                }
                self.check();
            }
            let hosts_are_idle = self.nodes.iter().all(|node| node.host.borrow().live.is_empty());
            if hosts_are_idle && self.store.jobs.values().all(|job| job.status.state.has_ended()) {
                return;
            }
        }
        let waiting = self
            .master
            .as_ref()
            .map(|master| master.explain(&self.live_jobs().into_iter().collect()));
        panic!("the cluster never comes to rest: {waiting:?}");
    }

    /// True one time in `one_in`, and never while healing.
    pub(super) fn fails(&mut self, one_in: u32) -> bool {
        !self.is_healing && self.random.u32(..one_in) == 0
    }

    /// How many messages or jobs one step takes at most.
    pub(super) fn batch_size(&mut self) -> usize {
        if self.is_healing { 100 } else { self.random.usize(1..4) }
    }

    /// Runs `work` as one batch of the master's engine, which may crash before or after its commit.
    /// Returns the result of `work`, unless a crash would keep that from the client.
    pub fn in_master<T>(&mut self, work: impl FnOnce(&mut Cluster) -> T) -> Option<T> {
        let master = self.master.as_mut()?;
        master.set_time(self.now);
        let result = work(master);
        let effects = master.finish_batch();
        if !effects.changes.is_empty() && self.fails(40) {
            self.master_crashes();
            return (self.bug == Some(Bug::AnswerComesBeforeCommit)).then_some(result);
        }
        let has_written = !effects.changes.is_empty();
        self.check_failures(&effects);
        self.check_reservations(&effects);
        self.check_victims(&effects);
        self.check_images_come_first(&effects);
        self.store.commit(effects.changes);
        if has_written && self.fails(40) {
            self.master_crashes();
            return None;
        }
        let is_registration =
            effects.messages.iter().any(|(_, m)| matches!(m, MasterMessage::Registered { .. }));
        for (session, message) in effects.messages {
            if self.bug == Some(Bug::TimeLimitIsNotRepeated)
                && is_registration
                && matches!(message, MasterMessage::SetTimeLimit(..))
            {
                continue;
            }
            self.links[session as usize].to_agent.push_back(message);
        }
        for session in effects.closed {
            self.links[session as usize].is_closed_by_master = true;
        }
        Some(result)
    }

    /// Runs `work` on the node's agent, if that is running, and sends its messages. It may then crash.
    pub(super) fn in_agent(&mut self, n: usize, work: impl FnOnce(&mut StateMachine<SharedHost>)) {
        let dies_after = self.fails(AGENT_CRASH_ODDS);
        let node = &mut self.nodes[n];
        let Some(agent) = &mut node.agent else { return };
        work(agent);
        let mut host = node.host.borrow_mut();
        for message in host.agent.outbox.drain(..) {
            if matches!(message, AgentMessage::Update(_)) {
                node.sent.push(message.clone());
            }
            if let Some(link) = node.link {
                self.links[link].to_master.push_back(message);
            }
        }
        let has_crashed = host.is_agent_killed() || dies_after;
        if has_crashed || agent.has_left() {
            if !has_crashed {
                // A removed agent deletes its identity, so the next one joins as a new agent.
                host.info.id.push('+');
            }
            node.agent = None;
            node.link = None;
        }
    }

    pub(super) fn node_of_session(&self, session: u64) -> &Node {
        &self.nodes[self.links[session as usize].node]
    }

    fn start_daemons(&mut self, n: usize) {
        if self.master.is_none() {
            self.store.head.epoch += 1;
            self.master = Some(Cluster::restore(
                self.store.load(),
                workload::settings(),
                self.now,
                self.random.u128(..),
            ));
        }
        if self.nodes[n].agent.is_none() {
            self.nodes[n].agent = Some(host::start_agent(&self.nodes[n].host));
        }
    }

    pub fn live_jobs(&self) -> Vec<JobId> {
        self.store
            .jobs
            .values()
            .filter(|job| !job.status.state.has_ended())
            .map(|job| job.id)
            .collect()
    }

    /// Whether the node's agent is registered, and has had all that the master has sent it.
    pub fn is_up_to_date(&self, node: &Node) -> bool {
        let link = node.link.map(|link| &self.links[link]);
        link.is_some_and(|link| !link.is_closed_by_master && link.to_agent.is_empty())
            && node.agent.as_ref().is_some_and(StateMachine::is_registered)
    }

    fn master_crashes(&mut self) {
        self.master = None;
        for link in self.links.iter_mut().filter(|link| !link.is_closed_by_master) {
            link.is_closed_by_master = true;
            link.to_agent.truncate(self.random.usize(..=link.to_agent.len()));
        }
    }
}
