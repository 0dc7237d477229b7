//! The size of the simulated cluster, its queues, and the jobs that users submit to them.

use std::{num::NonZeroU32, time::Duration};

use super::store::Store;
use crate::{
    files::{queues, yaml},
    master::cluster::Settings,
    model::{
        Gang, Gpu, GpuSample, Image, JobSpec, Placement, Resources, Samples, TaskSpec, Throttle,
        Time, User, Warning,
    },
};

pub const AGENTS: usize = 2;
/// The `max` of the queue `b`.
pub const MAX_GPUS_OF_B: usize = 4;

pub fn settings() -> Settings {
    let file = format!(
        "{{preemption_delay: 0, idle_limit: 100ms, preempt_by_priority: true, \
         queues: [{{name: default}}, {{name: a, guaranteed: {{gpus: 4}}}}, \
         {{name: b, guaranteed: {{gpus: 2}}, max: {{gpus: {MAX_GPUS_OF_B}}}}}]}}"
    );
    Settings {
        agent_timeout: Duration::from_secs(10),
        has_peers: false,
        keep_environments: Duration::from_secs(20),
        idle_after: Duration::ZERO,
        gang_patience: Duration::from_secs(1),
        queues: queues::interpret(&yaml::parse(&file).unwrap()).unwrap().into(),
    }
}

pub const THROTTLE_LIMIT: NonZeroU32 = NonZeroU32::new(2).unwrap();

/// The owner of every job.
pub fn user() -> User {
    User { name: "ana".into(), uid: 1000, gid: 1000, groups: Vec::new() }
}

/// A random job that is small enough to run once every agent is back and idle.
pub fn job(random: &mut fastrand::Rng, store: &Store, now: Time, has_old_agent: bool) -> JobSpec {
    let gang = (random.u32(..3) == 0).then(|| Gang {
        is_hard: random.bool(),
        timeout: random.bool().then_some(Duration::from_secs(5)),
        one_per_host: random.bool(),
    });
    // Most tasks are small, so that several often share a host.
    let gpus = if random.bool() { 1 } else { random.u32(..if gang.is_some() { 3 } else { 4 }) };
    let shape = format!("cpus:0.{};gpus:{gpus}", random.u32(1..10));
    // Only one agent may be new enough for these.
    let may_warn = gang.is_none() || !has_old_agent;
    let warning = Warning { signal: libc::SIGUSR1, before: Duration::ZERO };
    let task = TaskSpec {
        command: vec!["true".into()],
        workdir: "/".into(),
        environment: vec![format!("SHELL={}", random.u32(..3)).as_str().into()],
        resources: shape.parse::<Resources>().unwrap().total(),
        time_limit: random.bool().then(|| Duration::from_secs(random.u64(1..60))),
        warning: (may_warn && random.u32(..4) == 0).then_some(warning),
        image: (random.u32(..4) == 0).then(|| image(random)),
        ..TaskSpec::default()
    };
    let mut earlier_jobs = |one_in: u32| {
        let live = store.jobs.values().filter(|job| !job.status.state.has_ended());
        live.map(|job| job.id).filter(|_| random.u32(..one_in) == 0).collect()
    };
    let placement = Placement {
        gang,
        after: earlier_jobs(14),
        after_any: earlier_jobs(40),
        after_failure: earlier_jobs(60),
        ports: random.u16(..2),
        is_exclusive: gang.is_none() && gpus > 0 && random.u32(..20) == 0,
        hold: random.u32(..20) == 0,
        begin: (random.u32(..20) == 0).then(|| now.plus(Duration::from_secs(5))),
        throttle: (random.u32(..5) == 0)
            .then(|| Throttle { name: "shared".into(), limit: THROTTLE_LIMIT }),
        priority: -i32::from(random.u32(..3) == 0),
        reservation: random
            .choice(store.reservations.keys())
            .filter(|_| random.u32(..3) == 0)
            .cloned(),
        ..Placement::default()
    };
    JobSpec {
        task_count: random.u32(1 + u32::from(gang.is_some())..=AGENTS as u32),
        retries: random.u32(..2),
        resumes: random.u32(..2),
        requeue: random.u32(..4) > 0,
        allocates: gang.is_some_and(|gang| gang.is_hard) && !has_old_agent && random.bool(),
        queue: queue(random),
        placement,
        ..JobSpec::new(random.u64(..).to_string(), task)
    }
}

fn image(random: &mut fastrand::Rng) -> Image {
    let source = format!("example.com/image{}", random.u32(..3)).try_into().unwrap();
    Image { source, login: None, entrypoint: None, pulls_anew: random.u32(..4) == 0 }
}

pub fn queue(random: &mut fastrand::Rng) -> String {
    format!("root.{}", ["default", "a", "b"][random.usize(..3)])
}

/// Whoever has this GPU uses it.
pub const BUSY_GPU: &str = "node0-gpu2";
/// And of this one nothing is known.
pub const UNKNOWN_GPU: &str = "node1-gpu2";

pub fn samples(random: &mut fastrand::Rng, gpus: &[Gpu]) -> Samples {
    let sample = |gpu: &Gpu| {
        let utilization = match gpu.uuid.as_str() {
            BUSY_GPU => Some(random.u32(2..=100)),
            UNKNOWN_GPU => None,
            _ => Some(random.u32(..=1)),
        };
        (gpu.uuid.clone(), GpuSample { utilization, ..Default::default() })
    };
    Samples { gpus: gpus.iter().map(sample).collect(), ..Default::default() }
}
