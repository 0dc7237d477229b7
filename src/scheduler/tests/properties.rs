//! Property tests: what must hold for any queues, agents and jobs.

use std::cmp::Reverse;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::model::{CPUS, GPUS};

const LEAVES: [&str; 4] = ["a", "b", "p.c", "p.d"];

#[derive(Clone, Debug)]
struct Scenario {
    queue_file: String,
    /// The resources of each agent.
    agents: Vec<String>,
    /// Each job, with its number of tasks.
    jobs: Vec<(JobRequest, u32)>,
    seed: u64,
}

/// A queue file with the queues of `LEAVES`, each of which may have a guarantee and a `max` of
/// GPUs.
fn queue_file() -> impl Strategy<Value = String> {
    let guarantee = prop::option::of(0..5u32);
    let max_above_guarantee = prop::option::weighted(0.3, 0..4u32);
    let six_queues = prop::array::uniform6((guarantee, max_above_guarantee));
    (six_queues, 1..4u32).prop_map(|(limits, weight)| {
        // The queues are numbered in the order a, b, c, d, p, root. To be valid, a parent's limits
        // must cover its children's guarantees, so each queue adds its own part to those.
        let own = |queue: usize| limits[queue].0.unwrap_or(0);
        let of_children = [0, 0, 0, 0, own(2) + own(3), (0..5).map(own).sum::<u32>()];
        let [a, b, c, d, p, root] = std::array::from_fn(|queue| {
            let (guarantee, max_above_guarantee) = limits[queue];
            let guaranteed = of_children[queue] + own(queue);
            let mut keys = String::new();
            if guarantee.is_some() {
                keys += &format!("guaranteed: {{gpus: {guaranteed}}},");
            }
            if let Some(more) = max_above_guarantee {
                keys += &format!("max: {{gpus: {}}},", guaranteed + more);
            }
            keys
        });
        format!(
            "{{{root} queues: [{{{a} name: a, weight: {weight}}}, \
             {{{b} name: b, max_per_user: {{gpus: 3}}}}, \
             {{{p} name: p, queues: [{{{c} name: c}}, {{{d} name: d}}]}}]}}"
        )
    })
}

/// A job with its number of tasks. Half are gangs, and half of those have one task to a host.
fn job() -> impl Strategy<Value = (JobRequest, u32)> {
    let cpus = prop_oneof![3 => 1..4u32, 1 => 4..12u32];
    let size = (cpus, 0..5u32, 1..4u32, 0..4u32, 0..2u16);
    let rest = (0..4usize, 0..2u32, -1..2i32, prop::option::of(30..200u64));
    (size, rest).prop_map(|((cpus, gpus, tasks, kind, ports), (leaf, uid, priority, span))| {
        let job = request(LEAVES[leaf], &format!("cpus:{cpus};gpus:{gpus}")).with_shape(|shape| {
            shape.together = if kind < 2 { tasks } else { 1 };
            shape.one_per_host = kind == 0;
            shape.ports = ports;
            shape.span = span.map(Duration::from_secs);
        });
        (job.by_user(uid).with_priority(priority), tasks)
    })
}

fn scenario() -> impl Strategy<Value = Scenario> {
    let agent =
        (3..12u32, 0..7u32).prop_map(|(cpus, gpus)| format!("cpus:{cpus};gpus:{gpus};ports:[1-3]"));
    let agents = prop::collection::vec(agent, 1..4);
    let jobs = prop::collection::vec(job(), 1..16);
    (queue_file(), agents, jobs, any::<u64>())
        .prop_map(|(queue_file, agents, jobs, seed)| Scenario { queue_file, agents, jobs, seed })
}

impl TestCluster {
    fn is_gang(&self, job: JobId) -> bool {
        self.request_of(job).shape.together > 1
    }

    /// What the running tasks that pass `filter` use together.
    fn used_by(&self, filter: impl Fn(&JobRequest, &Placed) -> bool) -> Quantities {
        let tasks = self.running.iter().map(|(id, placed)| (self.request_of(id.job), placed));
        tasks
            .filter(|(job, placed)| filter(job, placed))
            .flat_map(|(job, _)| job.shape.resources.iter())
            .collect()
    }

