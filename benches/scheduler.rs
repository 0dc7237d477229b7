//! Times the scheduler alone, at two sizes, to show how its cost grows:
//! `cargo bench --bench scheduler`.

// The library's modules are private, so they are built into this program, which uses a part of
// them.
#![allow(unused)]

#[path = "../src/files/mod.rs"]
mod files;
#[path = "../src/model/mod.rs"]
mod model;
#[path = "../src/scheduler/mod.rs"]
mod scheduler;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use model::{JobId, MonotonicTime, Resources, TaskId};
use scheduler::{AgentOffer, Decision, JobRequest, Scheduler, Shape};

const QUEUES: &str = "queues: [{name: q0, weight: 2}, {name: q1}, {name: q2}, {name: q3}]";
const USERS: u64 = 8;
const ROUNDS: usize = 3;

struct Cluster {
    scheduler: Scheduler,
    running: VecDeque<TaskId>,
    last_job: JobId,
    random: fastrand::Rng,
}

impl Cluster {
    fn new(agents: usize) -> Self {
        let file = files::yaml::parse(QUEUES).expect("it is YAML");
        let mut scheduler =
            Scheduler::new(files::queues::interpret(&file).expect("it is valid").into());
        let offer: Resources = "cpus:64;mem:524288;gpus:8".parse().expect("it is valid");
        for number in 0..agents {
            scheduler.set_agent(&format!("node{number}"), AgentOffer::of(&offer));
        }
        Self {
            scheduler,
            running: VecDeque::new(),
            last_job: 0,
            random: fastrand::Rng::with_seed(1),
        }
    }

    /// Submits a random job of one task, of 1 to 8 GPUs, with or without a time limit.
    fn submit(&mut self) {
        self.last_job += 1;
        let gpus = [1, 1, 1, 1, 2, 2, 4, 8][self.random.usize(..8)];
        let uid = self.random.u64(..USERS);
        let text = format!("gpus:{gpus};cpus:{};mem:{}", gpus * 4, gpus * 32768);
        let shape = Shape {
            span: self.random.bool().then_some(Duration::from_secs(3600)),
            ..Shape::of(text.parse::<Resources>().expect("it is valid").total())
        };
        let request = JobRequest {
            queue: format!("root.q{}", uid % 4),
            uid: uid as u32,
            priority: 0,
            precedence: 0,
            may_use_reservation: false,
            max_running: u32::MAX,
            shape: Arc::new(shape),
        };
        self.scheduler.add_job(self.last_job, request);
        self.scheduler.enqueue(TaskId { job: self.last_job, index: 0 }, MonotonicTime(0));
    }

    fn submit_many(&mut self, jobs: usize) {
        for _ in 0..jobs {
            self.submit();
        }
    }

    /// Runs a pass, and returns how many tasks it placed.
    fn schedule(&mut self) -> usize {
        let before = self.running.len();
        for decision in self.scheduler.schedule(MonotonicTime(0)) {
            if let Decision::Place(tasks) = decision {
                self.running.extend(tasks.into_iter().map(|(id, _)| id));
            }
        }
        self.running.len() - before
    }

    /// Ends a random task and runs a pass. Returns how many tasks that placed, or `None` if no task
    /// was running.
    fn end_one(&mut self) -> Option<usize> {
        let task = self.running.swap_remove_back(self.random.usize(..self.running.len().max(1)))?;
        self.scheduler.release(task);
        self.scheduler.remove_job(task.job);
        Some(self.schedule())
    }
}

/// The time from registering the agents until the last task has ended, with a pass after each end.
fn whole_run(tasks: usize, agents: usize) -> Duration {
    let began = Instant::now();
    let mut cluster = Cluster::new(agents);
    cluster.submit_many(tasks);
    let mut placed = cluster.schedule();
    while let Some(more) = cluster.end_one() {
        placed += more;
    }
    assert_eq!(placed, tasks);
    began.elapsed()
}

/// The mean time to end a task and run a pass, on a full cluster. A new job replaces each that
/// starts, so the number of waiting jobs stays the same.
fn one_end(waiting: usize) -> Duration {
    const ENDS: u32 = 5000;
    let mut cluster = Cluster::new(500);
    let mut placed = waiting;
    while placed > 0 {
        cluster.submit_many(placed);
        placed = cluster.schedule();
    }
    let mut total = Duration::ZERO;
    for _ in 0..ENDS {
        let began = Instant::now();
        let placed = cluster.end_one().expect("the cluster is full");
        total += began.elapsed();
        cluster.submit_many(placed);
    }
    total / ENDS
}

/// Prints the median time of the small case and of the large one, and their ratio. `measure` is
/// given 0 for the small case, and 1 for the large.
fn compare(names: [&str; 2], measure: impl Fn(usize) -> Duration) {
    let rounds: Vec<[Duration; 2]> = (0..ROUNDS).map(|_| [0, 1].map(&measure)).collect();
    let medians = [0, 1].map(|size| {
        let mut times: Vec<Duration> = rounds.iter().map(|round| round[size]).collect();
        times.sort();
        times[ROUNDS / 2]
    });
    for (name, median) in names.iter().zip(medians) {
        println!("{name:<40}{median:>10.2?}");
    }
    println!("{:<40}{:>10.2}", "ratio", medians[1].div_duration_f64(medians[0]));
}

fn main() {
    compare(["10,000 tasks on 500 agents", "100,000 tasks on 5,000 agents"], |size| {
        whole_run([10_000, 100_000][size], [500, 5000][size])
    });
    compare(["one end, 1,000 waiting", "one end, 100,000 waiting"], |size| {
        one_end([1000, 100_000][size])
    });
}
