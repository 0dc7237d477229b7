//! What holds for any queues, agents and jobs.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::model::{CPUS, GPUS};

const LEAVES: [&str; 4] = ["a", "b", "p.c", "p.d"];

#[derive(Clone, Debug)]
struct Scenario {
    queue_file: String,
    agents: Vec<String>,
    jobs: Vec<(JobRequest, u32)>,
    seed: u64,
}

fn queue_file() -> impl Strategy<Value = String> {
    let limits = (prop::option::of(0..5u32), prop::option::weighted(0.3, 0..4u32));
    (prop::array::uniform6(limits), 1..4u32).prop_map(|(all, weight)| {
        let least = |n: usize| all[n].0.unwrap_or(0);
        let floors = [0, 0, 0, 0, least(2) + least(3), (0..5).map(least).sum::<u32>()];
        let [a, b, c, d, p, root] = std::array::from_fn(|n| {
            let guaranteed = all[n].0.map(|g| format!("guaranteed: {{gpus: {}}},", floors[n] + g));
            let max = all[n].1.map(|more| format!("max: {{gpus: {}}},", floors[n] + least(n) + more));
            guaranteed.unwrap_or_default() + &max.unwrap_or_default()
        });
        format!(
            "{{{root} queues: [{{{a} name: a, weight: {weight}}}, {{{b} name: b, max_per_user: {{gpus: 3}}}}, \
             {{{p} name: p, queues: [{{{c} name: c}}, {{{d} name: d}}]}}]}}"
        )
    })
}

fn job() -> impl Strategy<Value = (JobRequest, u32)> {
    let size = (1..4u32, 0..5u32, 1..4u32, 0..4u32, 0..2u16);
    let rest = (0..4usize, 0..2u32, -1..2i32, prop::option::of(30..200u64));
    (size, rest).prop_map(|((cpus, gpus, tasks, kind, ports), (leaf, uid, priority, span))| {
        let ask = ask(LEAVES[leaf], &format!("cpus:{cpus};gpus:{gpus}")).shaped(|shape| {
            (shape.together, shape.one_per_host) = (if kind < 2 { tasks } else { 1 }, kind == 0);
            (shape.ports, shape.span) = (ports, span.map(Duration::from_secs));
        });
        (ask.by(uid).with_priority(priority), tasks)
    })
}

fn scenario() -> impl Strategy<Value = Scenario> {
    let agent =
        (3..12u32, 0..7u32).prop_map(|(cpus, gpus)| format!("cpus:{cpus};gpus:{gpus};ports:[1-3]"));
    let (agents, jobs) = (prop::collection::vec(agent, 1..4), prop::collection::vec(job(), 1..16));
    (queue_file(), agents, jobs, any::<u64>())
        .prop_map(|(queue_file, agents, jobs, seed)| Scenario { queue_file, agents, jobs, seed })
}

