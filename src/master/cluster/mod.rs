//! The master's state machine. It does no I/O and reads no clock: inputs change its state, and
//! [`Cluster::settle`] gives what to store and, once that is stored, what to send.

mod agents;
mod changes;
mod credentials;
mod dependencies;
mod explanation;
mod gangs;
mod gpus;
mod jobs;
mod kills;
mod placement;
mod registration;
mod tasks;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

pub use self::{
    agents::{Agent, AgentChange, AgentError},
    changes::{AgentRecord, Change, Effects, Head, Snapshot, StoredJob, StoredSpec},
    credentials::{Account, Credential, Credentials, Holder, JoinToken, Revocation},
};
use crate::{
    model::{
        AttemptId, Event, Job, JobId, MasterMessage, Outcome, Queues, Subject, Task, TaskId,
        TaskState, Time,
    },
    scheduler::{QueueUse, Scheduler},
};

/// One control stream of one agent.
pub type SessionId = u64;

#[derive(Clone)]
pub struct Settings {
    pub agent_timeout: Duration,
    /// How long a gang waits for a task that is unreachable.
    pub gang_patience: Duration,
    /// How long a granted GPU may be unused before it is marked.
    pub idle_after: Duration,
    pub queues: Arc<Queues>,
    /// There may be other masters, so a job may not come from this one's host.
    pub has_peers: bool,
}

pub struct Cluster {
    head: Head,
    pub settings: Settings,
    now: Time,
    /// Random at each start, so that no two masters make the same attempt id.
    id_source: u128,
    /// Live jobs only.
    jobs: BTreeMap<JobId, LiveJob>,
    backlogs: BTreeMap<u32, jobs::Backlog>,
    scheduler: Scheduler,
    /// Each job that others await, with one of those.
    dependents: BTreeSet<(JobId, JobId)>,
    /// When each gang that has yet to start times out.
    gang_deadlines: BTreeSet<(Time, JobId)>,
    /// Retries that are put off.
    deferred: BTreeSet<(Time, TaskId)>,
    agents: BTreeMap<String, Agent>,
    /// Nothing is evicted until these have registered, or are unreachable.
    awaited_agents: BTreeSet<String>,
    removed_agents: BTreeSet<String>,
    credentials: Credentials,
    sessions: BTreeMap<SessionId, String>,
    step: Step,
}

struct LiveJob {
    job: Job,
    spec: Arc<StoredSpec>,
    tasks: Vec<Task>,
    placed: usize,
    ended: usize,
}

/// What has happened since the last `settle`.
#[derive(Default)]
struct Step {
    effects: Effects,
    changed_jobs: BTreeSet<JobId>,
    changed_tasks: BTreeSet<TaskId>,
    /// Jobs whose state has yet to follow that of their tasks.
    unfollowed: BTreeSet<JobId>,
    may_place: bool,
}

impl Cluster {
    pub fn restore(snapshot: Snapshot, settings: Settings, random: u128) -> Self {
        let agent = |record: AgentRecord| (record.info.name.clone(), Agent::new(record));
        let mut cluster = Self {
            head: snapshot.head,
            scheduler: Scheduler::new(settings.queues.clone()),
            settings,
            now: Time::default(),
            id_source: random,
            jobs: BTreeMap::new(),
            backlogs: BTreeMap::new(),
            dependents: BTreeSet::new(),
            gang_deadlines: BTreeSet::new(),
            deferred: BTreeSet::new(),
            agents: snapshot.agents.into_iter().map(agent).collect(),
            awaited_agents: BTreeSet::new(),
            removed_agents: snapshot.removed_agents,
            credentials: snapshot.credentials,
            sessions: BTreeMap::new(),
            step: Step::default(),
        };
        let names: Vec<String> = cluster.agents.keys().cloned().collect();
        names.iter().for_each(|name| cluster.offer_agent(name));
        for StoredJob { job, spec, tasks } in snapshot.jobs {
            let ids: Vec<TaskId> = tasks.iter().map(|task| task.id).collect();
            let ended = tasks.iter().filter(|task| task.state.has_ended()).count();
            let live = LiveJob { job, spec, tasks, placed: 0, ended };
            cluster.add_job(live);
            for id in ids {
                match cluster.task(id).map(|task| task.state) {
                    Some(TaskState::Pending) => cluster.enqueue(id),
                    Some(state) if state.is_placed() => cluster.occupy(id),
                    _ => {}
                }
            }
        }
        cluster
    }

