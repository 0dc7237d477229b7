//! The real state machines of the master and the agent, in one thread and on virtual time, through
//! seeded crashes, reboots, partitions, steps of the wall clock, and lost, repeated and delayed
//! messages. The agent's blocking work finishes late and in any order.
//!
//! `BERTH_SEEDS=FIRST..END` chooses the seeds; a failure names its own.

mod bug;
mod checks;
mod client_steps;
mod clock_steps;
mod fetches;
mod host;
mod host_steps;
mod job_changes;
mod network_steps;
mod reclaiming;
mod reservations;
mod store;
mod workload;
mod world;

use std::{ops::Range, panic::catch_unwind};

use self::{bug::Bug, world::World};

const STEPS_PER_SEED: usize = 520;

fn simulate(seed: u64, bug: Option<Bug>) -> World {
    let mut world = World::new(seed, bug);
    for _ in 0..STEPS_PER_SEED {
        world.random_step();
        world.check();
    }
    world.heal();
    world.check_at_rest();
    world
}

fn seeds() -> Range<u64> {
    let text = std::env::var("BERTH_SEEDS").unwrap_or("0..1000".into());
    let (first, end) = text.split_once("..").expect("BERTH_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn nothing_is_lost_or_doubled_whatever_fails() {
    let mut seen = std::collections::BTreeSet::new();
    for seed in seeds() {
        let world = catch_unwind(|| simulate(seed, None));
        let world =
            world.unwrap_or_else(|_| panic!("repeat this with BERTH_SEEDS={seed}..{}", seed + 1));
        // This reason for a kill is in no event: such tasks simply finish.
        if world.store.jobs.values().any(|job| job.status.is_completing) {
            seen.insert("ALLOCATION_ENDED".to_owned());
        }
        seen.extend(world.store.kinds_of_event);
        seen.extend(world.cases_checked.iter().map(|case| case.to_string()));
    }
    // A simulation in which nothing happens would pass too.
    for kind in [
        "TASK_FINISHED",
        "TASK_UNREACHABLE",
        "TASK_KILLING",
        "EXECUTOR_LOST",
        "AGENT_REBOOTED",
        "AGENT_REMOVED",
        "PREEMPTED",
        "GPU_BUSY",
        "HOST_FAULT",
        "GANG_MEMBER_FAILED",
        "GANG_TIMEOUT",
        "DEPENDENCY_FAILED",
        "TIME_LIMIT",
        "REQUEUED",
        "ALLOCATION_ENDED",
        "UPDATED",
        "HELD",
        "RELEASED",
        "IDLE",
        "GPU_IDLE",
        "preempted by priority",
        "preempted for a reservation",
        "started in a reservation",
        "started before a reservation",
        "placed after a fetch",
    ] {
        assert!(seen.contains(kind) || seeds().count() < 100, "no seed led to {kind}");
    }
}

#[test]
fn planted_bugs_are_caught() {
    for (bug, complaint) in [
        (Bug::RecoveryForgetsGpus, "is held twice"),
        (Bug::ArchiveIsNotKept, "is started twice"),
        (Bug::AnswerComesBeforeCommit, "is lost"),
        (Bug::EarlyKillIsDropped, "has missed its kill"),
        (Bug::TimersFollowWallClock, "has fired a timer"),
        (Bug::HostFaultCounts, "for its broken host"),
        (Bug::TimeLimitIsNotRepeated, "has missed its time limit"),
    ] {
        let failures =
            (0..1000).filter_map(|seed| catch_unwind(|| simulate(seed, Some(bug))).err());
        let mut messages = failures.filter_map(|failure| failure.downcast::<String>().ok());
        assert!(
            messages.any(|message| message.contains(complaint)),
            "no seed showed that something {complaint}"
        );
    }
}
