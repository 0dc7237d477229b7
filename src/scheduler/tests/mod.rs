//! The scheduler's tests, and the test cluster and the builders that they share.

mod estimates;
mod extension;
mod fairness;
mod gpus;
mod images;
mod placement;
mod preemption;
mod properties;
mod reservations;
mod wait_reasons;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::*;
use crate::{
    files::{queues, yaml},
    model::{Gpu, JobId, MonotonicTime, Quantities, Queues, Resources, TaskId, Unschedulable},
};

/// Plays the master's part: it has a scheduler, a clock that the test advances, and its own record
/// of what runs. Jobs get the ids 1, 2, 3 and so on.
struct TestCluster {
    scheduler: Scheduler,
    now: MonotonicTime,
    requests: Vec<JobRequest>,
    running: BTreeMap<TaskId, Placed>,
    /// Those of `running` that the scheduler has chosen as victims.
    evicted: BTreeSet<TaskId>,
}

fn amounts(text: &str) -> Quantities {
    text.parse::<Resources>().unwrap().total()
}

/// Parses a queue file. An empty one gives only `root.default`.
fn queues(text: &str) -> Arc<Queues> {
    let text = if text.is_empty() { "{}" } else { text };
    queues::interpret(&yaml::parse(text).unwrap()).unwrap().into()
}

/// Parses `JOB.INDEX`, or `JOB` for its task 0.
fn task(text: &str) -> TaskId {
    let (job, index) = text.split_once('.').unwrap_or((text, "0"));
    TaskId { job: job.parse().unwrap(), index: index.parse().unwrap() }
}

fn request(queue: &str, resources: &str) -> JobRequest {
    let shape = Shape::of(amounts(resources));
    JobRequest {
        queue: format!("root.{queue}"),
        uid: 0,
        priority: 0,
        precedence: 0,
        may_use_reservation: false,
        max_running: u32::MAX,
        shape: shape.into(),
    }
}

/// A request for one CPU and that many GPUs, in the default queue.
fn gpus(count: u32) -> JobRequest {
    request("default", &format!("cpus:1;gpus:{count}"))
}

fn gpu_device(model: &str, memory_mib: u64) -> Gpu {
    Gpu {
        uuid: String::new(),
        index: 0,
        minor: 0,
        model: model.into(),
        memory_mib: Some(memory_mib),
        simulated: true,
        mig_profile: None,
    }
}

impl JobRequest {
    fn with_shape(mut self, change: impl FnOnce(&mut Shape)) -> Self {
        change(Arc::make_mut(&mut self.shape));
        self
    }

    fn with_time_limit(self, seconds: u64) -> Self {
        self.with_shape(|shape| shape.span = Some(Duration::from_secs(seconds)))
    }

    fn gang_of(self, tasks: u32) -> Self {
        self.with_shape(|shape| shape.together = tasks)
    }

    fn by_user(self, uid: u32) -> Self {
        Self { uid, ..self }
    }

    fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }
}

impl TestCluster {
    /// `agents` are the resources of `node1`, `node2` and so on.
    fn new(queue_file: &str, agents: &[&str]) -> Self {
        let mut cluster = Self {
            scheduler: Scheduler::new(queues(queue_file)),
            now: MonotonicTime(0),
            requests: Vec::new(),
            running: BTreeMap::new(),
            evicted: BTreeSet::new(),
        };
        for (resources, number) in agents.iter().zip(1..) {
            cluster.add_agent(&format!("node{number}"), resources);
        }
        cluster
    }

    fn add_agent(&mut self, name: &str, resources: &str) {
        self.scheduler.set_agent(name, AgentOffer::of(&resources.parse().unwrap()));
    }

    /// Makes the agent take no new tasks, as when it drains or disconnects.
    fn close_agent(&mut self, name: &str, resources: &str) {
        self.scheduler.set_agent(
            name,
            AgentOffer { is_open: false, ..AgentOffer::of(&resources.parse().unwrap()) },
        );
    }

    fn add_job(&mut self, request: JobRequest) -> JobId {
        self.requests.push(request.clone());
        let id = self.requests.len() as JobId;
        self.scheduler.add_job(id, request);
        id
    }

    fn request_of(&self, job: JobId) -> &JobRequest {
        &self.requests[job as usize - 1]
    }

    fn submit_tasks(&mut self, request: JobRequest, tasks: u32) -> JobId {
        let job = self.add_job(request);
        for index in 0..tasks {
            self.scheduler.enqueue(TaskId { job, index }, self.now);
        }
        job
    }

    /// Submits a job of one task, or a whole gang.
    fn submit(&mut self, request: JobRequest) -> JobId {
        let tasks = request.shape.together;
        self.submit_tasks(request, tasks)
    }

    /// Adds a job that runs already, with a task on each of `agents`. The clock advances by a
    /// second first, so that the job is newer than any before it.
    fn add_running(&mut self, request: JobRequest, agents: &[&str]) {
        let job = self.add_job(request);
        self.advance(1);
        for (agent, index) in agents.iter().zip(0..) {
            let placed = Placed {
                agent: (*agent).into(),
                ports: Vec::new(),
                grant: Default::default(),
                since: self.now,
                passed: Vec::new(),
            };
            self.scheduler.occupy(TaskId { job, index }, placed.clone());
            self.running.insert(TaskId { job, index }, placed);
        }
    }

    fn advance(&mut self, seconds: u64) {
        self.now = self.now.plus(Duration::from_secs(seconds));
    }

    /// Runs a pass, and records its decisions.
    fn decide(&mut self) -> Vec<Decision> {
        let decisions = self.scheduler.schedule(self.now);
        for decision in &decisions {
            match decision {
                Decision::Place(tasks) => self.running.extend(tasks.iter().cloned()),
                Decision::Evict { victims, .. } => {
                    for victim in victims {
                        assert!(self.running.contains_key(victim), "{victim} does not run");
                        assert!(self.evicted.insert(*victim), "{victim} is evicted twice");
                    }
                }
            }
        }
        decisions
    }

    /// Runs a pass, and returns its decisions as text. `2.0@node1 -1.0` says that task 2.0 is
    /// placed on node1, and that task 1.0 is evicted.
    fn schedule(&mut self) -> String {
        let mut words = Vec::new();
        for decision in self.decide() {
            match decision {
                Decision::Place(tasks) => {
                    words.extend(tasks.iter().map(|(id, placed)| format!("{id}@{}", placed.agent)))
                }
                Decision::Evict { mut victims, .. } => {
                    victims.sort();
                    words.extend(victims.iter().map(|id| format!("-{id}")));
                }
            }
        }
        words.join(" ")
    }

    /// Lets the default `preemption_delay` pass, and runs a pass.
    fn schedule_after_delay(&mut self) -> String {
        self.advance(30);
        self.schedule()
    }

    /// Ends a running task. If it was evicted, it is queued again.
    fn release(&mut self, id: TaskId) {
        self.running.remove(&id).unwrap();
        self.scheduler.release(id);
        if self.evicted.remove(&id) {
            self.scheduler.enqueue(id, self.now);
        }
    }

    /// Ends a running task, and runs a pass.
    fn end(&mut self, id: &str) -> String {
        self.release(task(id));
        self.schedule()
    }

    fn explain(&self, job: JobId) -> Unschedulable {
        self.scheduler.explain([job].into_iter(), self.now).remove(&job).unwrap()
    }

    /// Why the job waits, in the words that its user sees.
    fn why(&self, job: JobId) -> String {
        self.explain(job).to_string()
    }
}
