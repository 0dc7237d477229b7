//! A master, its agents and the network between them, with a function for each thing that can happen.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use super::{
    bug::Bug,
    host::{self, SharedHost, SimulatedHost},
    job_changes::JobChange,
    store::Store,
    workload::{self, AGENTS},
};
use crate::{
    agent::state_machine::StateMachine,
    master::cluster::{AgentChange, Cluster},
    model::{
        AgentMessage, AttemptId, Capabilities, Job, JobId, JobUpdate, MasterMessage, Now, Target,
        TaskState, Time, User,
    },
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
    links: Vec<Link>,
    pub random: fastrand::Rng,
    pub now: Now,
    bug: Option<Bug>,
    /// Set for the end of a run, in which nothing fails any more.
    is_healing: bool,
    /// In such a run most tasks go on until they are stopped, so that jobs compete for room.
    has_long_tasks: bool,
}

pub struct Node {
    pub host: SharedHost,
    /// `None` while the agent is down.
    pub agent: Option<StateMachine<SharedHost>>,
    /// The images whose fetch has ever ended here.
    pub fetched: BTreeSet<String>,
    /// The index of its current link.
    link: Option<usize>,
    is_partitioned: bool,
    /// The updates that it has ever sent and the orders that it has received, for `repeat_message`.
    sent: Vec<AgentMessage>,
    received: Vec<MasterMessage>,
}

#[derive(Default)]
struct Link {
    node: usize,
    to_master: VecDeque<AgentMessage>,
    to_agent: VecDeque<MasterMessage>,
    is_closed_by_master: bool,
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
    fn fails(&mut self, one_in: u32) -> bool {
        !self.is_healing && self.random.u32(..one_in) == 0
    }