    /// Ends that task, or its whole gang.
    fn release_with_gang(&mut self, id: TaskId) {
        let ends = |other: &TaskId| *other == id || (self.is_gang(id.job) && other.job == id.job);
        let tasks: Vec<TaskId> = self.running.keys().copied().filter(ends).collect();
        for task in tasks {
            self.release(task);
        }
    }
}

impl Scenario {
    fn cluster(&self) -> TestCluster {
        let agents: Vec<&str> = self.agents.iter().map(String::as_str).collect();
        TestCluster::new(&self.queue_file, &agents)
    }

    /// Runs a pass, and checks its decisions against the test cluster's own record.
    fn schedule_and_check(&self, cluster: &mut TestCluster) {
        for decision in cluster.decide() {
            let Decision::Place(tasks) = decision else { continue };
            let shape = &cluster.request_of(tasks[0].0.job).shape;
            assert_eq!(tasks.len() as u32, shape.together, "a gang is placed in part");
            let hosts: BTreeSet<_> = tasks.iter().map(|(_, placed)| &placed.agent).collect();
            assert!(!shape.one_per_host || hosts.len() == tasks.len());
            assert!(tasks.iter().all(|(_, placed)| placed.ports.len() == usize::from(shape.ports)));
        }
        for id in cluster.evicted.iter().filter(|id| cluster.is_gang(id.job)) {
            let mut members = cluster.running.keys().filter(|other| other.job == id.job);
            assert!(
                members.all(|member| cluster.evicted.contains(member)),
                "a gang is evicted in part"
            );
        }
        for queue in &queues(&self.queue_file).0 {
            let used = cluster.used_by(|job, _| job.queue.starts_with(&queue.name));
            assert!(queue.max.iter().all(|(name, max)| used.get(name) <= max), "a max is exceeded");
        }
        for uid in 0..2 {
            let used = cluster.used_by(|job, _| job.queue == "root.b" && job.uid == uid);
            assert!(used.gpus() <= 3, "a max_per_user is exceeded");
        }
        for (offer, number) in self.agents.iter().zip(1..) {
            let used = cluster.used_by(|_, placed| *placed.agent == format!("node{number}"));
            assert!(amounts(offer).covers(&used), "an agent is overfilled");
        }
        let mut ports = BTreeSet::new();
        for placed in cluster.running.values() {
            for port in &placed.ports {
                assert!(ports.insert((&placed.agent, port)), "a port is given out twice");
            }
        }
    }

    /// Whether the agents and the queues' limits would take the job if nothing else ran.
    fn can_ever_run(&self, job: &JobRequest) -> bool {
        let shape = &job.shape;
        let tasks_that_fit = self.agents.iter().map(|offer| {
            let by_ports = if shape.ports > 0 { 3 } else { u32::MAX };
            let by_host = if shape.one_per_host { 1 } else { u32::MAX };
            amounts(offer).count_of(&shape.resources).min(by_ports).min(by_host)
        });
        let gpus = shape.resources.get(GPUS).times(shape.together);
        let queues = queues(&self.queue_file);
        let above = queues.0.iter().filter(|queue| job.queue.starts_with(&queue.name));
        let mut limits = above
            .flat_map(|queue| std::iter::once(&queue.max).chain(&queue.max_per_user))
            .flat_map(|limits| limits.iter());
        tasks_that_fit.sum::<u32>() >= shape.together && limits.all(|(_, limit)| gpus <= limit)
    }
}

