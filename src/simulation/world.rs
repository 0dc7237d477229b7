//! A master, its agents, the network between them, and all that can happen to them.

use std::{collections::VecDeque, time::Duration};

use super::{
    Bug,
    host::{self, Shared},
    store::Store,
    workload,
};
use crate::{
    agent::state_machine::StateMachine,
    master::cluster::{AgentChange, Cluster},
    model::{AgentMessage, AttemptId, JobId, MasterMessage, Now, Target, User},
};

pub const AGENTS: usize = 2;

pub struct World {
    pub store: Store,
    pub master: Option<Cluster>,
    pub nodes: Vec<Node>,
    /// The jobs whose ids a client has been given, with their names.
    pub acknowledged: Vec<(JobId, String)>,
    /// Indexed by session. A stream keeps its order, and what is on it when it breaks is lost.
    links: Vec<Link>,
    random: fastrand::Rng,
    now: Now,
    bug: Option<Bug>,
    is_healing: bool,
}

pub struct Node {
    pub host: Shared,
    agent: Option<StateMachine<Shared>>,
    link: Option<usize>,
    is_partitioned: bool,
    /// All that it has ever sent and been sent that can be sent again.
    sent: Vec<AgentMessage>,
    received: Vec<MasterMessage>,
}

#[derive(Default)]
struct Link {
    node: usize,
    up: VecDeque<AgentMessage>,
    down: VecDeque<MasterMessage>,
    is_closed_by_master: bool,
}

/// Each step, and how often it is chosen.
type Step = (u32, fn(&mut World, usize));

const STEPS: [Step; 21] = [
    (150, World::master_hears),
    (150, World::agent_hears),
    (120, World::executor_advances),
    (120, World::agent_hears_executor),
    (60, World::teardown_ends),
    (60, World::agent_connects),
    (40, World::start_daemons),
    (25, World::time_passes),
    (22, World::submit),
    (15, World::repeat_message),
    (10, World::old_session_speaks),
    (8, World::link_breaks),
    (8, World::agent_crashes),
    (6, World::partition),
    (6, World::stranger_comes_or_goes),
    (5, World::kill),
    (4, World::executor_crashes),
    (3, |world, _| world.master_crashes()),
    (3, World::drain),
    (2, World::reboot),
    (1, World::remove),
];

impl World {
    pub fn new(seed: u64, bug: Option<Bug>) -> Self {
        let node = |n: usize| Node {
            host: host::State::new(format!("node{n}"), bug),
            agent: None,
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
            links: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            now: Now::default(),
            bug,
            is_healing: false,
        }
    }

    pub fn random_step(&mut self) {
        let mut pick = self.random.u32(..STEPS.iter().map(|step| step.0).sum::<u32>());
        let is_picked = |step: &&Step| pick.checked_sub(step.0).map(|left| pick = left).is_none();
        let (_, step) = STEPS.iter().find(is_picked).unwrap();
        let node = self.random.usize(..AGENTS);
        step(self, node);
    }

    /// Nothing more goes wrong, and all gets its turn until there is nothing left to do.
    pub fn heal(&mut self) {
        self.is_healing = true;
        for node in &mut self.nodes {
            node.is_partitioned = false;
            node.host.borrow_mut().strangers.clear();
        }
        for round in 0..1000 {
            for node in 0..AGENTS {
                STEPS[..7].iter().rev().for_each(|(_, step)| step(self, node));
                if round % 4 == 0 {
                    self.change_agent(node, AgentChange::Resume);
                    self.time_passes(node);
                }
                self.check();
            }
            let hosts_are_idle = self.nodes.iter().all(|node| node.host.borrow().live.is_empty());
            if hosts_are_idle && self.store.jobs.values().all(|job| job.status.state.has_ended()) {
                return;
            }
        }
        panic!("the cluster never comes to rest");
    }

    fn is_unlucky(&mut self, one_in: u32) -> bool {
        !self.is_healing && self.random.u32(..one_in) == 0
    }

    /// One batch, as the engine does it. Gives what `work` gave, if a client would be told.
    fn in_master<T>(&mut self, work: impl FnOnce(&mut Cluster) -> T) -> Option<T> {
        let master = self.master.as_mut()?;
        master.set_time(self.now);
        let (result, effects) = (work(master), master.settle());
        if !effects.changes.is_empty() && self.is_unlucky(40) {
            self.master_crashes();
            return (self.bug == Some(Bug::AnswerComesBeforeCommit)).then_some(result);
        }
        let has_written = !effects.changes.is_empty();
        self.store.commit(effects.changes);
        if has_written && self.is_unlucky(40) {
            self.master_crashes();
            return None;
        }
        for (session, message) in effects.messages {
            self.links[session as usize].down.push_back(message);
        }
        effects
            .closed
            .into_iter()
            .for_each(|session| self.links[session as usize].is_closed_by_master = true);
        Some(result)
    }