    /// How many messages or jobs one step takes at most.
    fn batch_size(&mut self) -> usize {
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

    fn agent_connects(&mut self, n: usize) {
        let node = &mut self.nodes[n];
        if self.master.is_some()
            && node.agent.is_some()
            && node.link.is_none()
            && !node.is_partitioned
        {
            node.link = Some(self.links.len());
            self.links.push(Link { node: n, ..Link::default() });
            self.in_agent(n, StateMachine::on_connected);
        }
    }

    fn master_receives(&mut self, n: usize) {
        if let Some(link) = self.nodes[n].link {
            self.deliver_to_master(link);
        }
    }

    fn deliver_to_master(&mut self, session: usize) {
        let most = self.batch_size();
        let link = &mut self.links[session];
        if !link.is_closed_by_master
            && !self.nodes[link.node].is_partitioned
            && !link.to_master.is_empty()
        {
            let batch: Vec<AgentMessage> =
                link.to_master.drain(..most.min(link.to_master.len())).collect();
            self.in_master(|master| {
                batch
                    .into_iter()
                    .for_each(|message| master.on_agent_message(session as u64, message))
            });
        }
    }

    /// What an agent sent before it dialled again arrives late, or the master sees that stream end.
    fn old_session_delivers(&mut self, n: usize) {
        let is_old = |&link: &usize| {
            self.links[link].node == n
                && !self.links[link].is_closed_by_master
                && Some(link) != self.nodes[n].link
        };
        let old: Vec<usize> = (0..self.links.len()).filter(is_old).collect();
        match self.random.choice(old) {
            Some(link) if self.links[link].to_master.is_empty() => {
                self.in_master(|m| m.disconnect(link as u64)).unwrap_or_default()
            }
            Some(link) => self.deliver_to_master(link),
            None => {}
        }
    }

    fn agent_receives(&mut self, n: usize) {
        for _ in 0..self.batch_size() {
            let Some(link) = self.nodes[n].link.filter(|_| !self.nodes[n].is_partitioned) else {
                return;
            };
            match self.links[link].to_agent.pop_front() {
                Some(message) => {
                    let is_order = !matches!(
                        message,
                        MasterMessage::Registered { .. }
                            | MasterMessage::Refused { .. }
                            | MasterMessage::Heartbeat
                            // The last one counts, so these rely on the order of their stream.
| MasterMessage::FetchImage(_) | MasterMessage::CancelFetch(_)
                            | MasterMessage::SetTimeLimit(..)
                    );
                    let node = &mut self.nodes[n];
                    if is_order {
                        node.received.push(message.clone());
                    }
                    if let MasterMessage::Kill(id, _) = &message
                        && node.agent.as_ref().is_some_and(StateMachine::is_registered)
                    {
                        node.host.borrow_mut().agent.ordered_kills.insert(*id);
                    }
                    self.on_fetch_order(n, &message);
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
        link.to_master.extend(self.random.choice(&node.sent).cloned());
        link.to_agent.extend(self.random.choice(&node.received).cloned());
    }

    fn link_breaks(&mut self, n: usize) {
        if let Some(link) = self.nodes[n].link.take() {
            let arrives = self.random.usize(..=self.links[link].to_master.len());
            self.links[link].to_master.truncate(arrives);
            self.in_agent(n, StateMachine::on_disconnected);
        }
    }

    fn partition(&mut self, n: usize) {
        self.nodes[n].is_partitioned = self.random.u32(..3) == 0;
    }

    fn time_passes(&mut self, n: usize) {
        let elapsed = Duration::from_secs(if self.is_healing { 2 } else { self.random.u64(1..6) });
        self.now.wall = self.now.wall.plus(elapsed);
        self.now.monotonic = self.now.monotonic.plus(elapsed);
        let now = self.now.wall;
        self.in_master(|master| {
            master.tick(elapsed);
            master.expire_environments(now);
        });
        self.in_agent(n, StateMachine::on_tick);
        if let Some(link) = self.nodes[n].link {
            self.links[link].to_master.push_back(AgentMessage::Heartbeat);
        }
    }

    /// A few moments pass, and after each the master gets a sample.
    fn agent_samples(&mut self, n: usize) {
        for _ in 0..self.random.u32(1..5) {
            let Some(link) = self.nodes[n].link else { return };
            let elapsed = Duration::from_millis(100);
            self.now = Now {
                wall: self.now.wall.plus(elapsed),
                monotonic: self.now.monotonic.plus(elapsed),
            };
            let samples =
                workload::samples(&mut self.random, &self.nodes[n].host.borrow().info.gpus);
            self.links[link].to_master.push_back(AgentMessage::Samples(samples));
            self.deliver_to_master(link);
        }
    }

    /// The wall clock jumps by up to two days, either way. No timer may fire for that. One that the
    /// jump has put off would keep the cluster from coming to rest in `heal`.
    fn wall_clock_steps(&mut self, _: usize) {
        const TWO_DAYS_MS: i64 = 2 * 86_400_000;
        // This fires the timers that were due before the jump.
        self.in_master(|master| master.tick(Duration::ZERO));
        let step = self.random.i64(-TWO_DAYS_MS..TWO_DAYS_MS);
        self.now.wall.0 += step;
        if self.bug == Some(Bug::TimersFollowWallClock) {
            self.now.monotonic.0 += step;
        }
        // A `--begin` is a time of day, and rightly follows the wall clock.
        let is_due = |job: &&Job| job.status.begin.is_some_and(|begin| begin <= self.now.wall);
        // So do reservations.
        if self.store.jobs.values().filter(is_due).any(|job| !job.status.state.has_ended())
            || !self.store.reservations.is_empty()
        {
            return;
        }
        let last_event = self.store.head.last_seq;
        self.in_master(|master| master.tick(Duration::ZERO));
        let events = self.store.head.last_seq - last_event;
        assert!(events == 0, "a step of the wall clock has fired a timer: {events} events");
    }

    fn random_attempt(&mut self, n: usize) -> Option<AttemptId> {
        self.random.choice(self.nodes[n].host.borrow().live.keys().copied())
    }

    fn executor_advances(&mut self, n: usize) {
        if let Some(id) = self.random_attempt(n) {
            let attempt_runs = |host: &SimulatedHost| {
                host.live[&id].kill.is_none()
                    && host.live[&id]
                        .journal
                        .last()
                        .is_some_and(|last| last.state == TaskState::Running)
            };
            if self.has_long_tasks
                && attempt_runs(&self.nodes[n].host.borrow())
                && !self.is_healing
                && self.random.u32(..30) > 0
            {
                return;
            }
            self.nodes[n].host.borrow_mut().advance_executor(id, self.random.u32(..4) > 0);
        }
    }

    /// The attempt's processes live on until the agent has torn it down.
    fn executor_crashes(&mut self, n: usize) {
        if let Some(id) = self.random_attempt(n) {
            self.nodes[n].host.borrow_mut().live.get_mut(&id).unwrap().has_executor = false;
        }
    }

    fn agent_receives_updates(&mut self, n: usize) {
        let Some(id) = self.random_attempt(n) else { return };
        let host = self.nodes[n].host.borrow();
        if !host.agent.linked.contains(&id) {
            return;
        }
        let journal = host.live[&id].journal.clone();
        let has_executor = host.live[&id].has_executor;
        drop(host);
        self.in_agent(n, |agent| {
            for update in journal {
                agent.on_update(update);
            }
            if !has_executor {
                agent.on_executor_gone(id, None);
            }
        });
    }

    /// Runs some of the agent's jobs, and delivers some of their completions. Both are chosen at
    /// random, so any can be late and any can pass another.
    fn agent_jobs_advance(&mut self, n: usize) {
        let host = self.nodes[n].host.clone();
        for _ in 0..2 * self.batch_size() {
            if self.nodes[n].agent.is_none() {
                return;
            }
            let jobs = host.borrow().agent.jobs.len();
            let completions = host.borrow().agent.completions.len();
            let Some(pick) = self.random.choice(0..jobs + completions) else { return };
            if pick < jobs {
                host.borrow_mut().run_job(pick);
                let expired = std::mem::take(&mut host.borrow_mut().agent.expired);
                // In this call the agent may crash, with the job done and its completion undelivered.
                self.in_agent(n, |agent| agent.on_expired(&expired));
            } else {
                let completion = host.borrow_mut().take_completion(pick - jobs);
                self.in_agent(n, |agent| agent.on_completion(completion));
            }
        }
    }

    /// Another agent on the host claims a free GPU, or releases one that it has.
    fn foreign_claim_changes(&mut self, n: usize) {
        let mut host = self.nodes[n].host.borrow_mut();
        let gpu = self.random.choice(&host.info.gpus).unwrap().uuid.clone();
        let is_claimed = host
            .live
            .values()
            .any(|a| (a.has_executor || a.has_processes) && a.report.gpus.contains(&gpu));
        if !host.foreign_claims.remove(&gpu) && !is_claimed {
            host.foreign_claims.insert(gpu);
        }
    }

    fn host_breaks_or_recovers(&mut self, n: usize) {
        let mut host = self.nodes[n].host.borrow_mut();
        let fate = self.random.u32(..4);
        host.is_broken = fate == 0;
        host.lacks_directory = fate == 1;
    }

    fn submit(&mut self, _: usize) {
        let is_old = |node: &Node| node.host.borrow().info.capabilities.protocol_revision == 0;
        let has_old_agent = self.nodes.iter().any(is_old);
        let spec = workload::job(&mut self.random, &self.store, self.now.wall, has_old_agent);
        let answer = self
            .in_master(|master| (master.submit(workload::user(), spec.clone(), None), spec.name));
        self.acknowledged.extend(answer);
    }

    pub fn live_jobs(&self) -> Vec<JobId> {
        self.store
            .jobs
            .values()
            .filter(|job| !job.status.state.has_ended())
            .map(|job| job.id)
            .collect()
    }

    fn kill(&mut self, _: usize) {
        if let Some(job) = self.random.choice(self.live_jobs()) {
            let target = Target { job, index: self.random.bool().then_some(0) };
            self.in_master(|master| master.kill(target, None));
        }
    }

    fn change_job(&mut self, _: usize) {
        let Some(job) = self.random.choice(self.live_jobs()) else { return };
        let change = JobChange::random(&mut self.random, self.now.wall);
        let caller = if self.random.u32(..4) == 0 { User::root() } else { workload::user() };
        self.in_master(|master| change.apply(master, job, &caller));
    }

    fn let_all_jobs_begin(&mut self) {
        let begin_now =
            JobChange::Update(JobUpdate { begin: Some(Time(0)), ..JobUpdate::default() });
        for job in self.live_jobs() {
            let status = &self.store.jobs[&job].status;
            let change = match (status.hold, status.begin) {
                (Some(_), _) => &JobChange::Release,
                (_, Some(_)) => &begin_now,
                _ => continue,
            };
            self.in_master(|master| change.apply(master, job, &User::root()));
        }
    }

    /// From any state, an estimate comes to its end by itself, and is only for jobs that wait.
    fn estimate(&mut self, _: usize) {
        let Some(master) = &self.master else { return };
        for job in master.estimator().run(|| true).by_job.keys() {
            let waits = master.tasks(*job).iter().any(|task| task.state == TaskState::Pending);
            assert!(waits, "job {job} has an estimate, and does not wait");
        }
    }

    /// Whether the node's agent is registered, and has had all that the master has sent it.
    pub fn is_up_to_date(&self, node: &Node) -> bool {
        let link = node.link.map(|link| &self.links[link]);
        link.is_some_and(|link| !link.is_closed_by_master && link.to_agent.is_empty())
            && node.agent.as_ref().is_some_and(StateMachine::is_registered)
    }

    fn change_agent(&mut self, n: usize, change: AgentChange) {
        self.in_master(|master| master.change_agent(&format!("node{n}"), change));
    }

    fn drain(&mut self, n: usize) {
        let change = if self.random.u32(..3) == 0 {
            AgentChange::Drain { reason: None }
        } else {
            AgentChange::Resume
        };
        self.change_agent(n, change);
    }

    fn remove(&mut self, n: usize) {
        self.change_agent(n, AgentChange::Remove);
    }

    fn master_crashes(&mut self) {
        self.master = None;
        for link in self.links.iter_mut().filter(|link| !link.is_closed_by_master) {
            link.is_closed_by_master = true;
            link.to_agent.truncate(self.random.usize(..=link.to_agent.len()));
        }
    }

    /// The agent is killed now, or in the middle of what it does next.
    fn agent_crashes(&mut self, n: usize) {
        self.nodes[n].host.borrow_mut().agent.effects_until_crash = Some(self.random.u32(..5));
        self.in_agent(n, |_| ());
    }

    fn reboot(&mut self, n: usize) {
        self.nodes[n].agent = None;
        self.nodes[n].link = None;
        self.nodes[n].host.borrow_mut().reboot();
    }
}
