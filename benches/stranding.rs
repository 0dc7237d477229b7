//! Measures how many GPUs the scheduler's placement strands: `cargo bench --bench stranding -- FOLDER`.
//!
//! The folder has a trace, in two files with a header each. `hosts.csv` has the columns thousandths of a
//! CPU, MiB, GPUs, model and count. `default.csv` has the requests: thousandths of a CPU, MiB, GPUs,
//! thousandths of each GPU, and count.

// The library's modules are private, so they are built into this program, which uses a part of them.
#![allow(unused)]

#[path = "../src/files/mod.rs"]
mod files;
#[path = "../src/model/mod.rs"]
mod model;
#[path = "../src/scheduler/mod.rs"]
mod scheduler;

use std::{collections::BTreeMap, ops::Range, path::Path, sync::Arc};

use anyhow::{Context, Result};
use model::{CPUS, GPUS, GpuRequest, MEM, MonotonicTime, Quantities, Resources, Scalar, TaskId};
use scheduler::{AgentOffer, Decision, JobRequest, Scheduler, Shape};

/// The placement's constants were chosen with the seeds 1 to 10, so those would flatter it.
const SEEDS: Range<u64> = 11..31;
/// Requests are drawn until they have asked for this many percent of the GPUs.
const DEMAND: u64 = 130;
/// The unused hosts of this size are counted when the demand reaches this many percent.
const WHOLE_HOST: u64 = 8000;
const DEMAND_AT_COUNT: u64 = 80;

/// Thousandths of a CPU, of a MiB and of a GPU.
type Amounts = [u64; 3];
/// How many times more often than in the trace a request for so many thousandths of a GPU is drawn.
type Weight = fn(u64) -> usize;

const MIXES: [(&str, Weight); 4] = [
    ("the trace", |_| 1),
    ("shares four times as often", |gpus| if (1..1000).contains(&gpus) { 4 } else { 1 }),
    ("several GPUs ten times as often", |gpus| if gpus > 1000 { 10 } else { 1 }),
    ("no job of a whole host", |gpus| usize::from(gpus < WHOLE_HOST)),
];

fn quantities(amounts: Amounts) -> Quantities {
    [CPUS, MEM, GPUS]
        .into_iter()
        .zip(amounts.map(|amount| Scalar::from_thousandths(amount).unwrap_or(Scalar::MAX)))
        .collect()
}

fn request(amounts: Amounts) -> JobRequest {
    let gpu = GpuRequest { is_share: !amounts[2].is_multiple_of(1000), ..Default::default() };
    let shape = Shape { gpu, ..Shape::of(quantities(amounts)) };
    JobRequest {
        queue: "root.default".into(),
        uid: 1,
        priority: 0,
        precedence: 0,
        may_use_reservation: false,
        max_running: u32::MAX,
        shape: Arc::new(shape),
    }
}

/// Nothing ends, and a request that does not fit is dropped. Returns the percentage of the GPUs that has
/// been granted, and the count of whole hosts.
fn fill(hosts: &[Amounts], requests: &[Amounts], seed: u64) -> Result<(f64, usize)> {
    let mut scheduler = Scheduler::new(Arc::default());
    let mut unused = BTreeMap::new();
    for (number, &host) in hosts.iter().enumerate() {
        let offer: Resources = quantities(host).to_string().parse()?;
        scheduler.set_agent(&format!("node{number}"), AgentOffer::of(&offer));
        unused.insert(format!("node{number}"), host[2]);
    }
    let all: u64 = hosts.iter().map(|host| host[2]).sum();
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut asked, mut granted, mut whole_hosts) = (0, 0, 0);
    for job in 1.. {
        if asked * 100 >= all * DEMAND {
            break;
        }
        let amounts = *random.choice(requests).context("the trace has no requests")?;
        let task = TaskId { job, index: 0 };
        scheduler.add_job(job, request(amounts));
        scheduler.enqueue(task, MonotonicTime(0));
        if let [Decision::Place(tasks)] = &scheduler.schedule(MonotonicTime(0))[..] {
            granted += amounts[2];
            unused.remove(&*tasks[0].1.agent);
        } else {
            scheduler.withdraw(task);
            scheduler.remove_job(job);
        }
        let was_below = asked * 100 < all * DEMAND_AT_COUNT;
        asked += amounts[2];
        if was_below && asked * 100 >= all * DEMAND_AT_COUNT {
            whole_hosts = unused.values().filter(|&&gpus| gpus == WHOLE_HOST).count();
        }
    }
    Ok((100.0 * granted as f64 / all as f64, whole_hosts))
}

fn main() -> Result<()> {
    let folder = std::env::args()
        .skip(1)
        .find(|word| !word.starts_with("--"))
        .context("give a trace's folder")?;
    let open = |name| csv::Reader::from_path(Path::new(&folder).join(name)).context(name);
    let (mut hosts, mut requests) = (Vec::new(), Vec::new());
    for row in open("hosts.csv")?.deserialize() {
        let (cpus, mib, gpus, _, count): (u64, u64, u64, String, usize) = row?;
        hosts.extend(vec![[cpus, mib * 1000, gpus * 1000]; count]);
    }
    for row in open("default.csv")?.deserialize() {
        let (cpus, mib, gpus, of_each, count): (u64, u64, u64, u64, usize) = row?;
        requests.extend(vec![[cpus, mib * 1000, gpus * of_each]; count]);
    }
    for (name, weight) in MIXES {
        let mix: Vec<Amounts> =
            requests.iter().flat_map(|&request| vec![request; weight(request[2])]).collect();
        let runs = SEEDS.map(|seed| fill(&hosts, &mix, seed)).collect::<Result<Vec<_>>>()?;
        let granted = runs.iter().map(|run| run.0).sum::<f64>() / runs.len() as f64;
        let whole_hosts = runs.iter().map(|run| run.1).sum::<usize>() as f64 / runs.len() as f64;
        println!(
            "  {name:<40}{granted:>6.2}% granted, {whole_hosts:>4.0} whole hosts left at {DEMAND_AT_COUNT}%"
        );
    }
    Ok(())
}