    /// Comes before each batch of inputs. The history's time never runs backwards.
    pub fn set_time(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    /// Says that `elapsed` has passed in which agents could have been heard. It is not taken from
    /// the clock, so that neither a stalled master nor a clock that jumps makes them look silent.
    pub fn tick(&mut self, elapsed: Duration) {
        self.count_silence(elapsed);
        while let Some(&(_, id)) = self.deferred.first().filter(|(due, _)| *due <= self.now) {
            self.deferred.pop_first();
            self.enqueue(id);
        }
        self.time_out_gangs();
        self.step.may_place |= self.scheduler.next_wake().is_some_and(|due| due.0 <= self.now.0);
    }

    pub fn set_queues(&mut self, queues: Arc<Queues>) {
        self.scheduler.set_queues(queues.clone());
        self.settings.queues = queues;
        self.step.may_place = true;
    }

    pub fn queue_use(&self) -> impl Iterator<Item = QueueUse<'_>> {
        self.scheduler.queue_use()
    }

    /// Ends a batch of inputs.
    pub fn settle(&mut self) -> Effects {
        // The end of a job can let others start, or make them fail.
        while self.step.may_place || !self.step.unfollowed.is_empty() {
            if std::mem::take(&mut self.step.may_place) {
                self.schedule();
            }
            let mut unfollowed = std::mem::take(&mut self.step.unfollowed);
            while let Some(id) = unfollowed.pop_first() {
                self.follow_tasks(id);
                // A chain of jobs fails in one go, and not with a pass for each.
                unfollowed.extend(std::mem::take(&mut self.step.unfollowed));
            }
        }

        let Step { mut effects, changed_jobs, changed_tasks, .. } = std::mem::take(&mut self.step);
        let tasks = changed_tasks.into_iter().filter_map(|id| self.task(id).cloned());
        effects.changes.extend(tasks.map(Change::Task));
        for id in changed_jobs {
            let Some(job) = self.jobs.get(&id).map(|live| live.job.clone()) else { continue };
            if job.state.has_ended() {
                self.remove_job(id);
            }
            effects.changes.push(Change::Job(job.into()));
        }
        if effects.events().next().is_some() {
            effects.changes.push(Change::Head(self.head.clone()));
        }
        effects
    }

    pub fn last_seq(&self) -> u64 {
        self.head.last_seq
    }

    pub fn live_jobs(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.jobs.values().map(|live| &live.job)
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|live| &live.job)
    }

    pub fn task(&self, id: TaskId) -> Option<&Task> {
        self.jobs.get(&id.job)?.tasks.get(id.index as usize)
    }

    /// Those of the job's tasks that pass the test.
    fn tasks_where(&self, id: JobId, test: impl Fn(&Task) -> bool) -> Vec<TaskId> {
        let tasks = self.jobs.get(&id).into_iter().flat_map(|live| &live.tasks);
        tasks.filter(|task| test(task)).map(|task| task.id).collect()
    }

    fn edit_task(&mut self, id: TaskId) -> Option<&mut Task> {
        self.step.changed_tasks.insert(id);
        self.step.unfollowed.insert(id.job);
        self.jobs.get_mut(&id.job)?.tasks.get_mut(id.index as usize)
    }

    fn edit_job(&mut self, id: JobId) -> Option<&mut Job> {
        self.step.changed_jobs.insert(id);
        self.jobs.get_mut(&id).map(|live| &mut live.job)
    }

    fn record(&mut self, job: JobId, subject: Subject, outcome: Outcome) {
        let Some(owner) = self.job(job).map(|job| job.user.uid) else { return };
        self.head.last_seq += 1;
        let event = Event { seq: self.head.last_seq, time: self.now, job, owner, subject, outcome };
        self.step.effects.changes.push(Change::Event(event));
    }

    /// What an agent misses while it is away is worked out again when it registers.
    fn send(&mut self, agent: &str, message: MasterMessage) {
        if let Some(session) = self.agents.get(agent).and_then(|agent| agent.session) {
            self.step.effects.messages.push((session, message));
        }
    }

    fn new_attempt_id(&mut self) -> AttemptId {
        // Adding an odd number visits every value once, and changes every digit.
        self.id_source = self.id_source.wrapping_add(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        AttemptId(uuid::Builder::from_random_bytes(self.id_source.to_be_bytes()).into_uuid())
    }
}

#[cfg(test)]
mod tests;