    fn in_agent(&mut self, n: usize, work: impl FnOnce(&mut StateMachine<Shared>)) {
        let dies_after = self.is_unlucky(25);
        let node = &mut self.nodes[n];
        let Some(agent) = &mut node.agent else { return };
        work(agent);
        let mut host = node.host.borrow_mut();
        for message in host.outbox.drain(..) {
            node.sent.extend(matches!(message, AgentMessage::Update(_)).then(|| message.clone()));
            node.link.into_iter().for_each(|link| self.links[link].up.push_back(message.clone()));
        }
        if host.fuse == Some(0) || dies_after {
            (node.agent, node.link) = (None, None);
        } else if agent.has_left() {
            host.info.id.push('+');
            (node.agent, node.link) = (None, None);
        }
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

    fn agent_connects(&mut self, n: usize) {
        let node = &mut self.nodes[n];
        if self.master.is_some()
            && node.agent.is_some()
            && node.link.is_none()
            && !node.is_partitioned
        {
            node.link = Some(self.links.len());
            self.links.push(Link { node: n, ..Link::default() });
            self.in_agent(n, StateMachine::connected);
        }
    }

    fn master_hears(&mut self, n: usize) {
        if let Some(link) = self.nodes[n].link {
            self.deliver_up(link);
        }
    }

    fn deliver_up(&mut self, session: usize) {
        let most = if self.is_healing { usize::MAX } else { self.random.usize(1..4) };
        let link = &mut self.links[session];
        if !link.is_closed_by_master && !self.nodes[link.node].is_partitioned && !link.up.is_empty()
        {
            let batch: Vec<AgentMessage> = link.up.drain(..most.min(link.up.len())).collect();
            self.in_master(|master| {
                batch.into_iter().for_each(|message| master.hear(session as u64, message))
            });
        }
    }

    /// What an agent sent before it dialled again arrives late, or the master sees that stream end.
    fn old_session_speaks(&mut self, n: usize) {
        let is_old = |&link: &usize| {
            self.links[link].node == n
                && !self.links[link].is_closed_by_master
                && Some(link) != self.nodes[n].link
        };
        let old: Vec<usize> = (0..self.links.len()).filter(is_old).collect();
        match self.random.choice(old) {
            Some(link) if self.links[link].up.is_empty() => {
                self.in_master(|m| m.disconnect(link as u64)).unwrap_or_default()
            }
            Some(link) => self.deliver_up(link),
            None => {}
        }
    }

    fn agent_hears(&mut self, n: usize) {
        for _ in 0..if self.is_healing { 100 } else { self.random.usize(1..4) } {
            let Some(link) = self.nodes[n].link.filter(|_| !self.nodes[n].is_partitioned) else {
                return;
            };
            match self.links[link].down.pop_front() {
                Some(message) => {
                    let is_order = !matches!(
                        message,
                        MasterMessage::Registered { .. }
                            | MasterMessage::Refused { .. }
                            | MasterMessage::Heartbeat
                    );
                    self.nodes[n].received.extend(is_order.then(|| message.clone()));
                    self.in_agent(n, |agent| agent.on_order(message));
                }
                None if self.links[link].is_closed_by_master => return self.link_breaks(n),
                None => return,
            }
        }
    }

    /// Any earlier message comes again, from this session or one long gone.
    fn repeat_message(&mut self, n: usize) {
        let node = &self.nodes[n];
        let Some(link) = node.link.map(|link| &mut self.links[link]) else { return };
        link.up.extend(self.random.choice(&node.sent).cloned());
        link.down.extend(self.random.choice(&node.received).cloned());
    }

    fn link_breaks(&mut self, n: usize) {
        if let Some(link) = self.nodes[n].link.take() {
            let arrives = self.random.usize(..=self.links[link].up.len());
            self.links[link].up.truncate(arrives);
            self.in_agent(n, StateMachine::disconnected);
        }
    }

    fn partition(&mut self, n: usize) {
        self.nodes[n].is_partitioned = self.random.u32(..3) == 0;
    }

    fn time_passes(&mut self, n: usize) {
        let elapsed = Duration::from_secs(if self.is_healing { 2 } else { self.random.u64(1..6) });
        self.now.wall = self.now.wall.plus(elapsed);
        self.now.monotonic = self.now.monotonic.plus(elapsed);
        self.in_master(|master| master.tick(elapsed));
        self.in_agent(n, StateMachine::tick);
        self.nodes[n]
            .link
            .into_iter()
            .for_each(|link| self.links[link].up.push_back(AgentMessage::Heartbeat));
    }

    fn some_attempt(&mut self, n: usize) -> Option<AttemptId> {
        self.random.choice(self.nodes[n].host.borrow().live.keys().copied())
    }

    fn executor_advances(&mut self, n: usize) {
        if let Some(id) = self.some_attempt(n) {
            self.nodes[n].host.borrow_mut().advance(id, self.random.u32(..4) > 0);
        }
    }

    /// Its processes are gone only once the agent has torn it down.
    fn executor_crashes(&mut self, n: usize) {
        if let Some(id) = self.some_attempt(n) {
            self.nodes[n].host.borrow_mut().live.get_mut(&id).unwrap().has_executor = false;
        }
    }

    fn agent_hears_executor(&mut self, n: usize) {
        let Some(id) = self.some_attempt(n) else { return };
        let host = self.nodes[n].host.clone();
        let (journal, has_executor) =
            host.borrow().live.get(&id).map(|a| (a.journal.clone(), a.has_executor)).unwrap();
        self.in_agent(n, |agent| {
            journal.into_iter().for_each(|update| agent.update(update));
            if !has_executor {
                agent.executor_gone(id, None);
            }
        });
    }

    fn teardown_ends(&mut self, n: usize) {
        let mut host = self.nodes[n].host.borrow_mut();
        let Some(attempt) = host.live.values_mut().find(|attempt| attempt.is_tearing_down) else {
            return;
        };
        (attempt.is_tearing_down, attempt.has_processes) = (false, false);
        let id = attempt.report.id;
        drop(host);
        self.in_agent(n, |agent| agent.torn_down(id));
    }

    fn stranger_comes_or_goes(&mut self, n: usize) {
        let mut host = self.nodes[n].host.borrow_mut();
        let gpu = self.random.choice(&host.info.gpus).unwrap().uuid.clone();
        let is_claimed = host
            .live
            .values()
            .any(|a| (a.has_executor || a.has_processes) && a.report.gpus.contains(&gpu));
        if !host.strangers.remove(&gpu) && !is_claimed {
            host.strangers.insert(gpu);
        }
    }

    fn submit(&mut self, _: usize) {
        let spec = workload::job(&mut self.random, &self.store);
        let answer =
            self.in_master(|master| (master.submit(User::root(), spec.clone(), None), spec.name));
        self.acknowledged.extend(answer);
    }

    fn kill(&mut self, _: usize) {
        let live =
            self.store.jobs.values().filter(|job| !job.status.state.has_ended()).map(|job| job.id);
        if let Some(job) = self.random.choice(live.collect::<Vec<_>>()) {
            let target = Target { job, index: self.random.bool().then_some(0) };
            self.in_master(|master| master.kill(target, None));
        }
    }

    fn change_agent(&mut self, n: usize, change: AgentChange) {
        self.in_master(|master| master.change_agent(&format!("node{n}"), change));
    }

    fn drain(&mut self, n: usize) {
        let change =
            if self.random.u32(..3) == 0 { AgentChange::Drain } else { AgentChange::Resume };
        self.change_agent(n, change);
    }

    fn remove(&mut self, n: usize) {
        self.change_agent(n, AgentChange::Remove);
    }

    fn master_crashes(&mut self) {
        self.master = None;
        for link in self.links.iter_mut().filter(|link| !link.is_closed_by_master) {
            link.is_closed_by_master = true;
            link.down.truncate(self.random.usize(..=link.down.len()));
        }
    }

    /// Now, or in the middle of whatever it does next.
    fn agent_crashes(&mut self, n: usize) {
        self.nodes[n].host.borrow_mut().fuse = Some(self.random.u32(..5));
        self.in_agent(n, |_| ());
    }

    fn reboot(&mut self, n: usize) {
        (self.nodes[n].agent, self.nodes[n].link) = (None, None);
        self.nodes[n].host.borrow_mut().reboot();
    }
}