impl Scenario {
    fn lab(&self) -> Lab {
        Lab::new(&self.queue_file, &self.agents.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn sum(lab: &Lab, counts: impl Fn(&JobRequest, &Placed) -> bool) -> Quantities {
        let tasks = lab.running.iter().map(|(id, at)| (&lab.asks[id.job as usize - 1], at));
        tasks
            .filter(|(ask, at)| counts(ask, at))
            .flat_map(|(ask, _)| ask.shape.resources.iter())
            .collect()
    }

    /// Checks the decisions against the lab's own record, and says how many were evictions.
    fn checked_step(&self, lab: &mut Lab) -> usize {
        let mut evictions = 0;
        for decision in lab.decide() {
            match decision {
                Decision::Place(tasks) => {
                    let shape = &lab.asks[tasks[0].0.job as usize - 1].shape;
                    assert_eq!(tasks.len() as u32, shape.together, "a gang is placed in part");
                    let hosts: BTreeSet<_> = tasks.iter().map(|(_, at)| &at.agent).collect();
                    assert!(!shape.one_per_host || hosts.len() == tasks.len());
                    assert!(tasks.iter().all(|(_, at)| at.ports.len() == usize::from(shape.ports)));
                }
                Decision::Evict { .. } => evictions += 1,
            }
        }
        for id in lab.evicted.iter().filter(|id| lab.asks[id.job as usize - 1].shape.together > 1) {
            let mut members = lab.running.keys().filter(|other| other.job == id.job);
            assert!(
                members.all(|member| lab.evicted.contains(member)),
                "a gang is evicted in part"
            );
        }
        for queue in &queues(&self.queue_file).0 {
            let used = Self::sum(lab, |ask, _| ask.queue.starts_with(&queue.name));
            assert!(queue.max.iter().all(|(name, most)| used.get(name) <= most), "a max is passed");
        }
        for uid in 0..2 {
            assert!(Self::sum(lab, |ask, _| ask.queue == "root.b" && ask.uid == uid).gpus() <= 3);
        }
        for (offer, n) in self.agents.iter().zip(1..) {
            let used = Self::sum(lab, |_, at| *at.agent == format!("node{n}"));
            assert!(amounts(offer).covers(&used), "an agent is overfilled");
        }
        let mut ports = BTreeSet::new();
        assert!(
            lab.running.values().all(|at| at.ports.iter().all(|p| ports.insert((&at.agent, p))))
        );
        evictions
    }

    fn can_ever_run(&self, ask: &JobRequest) -> bool {
        let (shape, queues) = (&ask.shape, queues(&self.queue_file));
        let places = self.agents.iter().map(|offer| {
            let by_ports = if shape.ports > 0 { 3 } else { u32::MAX };
            let by_host = if shape.one_per_host { 1 } else { u32::MAX };
            amounts(offer).count_of(&shape.resources).min(by_ports).min(by_host)
        });
        let gpus = shape.resources.get(GPUS).times(shape.together);
        let mut above = queues.0.iter().filter(|queue| ask.queue.starts_with(&queue.name));
        places.sum::<u32>() >= shape.together
            && above.all(|q| {
                q.max
                    .iter()
                    .chain(q.max_per_user.iter().flat_map(|m| m.iter()))
                    .all(|m| gpus <= m.1)
            })
    }
}

/// Ends that task, or its whole gang.
fn end(lab: &mut Lab, id: TaskId) {
    let is_gang = lab.asks[id.job as usize - 1].shape.together > 1;
    let tasks =
        lab.running.keys().filter(|other| **other == id || (is_gang && other.job == id.job));
    tasks.copied().collect::<Vec<_>>().into_iter().for_each(|id| lab.release(id));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Volcano's users have seen two queues evict each other for ever.
    #[test]
    fn evictions_stop_even_if_no_task_ever_finishes(scenario in scenario()) {
        let (mut lab, mut random) = (scenario.lab(), fastrand::Rng::with_seed(scenario.seed));
        for (ask, tasks) in &scenario.jobs {
            lab.submit_many(ask.clone(), *tasks);
            scenario.checked_step(&mut lab);
        }
        let is_at_rest = (0..200).any(|_| {
            lab.pass(31);
            scenario.checked_step(&mut lab);
            let victim = random.choice(&lab.evicted).copied();
            victim.inspect(|&id| {
                end(&mut lab, id);
                scenario.checked_step(&mut lab);
            }).is_none()
        });
        prop_assert!(is_at_rest);
    }

    #[test]
    fn every_job_that_can_fit_runs_in_the_end(scenario in scenario()) {
        let (mut lab, mut random) = (scenario.lab(), fastrand::Rng::with_seed(scenario.seed));
        let mut jobs = scenario.jobs.iter();
        for _ in 0..2000 {
            match random.choice(lab.running.keys().copied()).filter(|_| random.u32(..3) == 0) {
                Some(id) => end(&mut lab, id),
                None => jobs.next().into_iter().for_each(|(ask, tasks)| _ = lab.submit_many(ask.clone(), *tasks)),
            }
            lab.pass(random.u64(..20));
            scenario.checked_step(&mut lab);
            if lab.running.is_empty() && jobs.len() == 0 {
                break;
            }
        }
        prop_assert!(lab.running.is_empty());
        for ((ask, _), id) in scenario.jobs.iter().zip(1..) {
            prop_assert_eq!(lab.scheduler.waiting(id) == 0, scenario.can_ever_run(ask), "job {}", id);
        }
        prop_assert!(lab.scheduler.queue_use().all(|queue| *queue.used == Quantities::default()));
    }

    #[test]
    fn the_victims_are_the_cheapest_of_all_sets_that_the_rules_allow(
        running in prop::collection::vec((1..5u32, 0..2i32), 1..8),
        (kept, asked) in (0..10u32, 1..10u32),
    ) {
        let total: u32 = running.iter().map(|task| task.0).sum();
        let file = format!("queues: [{{name: a, guaranteed: {{cpus: {kept}}}}}, {{name: b, guaranteed: {{cpus: 9}}}}]");
        let mut lab = Lab::new(&file, &[&format!("{CPUS}:{total}")]);
        for &(cpus, priority) in &running {
            lab.runs(ask("a", &format!("cpus:{cpus}")).with_priority(priority), &["node1"]);
        }
        lab.submit(ask("b", &format!("cpus:{asked}")));
        lab.step_after_delay();
        let sets = (0..1u32 << running.len()).map(|bits| (0..running.len()).rev().filter(|n| bits >> n & 1 == 1).collect::<Vec<_>>());
        let taken = |set: &[usize], lowest: i32| set.iter().filter(|&&n| running[n].1 >= lowest).map(|&n| running[n].0).sum::<u32>();
        let is_allowed = |set: &Vec<usize>| {
            let largest = set.iter().map(|&n| running[n].0).max().unwrap_or(0);
            taken(set, 0) >= asked && total - taken(set, 0) + largest > kept
        };
        let best = sets.filter(is_allowed).min_by_key(|set| (taken(set, 1), taken(set, 0), set.len(), std::cmp::Reverse(set.clone())));
        let chosen: Vec<usize> = lab.evicted.iter().rev().map(|id| id.job as usize - 1).collect();
        prop_assert_eq!(chosen, best.unwrap_or_default());
    }
}
