//! A scheduler with a clock to turn, and its own record of what runs.

mod cards;
mod fairness;
mod placement;
mod preemption;
mod properties;

use std::{collections::BTreeSet, time::Duration};

use super::*;
use crate::{
    files::{queues, yaml},
    model::Quantities,
};

struct Lab {
    scheduler: Scheduler,
    now: Time,
    asks: Vec<JobRequest>,
    running: BTreeMap<TaskId, Placed>,
    evicted: BTreeSet<TaskId>,
}

fn amounts(text: &str) -> Quantities {
    text.parse::<Resources>().unwrap().total()
}

fn queues(text: &str) -> Arc<Queues> {
    let text = if text.is_empty() { "{}" } else { text };
    queues::interpret(&yaml::parse(text).unwrap()).unwrap().into()
}

fn task(text: &str) -> TaskId {
    let (job, index) = text.split_once('.').unwrap_or((text, "0"));
    TaskId { job: job.parse().unwrap(), index: index.parse().unwrap() }
}

fn ask(queue: &str, resources: &str) -> JobRequest {
    let shape = Shape {
        resources: amounts(resources),
        gpu: Default::default(),
        ports: 0,
        on: None,
        span: None,
        together: 1,
        one_per_host: false,
    };
    JobRequest {
        queue: format!("root.{queue}"),
        uid: 0,
        priority: 0,
        max_running: u32::MAX,
        shape: shape.into(),
    }
}

fn card(model: &str, memory_mib: u64) -> Gpu {
    let (model, memory_mib) = (model.into(), Some(memory_mib));
    Gpu {
        uuid: String::new(),
        index: 0,
        minor: 0,
        model,
        memory_mib,
        simulated: true,
        mig_profile: None,
    }
}

fn gpus(count: u32) -> JobRequest {
    ask("default", &format!("cpus:1;gpus:{count}"))
}

impl JobRequest {
    fn shaped(mut self, change: impl FnOnce(&mut Shape)) -> Self {
        change(Arc::make_mut(&mut self.shape));
        self
    }

    fn lasting(self, seconds: u64) -> Self {
        self.shaped(|shape| shape.span = Some(Duration::from_secs(seconds)))
    }

    fn gang(self, together: u32) -> Self {
        self.shaped(|shape| shape.together = together)
    }

    fn by(self, uid: u32) -> Self {
        Self { uid, ..self }
    }

    fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }
}

impl Lab {
    /// The agents are `node1`, `node2` and so on.
    fn new(queue_file: &str, agents: &[&str]) -> Self {
        let scheduler = Scheduler::new(queues(queue_file));
        let (asks, running, evicted) = Default::default();
        let mut lab = Self { scheduler, now: Time(0), asks, running, evicted };
        agents.iter().zip(1..).for_each(|(offer, n)| lab.offer(&format!("node{n}"), offer));
        lab
    }

    fn offer(&mut self, agent: &str, resources: &str) {
        self.scheduler.set_agent(agent, &resources.parse().unwrap(), &[], [].into(), true);
    }

    fn add(&mut self, ask: JobRequest) -> JobId {
        self.asks.push(ask.clone());
        self.scheduler.add_job(self.asks.len() as JobId, ask);
        self.asks.len() as JobId
    }

    fn submit_many(&mut self, ask: JobRequest, tasks: u32) -> JobId {
        let job = self.add(ask);
        (0..tasks).for_each(|index| self.scheduler.enqueue(TaskId { job, index }, self.now));
        job
    }

    fn submit(&mut self, ask: JobRequest) -> JobId {
        let tasks = ask.shape.together;
        self.submit_many(ask, tasks)
    }

    /// A job that runs already, with a task on each of those agents. It is newer than any before.
    fn runs(&mut self, ask: JobRequest, agents: &[&str]) {
        let job = self.add(ask);
        self.pass(1);
        for (agent, index) in agents.iter().zip(0..) {
            let placed = Placed {
                agent: (*agent).into(),
                ports: Vec::new(),
                grant: Default::default(),
                since: self.now,
            };
            self.scheduler.occupy(TaskId { job, index }, placed.clone());
            self.running.insert(TaskId { job, index }, placed);
        }
    }

    fn pass(&mut self, seconds: u64) {
        self.now = self.now.plus(Duration::from_secs(seconds));
    }

    fn decide(&mut self) -> Vec<Decision> {
        let decisions = self.scheduler.schedule(self.now);
        for decision in &decisions {
            match decision {
                Decision::Place(tasks) => self.running.extend(tasks.iter().cloned()),
                Decision::Evict { victims, .. } => {
                    assert!(
                        victims
                            .iter()
                            .all(|v| self.running.contains_key(v) && self.evicted.insert(*v))
                    )
                }
            }
        }
        decisions
    }

    /// Such as `2.0@node1 -1.0`, where the second is evicted.
    fn step(&mut self) -> String {
        let words = self.decide().into_iter().flat_map(|decision| match decision {
            Decision::Place(tasks) => {
                tasks.iter().map(|(id, at)| format!("{id}@{}", at.agent)).collect()
            }
            Decision::Evict { mut victims, .. } => {
                victims.sort();
                victims.iter().map(|id| format!("-{id}")).collect::<Vec<_>>()
            }
        });
        words.collect::<Vec<_>>().join(" ")
    }

    fn step_after_delay(&mut self) -> String {
        self.pass(30);
        self.step()
    }

    /// One that was evicted waits again, with its gang once all of that has ended.
    fn release(&mut self, id: TaskId) {
        self.running.remove(&id).unwrap();
        self.scheduler.release(id);
        if self.evicted.remove(&id) {
            self.scheduler.enqueue(id, self.now);
        }
    }

    fn end(&mut self, id: &str) -> String {
        self.release(task(id));
        self.step()
    }

    fn why(&self, job: JobId) -> String {
        self.scheduler.explain([job].into_iter(), self.now)[&job].message.clone()
    }
}
