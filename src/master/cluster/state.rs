//! The state machine's data, and the accessors that note what must be stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{Agent, Change, Credentials, Effects, Head, KeptEnvironment, SessionId};
use crate::{
    model::{
        Environment, Event, Job, JobId, JobStatus, MasterMessage, MonotonicTime, Now, Outcome,
        Queues, Reservation, Secrets, Subject, Task, TaskId, Time,
        ledger::{Ledger, LedgerKey},
    },
    scheduler::Scheduler,
};

#[derive(Clone)]
pub struct Settings {
    /// How long an agent may be silent before its tasks count as unreachable.
    pub agent_timeout: Duration,
    /// How much longer than that a gang waits for an unreachable task.
    pub gang_patience: Duration,
    /// How long a granted GPU may be unused before it is shown as idle.
    pub idle_after: Duration,
    pub queues: Arc<Queues>,
    /// There may be other masters, so a job may not come from this master's host.
    pub has_peers: bool,
    /// How long the environment of a job that has not completed is kept after its end.
    pub keep_environments: Duration,
}

pub struct Cluster {
    pub settings: Settings,
    pub(super) head: Head,
    pub(super) now: Now,
    /// The time for records. It runs backwards only when the wall clock is stepped.
    pub(super) record_time: Time,
    /// When this state machine was restored. It moves with each step of the wall clock.
    pub(super) restored_at: Time,
    /// How long before that the newest time in a live job's records seemed to be, in milliseconds.
    pub(super) apparent_downtime_ms: i64,
    /// Random at each start, so that no two masters make the same attempt id.
    pub(super) attempt_id_state: u128,
    /// Live jobs only.
    pub(super) jobs: BTreeMap<JobId, Box<LiveJob>>,
    /// The stored environments, by digest.
    pub(super) environments: BTreeMap<Arc<str>, SharedEnvironment>,
    pub(super) kept_environments: BTreeSet<KeptEnvironment>,
    /// By uid.
    pub(super) backlogs: BTreeMap<u32, Backlog>,
    pub(super) ledger: Ledger,
    /// When the scheduler is next told of past use.
    pub(super) fair_share_due: MonotonicTime,
    /// The uid of each user who has had a live job since the start. The ledger has only names.
    pub(super) uids: BTreeMap<String, u32>,
    pub(super) reservations: BTreeMap<String, Reservation>,
    /// For the placed tasks whose GPUs have been sampled.
    pub(super) idle_clocks: BTreeMap<TaskId, IdleClock>,
    pub(super) audit_count: u64,
    pub(super) counters: Counters,
    pub(super) scheduler: Scheduler,
    /// Pairs of a job and another that comes after it.
    pub(super) dependents: BTreeSet<(JobId, JobId)>,
    pub(super) throttles: BTreeMap<ThrottleId, ThrottledJobs>,
    /// The live jobs whose launch has failed on some agent.
    pub(super) avoidances: BTreeMap<JobId, Avoidance>,
    /// When each gang that has yet to start times out.
    pub(super) gang_deadlines: BTreeSet<(MonotonicTime, JobId)>,
    /// When each pause before a retry ends.
    pub(super) retry_timers: BTreeSet<(MonotonicTime, TaskId)>,
    /// Each `--begin` that has yet to come. It is a time of day, and so follows the wall clock.
    pub(super) begin_times: BTreeSet<(Time, JobId)>,
    pub(super) agents: BTreeMap<String, Agent>,
    /// Nothing is preempted until these agents have registered, or are unreachable.
    pub(super) awaited_agents: BTreeSet<String>,
    /// By id.
    pub(super) removed_agents: BTreeSet<String>,
    pub(super) credentials: Credentials,
    /// The name of the agent that has registered on each session.
    pub(super) sessions: BTreeMap<SessionId, String>,
    pub(super) batch: Batch,
}

pub(super) struct LiveJob {
    pub job: Job,
    pub secrets: Secrets,
    pub tasks: Vec<Task>,
    pub placed_count: usize,
    pub ended_count: usize,
    /// The job's `waiting_since`, on the monotonic clock.
    pub waiting_since: Option<MonotonicTime>,
    /// The `not_before` of each task that pauses before a retry, on the monotonic clock. By index.
    pub retry_times: BTreeMap<u32, MonotonicTime>,
}

#[derive(Default)]
pub(super) struct SharedEnvironment {
    /// It is in memory only while a live job has it.
    pub environment: Option<Environment>,
    pub live_jobs: usize,
    pub ended_jobs: usize,
}

/// The size of one user's live jobs.
#[derive(Default)]
pub(super) struct Backlog {
    /// By the name of their queue.
    pub tasks: BTreeMap<String, usize>,
    pub bytes: usize,
}

