//! The size of the simulated cluster, its queues, and the jobs that users submit to them.

use std::time::Duration;

use super::store::Store;
use crate::{
    files::{queues, yaml},
    master::cluster::Settings,
    model::{Gang, JobSpec, Placement, Resources, TaskSpec},
};

pub const AGENTS: usize = 2;
/// The `max` of the queue `b`.
pub const MAX_GPUS_OF_B: usize = 4;

pub fn settings() -> Settings {
    let file = format!(
        "{{preemption_delay: 0, queues: [{{name: default}}, {{name: a, guaranteed: {{gpus: 4}}}}, \
         {{name: b, guaranteed: {{gpus: 2}}, max: {{gpus: {MAX_GPUS_OF_B}}}}}]}}"
    );
    Settings {
        agent_timeout: Duration::from_secs(10),
        has_peers: false,
        idle_after: Duration::ZERO,
        gang_patience: Duration::from_secs(1),
        queues: queues::interpret(&yaml::parse(&file).unwrap()).unwrap().into(),
    }
}

/// A random job that is small enough to run once every agent is back and idle.
pub fn job(random: &mut fastrand::Rng, store: &Store) -> JobSpec {
    let gang = (random.u32(..3) == 0).then(|| Gang {
        is_hard: random.bool(),
        timeout: random.bool().then_some(Duration::from_secs(5)),
        one_per_host: random.bool(),
    });
    // Most tasks are small, so that several often share a host.
    let gpus = if random.bool() { 1 } else { random.u32(..if gang.is_some() { 3 } else { 4 }) };
    let shape = format!("cpus:0.{};gpus:{gpus}", random.u32(1..10));
    let task =
        TaskSpec { resources: shape.parse::<Resources>().unwrap().total(), ..TaskSpec::default() };
    let live = store.jobs.values().filter(|job| !job.status.state.has_ended()).map(|job| job.id);
    let after = live.filter(|_| random.u32(..12) == 0).collect();
    JobSpec {
        task_count: random.u32(1 + u32::from(gang.is_some())..=AGENTS as u32),
        retries: random.u32(..2),
        requeue: random.u32(..4) > 0,
        queue: format!("root.{}", ["default", "a", "b"][random.usize(..3)]),
        placement: Placement { gang, after, ports: random.u16(..2), ..Placement::default() },
        ..JobSpec::new(random.u64(..).to_string(), task)
    }
}