/// The best victims by the documented rules, found by trying every set.
///
/// `running` has the CPUs and the priority, 0 or 1, of each task on a full agent, the oldest first.
/// Their queue is guaranteed `guaranteed` CPUs. The result indexes `running`, the newest first.
fn best_victims(running: &[(u32, i32)], guaranteed: u32, asked: u32) -> Vec<usize> {
    let total: u32 = running.iter().map(|(cpus, _)| cpus).sum();
    let cpus_from_priority = |set: &[usize], lowest: i32| -> u32 {
        let tasks = set.iter().map(|&index| running[index]);
        tasks.filter(|(_, priority)| *priority >= lowest).map(|(cpus, _)| cpus).sum()
    };
    let is_allowed = |set: &Vec<usize>| {
        let freed = cpus_from_priority(set, 0);
        // The largest victim goes last, and its queue must still be borrowing just before that.
        let largest = set.iter().map(|&index| running[index].0).max().unwrap_or(0);
        freed >= asked && total - freed + largest > guaranteed
    };
    let cost = |set: &Vec<usize>| {
        (cpus_from_priority(set, 1), cpus_from_priority(set, 0), set.len(), Reverse(set.clone()))
    };
    let set_from_bits = |bits: u32| -> Vec<usize> {
        (0..running.len()).rev().filter(|index| bits >> index & 1 == 1).collect()
    };
    let sets = (0..1u32 << running.len()).map(set_from_bits);
    sets.filter(is_allowed).min_by_key(cost).unwrap_or_default()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Users of the Volcano scheduler have seen two queues evict each other forever.
    #[test]
    fn evictions_stop_even_if_no_task_ever_finishes(scenario in scenario()) {
        let mut cluster = scenario.cluster();
        let mut random = fastrand::Rng::with_seed(scenario.seed);
        for (job, tasks) in &scenario.jobs {
            cluster.submit_tasks(job.clone(), *tasks);
            scenario.schedule_and_check(&mut cluster);
        }
        // A task that one pass backfills can be the next one's victim.
        let mut quiet_passes = 0;
        for _ in 0..200 {
            cluster.advance(31);
            scenario.schedule_and_check(&mut cluster);
            let Some(&victim) = random.choice(&cluster.evicted) else {
                quiet_passes += 1;
                if quiet_passes == 3 {
                    break;
                }
                continue;
            };
            quiet_passes = 0;
            cluster.release_with_gang(victim);
            scenario.schedule_and_check(&mut cluster);
        }
        prop_assert_eq!(quiet_passes, 3);
    }

    #[test]
    fn every_job_that_can_fit_runs_in_the_end(scenario in scenario()) {
        let mut cluster = scenario.cluster();
        let mut random = fastrand::Rng::with_seed(scenario.seed);
        let mut unsubmitted = scenario.jobs.iter();
        for _ in 0..2000 {
            if let Some(id) = random.choice(cluster.running.keys().copied())
                && random.u32(..3) == 0
            {
                cluster.release_with_gang(id);
            } else if let Some((job, tasks)) = unsubmitted.next() {
                cluster.submit_tasks(job.clone(), *tasks);
            }
            cluster.advance(random.u64(..20));
            scenario.schedule_and_check(&mut cluster);
            if cluster.running.is_empty() && unsubmitted.len() == 0 {
                break;
            }
        }
        prop_assert!(cluster.running.is_empty());
        for ((job, _), id) in scenario.jobs.iter().zip(1..) {
            let has_run = cluster.scheduler.waiting(id) == 0;
            prop_assert_eq!(has_run, scenario.can_ever_run(job), "job {}", id);
        }
        let nothing = Quantities::default();
        prop_assert!(cluster.scheduler.queue_use().all(|queue| *queue.used == nothing));
    }

    #[test]
    fn the_victims_are_the_cheapest_of_all_sets_that_the_rules_allow(
        running in prop::collection::vec((1..5u32, 0..2i32), 1..8),
        (guaranteed, asked) in (0..10u32, 1..10u32),
    ) {
        let total: u32 = running.iter().map(|(cpus, _)| cpus).sum();
        let file = format!(
            "queues: [{{name: a, guaranteed: {{cpus: {guaranteed}}}}}, \
             {{name: b, guaranteed: {{cpus: 9}}}}]"
        );
        let mut cluster = TestCluster::new(&file, &[&format!("{CPUS}:{total}")]);
        for &(cpus, priority) in &running {
            let job = request("a", &format!("cpus:{cpus}")).with_priority(priority);
            cluster.add_running(job, &["node1"]);
        }
        cluster.submit(request("b", &format!("cpus:{asked}")));
        cluster.schedule_after_delay();
        let victims = cluster.evicted.iter().rev();
        let chosen: Vec<usize> = victims.map(|id| id.job as usize - 1).collect();
        prop_assert_eq!(chosen, best_victims(&running, guaranteed, asked));
    }
}