pub(super) struct IdleClock {
    /// For how long each of the task's GPUs has been seen unused, by UUID.
    pub gpus: BTreeMap<String, Duration>,
    /// The session and the time of the last sample. `None` if that did not have every GPU.
    pub sampled: Option<(SessionId, MonotonicTime)>,
}

/// The upper bounds by which waits are counted, in seconds.
pub const WAIT_BUCKETS: [f64; 8] = [1.0, 10.0, 60.0, 600.0, 3600.0, 14_400.0, 86_400.0, 345_600.0];

/// For the metrics. They count from when this master began to lead.
#[derive(Clone, Default)]
pub struct Counters {
    pub failures: BTreeMap<String, u64>,
    /// How many placed tasks had waited at most each of `WAIT_BUCKETS`.
    pub waits: [u64; 8],
    pub wait_count: u64,
    pub wait_seconds: f64,
}

/// What has happened since the last batch of inputs ended.
#[derive(Default)]
pub(super) struct Batch {
    pub effects: Effects,
    pub changed_jobs: BTreeSet<JobId>,
    pub changed_tasks: BTreeSet<TaskId>,
    pub changed_ledger: BTreeSet<LedgerKey>,
    /// Jobs whose tasks have changed, so that their own state must be worked out again.
    pub stale_jobs: BTreeSet<JobId>,
    /// Jobs for which the agents to avoid must be worked out again.
    pub stale_exclusions: BTreeSet<JobId>,
    /// While a user's call changes a job: that job, and the user's name.
    pub caller: Option<(JobId, String)>,
    pub have_agents_changed: bool,
    pub needs_scheduling: bool,
}

/// The owner's uid, and the throttle's name.
pub(super) type ThrottleId = (u32, String);

/// The live jobs of one throttle.
#[derive(Default)]
pub(super) struct ThrottledJobs {
    pub admitted: BTreeSet<JobId>,
    pub waiting: BTreeSet<JobId>,
}

impl Cluster {
    pub fn last_seq(&self) -> u64 {
        self.head.last_seq
    }

    pub fn live_jobs(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.jobs.values().map(|live| &live.job)
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|live| &live.job)
    }

    /// Empty unless the job is live.
    pub fn tasks(&self, id: JobId) -> &[Task] {
        self.jobs.get(&id).map_or(&[], |live| &live.tasks)
    }

    pub fn agent(&self, name: &str) -> Option<&Agent> {
        self.agents.get(name)
    }

    pub fn now(&self) -> Now {
        self.now
    }

    pub fn task(&self, id: TaskId) -> Option<&Task> {
        self.jobs.get(&id.job)?.tasks.get(id.index as usize)
    }

    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.agents.values()
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// The job's tasks that pass `filter`.
    pub(super) fn tasks_where(&self, id: JobId, filter: impl Fn(&Task) -> bool) -> Vec<TaskId> {
        self.tasks(id).iter().filter(|task| filter(task)).map(|task| task.id).collect()
    }

    /// The task will be stored at the end of the batch.
    pub(super) fn task_mut(&mut self, id: TaskId) -> Option<&mut Task> {
        self.batch.changed_tasks.insert(id);
        self.batch.stale_jobs.insert(id.job);
        self.jobs.get_mut(&id.job)?.tasks.get_mut(id.index as usize)
    }

    /// The job will be stored at the end of the batch.
    pub(super) fn status_mut(&mut self, id: JobId) -> Option<&mut JobStatus> {
        self.batch.changed_jobs.insert(id);
        self.jobs.get_mut(&id).map(|live| &mut live.job.status)
    }

    pub(super) fn store(&mut self, change: Change) {
        self.batch.effects.changes.push(change);
    }

    pub(super) fn record_event(&mut self, job: JobId, subject: Subject, outcome: Outcome) {
        let Some(owner) = self.job(job).map(|job| job.user.uid) else { return };
        self.head.last_seq += 1;
        let seq = self.head.last_seq;
        let time = self.record_time;
        let by =
            self.batch.caller.clone().filter(|(changed, _)| *changed == job).map(|(_, name)| name);
        self.store(Change::Event(Event { seq, time, job, owner, subject, outcome, by }));
    }

    /// Drops the message if the agent is away. What it missed is worked out when it registers.
    pub(super) fn send(&mut self, agent: &str, message: MasterMessage) {
        if let Some(session) = self.agents.get(agent).and_then(|agent| agent.session) {
            self.batch.effects.messages.push((session, message));
        }
    }
}

/// How long a job goes on avoiding its `failed_agents`.
#[derive(Clone, Copy, Default)]
pub(super) struct Avoidance {
    pub review_at: MonotonicTime,
    pub is_likely_mistyped: bool,
    /// It waits for no other host any more, so its next failure counts.
    pub has_given_up: bool,
}
