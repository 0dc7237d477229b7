//! The master's store, in memory. It checks each event of the history as that is written.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    master::cluster::{AgentRecord, Change, Head, KeptEnvironment, Snapshot, StoredJob},
    model::{
        Event, Job, JobAction, JobId, JobState, Outcome, Reservation, Secrets, Subject, Task,
        TaskId, TaskState, ledger::Ledger,
    },
};

pub struct Store {
    pub head: Head,
    pub jobs: BTreeMap<JobId, Job>,
    pub tasks: BTreeMap<TaskId, Task>,
    pub agents: BTreeMap<String, AgentRecord>,
    pub removed_agents: BTreeSet<String>,
    /// How each attempt of each task ended.
    pub ends: BTreeMap<(TaskId, u32), (TaskState, Outcome)>,
    /// Every state and reason that an event has had.
    pub kinds_of_event: BTreeSet<String>,
    pub ledger: Ledger,
    pub reservations: BTreeMap<String, Reservation>,
    /// The jobs whose owners have been warned of idle GPUs.
    pub warned: BTreeSet<JobId>,
    secrets: BTreeMap<JobId, Secrets>,
    environments: BTreeSet<Arc<str>>,
    last_seq: u64,
    /// The state in each job's last event.
    last_of_job: BTreeMap<JobId, JobState>,
    /// From each task's last event: the attempt, its state, and whether the task has ended for good.
    last_of_task: BTreeMap<TaskId, (u32, TaskState, bool)>,
}

impl Store {
    pub fn new() -> Self {
        Self {
            head: Head { cluster_id: "cluster".into(), epoch: 0, last_job: 0, last_seq: 0 },
            jobs: BTreeMap::new(),
            tasks: BTreeMap::new(),
            agents: BTreeMap::new(),
            removed_agents: BTreeSet::new(),
            ends: BTreeMap::new(),
            kinds_of_event: BTreeSet::new(),
            ledger: Ledger::new(),
            reservations: BTreeMap::new(),
            warned: BTreeSet::new(),
            secrets: BTreeMap::new(),
            environments: BTreeSet::new(),
            last_seq: 0,
            last_of_job: BTreeMap::new(),
            last_of_task: BTreeMap::new(),
        }
    }

    pub fn commit(&mut self, changes: Vec<Change>) {
        if changes.is_empty() {
            return;
        }
        for change in changes {
            match change {
                Change::Head(head) => self.head = head,
                Change::Job(job) => drop(self.jobs.insert(job.id, *job)),
                Change::Secrets(job, Some(secrets)) => {
                    assert!(!self.jobs.contains_key(&job), "job {job} is reused");
                    assert!(self.secrets.insert(job, secrets).is_none(), "job {job} is reused");
                }
                Change::Secrets(job, None) => drop(self.secrets.remove(&job)),
                Change::Environment(environment) => {
                    self.environments.insert(environment.digest);
                }
                Change::EnvironmentRemoved(digest) => assert!(self.environments.remove(&digest)),
                Change::Ledger(key, time) => _ = self.ledger.insert(key, time),
                Change::Task(task) => drop(self.tasks.insert(task.id, task)),
                Change::Event(event) => self.append(event),
                Change::Agent(agent) => drop(self.agents.insert(agent.info.name.clone(), agent)),
                Change::Reservation(name, Some(one)) => drop(self.reservations.insert(name, one)),
                Change::Reservation(name, None) => drop(self.reservations.remove(&name)),
                Change::Audit(..) => {}
                Change::Token(..) | Change::Credential(..) => unreachable!("nobody joins here"),
                Change::AgentRemoved { name, id } => {
                    self.agents.remove(&name);
                    self.removed_agents.insert(id);
                }
            }
        }
        assert_eq!(self.head.last_seq, self.last_seq);
        for (id, job) in &self.jobs {
            match (job.status.state, self.secrets.contains_key(id)) {
                (JobState::Completed, true) => panic!("the secrets of job {id} are left over"),
                (state, false) if !state.has_ended() => panic!("the secrets of job {id} are lost"),
                _ => {}
            }
        }
        let in_use: BTreeSet<_> = self.secrets.values().map(|s| &s.environment.digest).collect();
        assert!(self.environments.iter().eq(in_use), "an environment is lost, or left over");
        assert!(
            self.jobs.values().map(|job| job.status.state).eq(self.last_of_job.values().copied())
        );
        let in_history = self.last_of_task.values().map(|&(attempt, state, _)| (attempt, state));
        assert!(
            self.tasks.values().map(|task| (task.attempt, task.state)).eq(in_history),
            "the history is not whole"
        );
    }

    fn append(&mut self, Event { seq, job, subject, outcome, .. }: Event) {
        self.last_seq += 1;
        assert_eq!(seq, self.last_seq, "the history is out of order");
        assert!(
            !self.last_of_job.get(&job).is_some_and(|state| state.has_ended()),
            "job {job} has ended"
        );
        self.kinds_of_event.extend(outcome.reason.map(|reason| reason.to_string()));
        let is_in_order = match subject {
            Subject::Job(state) => match self.last_of_job.insert(job, state) {
                Some(before) => before.may_become(state),
                None => state == JobState::Accepted,
            },
            Subject::Action(action) => {
                self.kinds_of_event.insert(action.to_string());
                self.warned.extend((action == JobAction::Idle).then_some(job));
                matches!(self.last_of_job[&job], JobState::Accepted | JobState::Running)
            }
            Subject::Task { index, attempt, state, task_ended } => {
                let id = TaskId { job, index };
                self.kinds_of_event.insert(state.to_string());
                if state.has_ended() {
                    self.ends.insert((id, attempt), (state, outcome));
                }
                match self.last_of_task.insert(id, (attempt, state, task_ended)) {
                    None => (attempt, state) == (1, TaskState::Pending),
                    Some((_, _, true)) => false,
                    Some((last, before, _)) if before.has_ended() => {
                        (attempt, state) == (last + 1, TaskState::Pending)
                    }
                    Some((last, before, _)) => attempt == last && before.may_become(state),
                }
            }
        };
        assert!(is_in_order, "the history is out of order at {subject:?} of job {job}");
    }

    pub fn load(&self) -> Snapshot {
        let stored = |job: &Job| StoredJob {
            job: job.clone(),
            secrets: self.secrets[&job.id].clone(),
            tasks: self.tasks.values().filter(|task| task.id.job == job.id).cloned().collect(),
        };
        let kept = |(&job, secrets): (&JobId, &Secrets)| {
            let ended = self.jobs[&job].status.ended?;
            Some(KeptEnvironment { ended, job, digest: secrets.environment.digest.clone() })
        };
        Snapshot {
            kept_environments: self.secrets.iter().filter_map(kept).collect(),
            head: self.head.clone(),
            agents: self.agents.values().cloned().collect(),
            removed_agents: self.removed_agents.clone(),
            credentials: Default::default(),
            ledger: self.ledger.clone(),
            reservations: self.reservations.clone(),
            jobs: self
                .jobs
                .values()
                .filter(|job| !job.status.state.has_ended())
                .map(stored)
                .collect(),
        }
    }
}
