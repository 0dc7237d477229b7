//! Turns the options of `sbatch` into the flags of `berth submit`, and into the job's variables.

use anyhow::{Result, ensure};

use super::{
    allocation::{Batch, StepSignal},
    file_pattern::Files,
    hostlist,
    job_options::JobOptions,
    layout::{Request, Share},
    mail,
    node::Node,
    values,
    variables::Variables,
};
use crate::{
    cli::output::print::say,
    model::{DEFAULT_QUEUE, JobId, MEM, full_queue_name},
};

/// They only label a job, and become its tags.
const LABELS: [&str; 5] = ["account", "qos", "comment", "wckey", "mail-user"];
const MEMORY_OPTIONS: [(&str, &str); 3] = [
    ("mem", "SLURM_MEM_PER_NODE"),
    ("mem-per-cpu", "SLURM_MEM_PER_CPU"),
    ("mem-per-gpu", "SLURM_MEM_PER_GPU"),
];
/// Each is set, to the option's own text, only if that was given.
const ECHOED_OPTIONS: [(&str, &str); 14] = [
    ("reservation", "SLURM_JOB_RESERVATION"),
    ("account", "SLURM_JOB_ACCOUNT"),
    ("qos", "SLURM_JOB_QOS"),
    ("cpus-per-task", "SLURM_CPUS_PER_TASK"),
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("ntasks-per-node", "SLURM_NTASKS_PER_NODE"),
    ("gpus", "SLURM_GPUS"),
    ("gpus-per-node", "SLURM_GPUS_PER_NODE"),
    ("gpus-per-task", "SLURM_GPUS_PER_TASK"),
    ("ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"),
    ("gpu-bind", "SLURM_GPU_BIND"),
    ("distribution", "SLURM_DISTRIBUTION"),
    ("export", "SLURM_EXPORT_ENV"),
    ("dependency", "SLURM_JOB_DEPENDENCY"),
];

/// What the master has said.
pub struct Cluster {
    pub nodes: Vec<Node>,
    /// The first of those that `--partition` lists.
    pub partition: Option<String>,
    /// The jobs that `--dependency` means, each with the flag that waits for it.
    pub dependencies: Vec<(&'static str, JobId)>,
}

#[derive(Default)]
pub struct Translation {
    pub flags: Vec<String>,
    pub variables: Variables,
    pub batch: Batch,
}

impl Translation {
    pub fn of(options: &JobOptions, name: &str, cluster: &Cluster) -> Result<Self> {
        let mut job = Self::default();
        job.flag("name", Some(name));
        job.flag("queue", cluster.partition.as_ref());
        job.flag("workdir", options.text("chdir"));
        for label in LABELS {
            job.flag("tag", options.text(label).map(|value| format!("{label}={value}")));
        }
        for (option, variable) in ECHOED_OPTIONS {
            job.variables.set_some(variable, options.text(option));
        }
        job.variables.set("SLURM_JOB_NAME", name);
        job.batch.name = name.to_owned();
        options.value("clusters", values::clusters)?;
        job.variables.set_some("SLURM_OVERCOMMIT", options.has("overcommit").then_some(1));
        for when in options.value("mail-type", mail::notices)?.unwrap_or_default() {
            job.flag("notify", Some(when));
        }
        job.add_resources(options, cluster)?;
        job.add_start(options, cluster)?;
        job.add_end(options)?;
        Ok(job)
    }

    fn flag(&mut self, name: &str, value: Option<impl std::fmt::Display>) {
        self.flags.extend(value.map(|value| format!("--{name}={value}")));
    }

    fn switch(&mut self, name: &str, is_on: bool) {
        self.flags.extend(is_on.then(|| format!("--{name}")));
    }

    fn add_resources(&mut self, options: &JobOptions, cluster: &Cluster) -> Result<()> {
        let mut request = Request::of(options)?;
        let (named, candidates) = self.add_nodes(options, cluster)?;
        ensure!(
            named <= 1 || request.nodes.is_none_or(|nodes| nodes <= named),
            "Berth cannot add other nodes to those of --nodelist"
        );
        request.nodes = request.nodes.or((named > 0).then_some(named));
        let memory = Memory::of(options, &mut self.variables)?;
        let nodes = match request.node_count() {
            Some(nodes) => nodes,
            None => fewest_nodes(&request, &memory, &candidates)?,
        };
        if let Some(asked) = request.nodes.filter(|&asked| asked > nodes) {
            say(format_args!(
                "{}: Warning: can't run {nodes} processes on {asked} nodes, setting nnodes to {nodes}",
                options.program()
            ));
        }
        let shares = request.shares(nodes)?;
        let largest = shares[0];
        // Without any option for them, the queue's default for each GPU decides.
        let sets_cpus = largest.cpus > 1 || request.cpus_per_rank.is_some();
        self.flag("cpus", sets_cpus.then_some(largest.cpus));
        self.flag("gpus", (largest.gpus > 0).then_some(largest.gpus));
        self.flag("gpu-model", request.gpu_model().filter(|_| largest.gpus > 0));
        let mib = match options.value("mem", values::memory)? {
            Some(0) => whole_memory(&candidates, largest, cluster.partition.as_deref()),
            _ => memory.mib(largest),
        };
        self.flag("mem", (mib > 0).then(|| format!("{mib}M")));
        self.flag("nodes", (nodes > 1).then_some(nodes));
        self.switch("allocate", nodes > 1);
        let whole_host = |scope: &str| {
            ensure!(scope.is_empty(), "Berth keeps a host for one job, not for a user or a class");
            Ok(())
        };
        self.switch("exclusive", options.value("exclusive", whole_host)?.is_some());
        self.variables.set_some("SLURM_NTASKS SLURM_NPROCS", request.rank_count(nodes));
        self.batch.shares = shares;
        self.batch.has_rank_count = request.rank_count(nodes).is_some();
        self.batch.cpus_per_rank = request.cpus_per_rank;
        Ok(())
    }

    /// Returns how many nodes `--nodelist` names, and those that the job may run on.
    fn add_nodes<'a>(
        &mut self,
        options: &JobOptions,
        cluster: &'a Cluster,
    ) -> Result<(u32, Vec<&'a Node>)> {
        let known_hosts = |list: &str| {
            let hosts = hostlist::expand(list)?;
            let is_known =
                |host: &&String| cluster.nodes.iter().any(|node| node.agent.name == **host);
            match hosts.iter().find(|host| !is_known(host)) {
                Some(host) => anyhow::bail!("there is no agent {host}; see `berth agents`"),
                None => Ok(hosts),
            }
        };
        let mut named = options.value("nodelist", known_hosts)?.unwrap_or_default();
        named.sort();
        named.dedup();
        let mut excluded = options.value("exclude", known_hosts)?.unwrap_or_default();
        match &named[..] {
            [] => {}
            [only] => self.flag("on", Some(only)),
            _ => {
                let agents = cluster.nodes.iter().map(|node| &node.agent.name);
                excluded.extend(agents.filter(|name| !named.contains(name)).cloned());
            }
        }
        excluded.iter().for_each(|name| self.flag("exclude", Some(name)));
        let features = options.value("constraint", values::features)?.unwrap_or_default();
        features.iter().for_each(|name| self.flag("feature", Some(name)));
        let is_candidate = |Node { agent, .. }: &&Node| {
            (named.is_empty() || named.contains(&agent.name))
                && !excluded.contains(&agent.name)
                && features.iter().all(|name| agent.features.contains(name))
        };
        Ok((named.len() as u32, cluster.nodes.iter().filter(is_candidate).collect()))
    }

    fn add_start(&mut self, options: &JobOptions, cluster: &Cluster) -> Result<()> {
        options.value("kill-on-invalid-dep", |answer| {
            ensure!(
                answer.eq_ignore_ascii_case("yes"),
                "Berth cancels a job whose dependency cannot be met"
            );
            Ok(())
        })?;
        self.flag("reservation", options.text("reservation"));
        self.switch("hold", options.has("hold"));
        self.flag("begin", options.value("begin", values::begin)?);
        self.flag("priority", options.value("nice", values::priority)?);
        cluster.dependencies.iter().for_each(|(flag, id)| self.flag(flag, Some(id)));
        Ok(())
    }

    fn add_end(&mut self, options: &JobOptions) -> Result<()> {
        let limit = options.value("time", values::time_limit)?.flatten();
        self.flag("time", limit.map(|limit| format!("{}s", limit.as_secs())));
        self.switch("no-requeue", options.has("no-requeue"));
        let Some(end) = options.value("signal", values::end_signal)? else { return Ok(()) };
        let values::EndSignal { signal, mut seconds_before, .. } = end;
        // Slurm then sends it early in the job. At the very start, no handler would be set yet.
        if let Some(limit) = limit.filter(|limit| limit.as_secs() <= seconds_before.into()) {
            seconds_before = (limit.as_secs() / 2) as u32;
        }
        if end.is_for_script {
            self.flag("warn", Some(format!("{signal}@{seconds_before}s")));
        } else {
            self.batch.step_signal = Some(StepSignal { number: signal as i32, seconds_before });
        }
        Ok(())
    }
}

pub fn files(options: &JobOptions, default_output: Option<&str>) -> Result<Files> {
    let path =
        |text: &str| if text.eq_ignore_ascii_case("none") { "/dev/null" } else { text }.to_owned();
    // To srun, `all` is its own stream.
    let given = |name| options.text(name).filter(|path| *path != "all" || default_output.is_some());
    Ok(Files {
        input: given("input").map(path),
        output: given("output").or(default_output).map(path),
        error: given("error").map(path),
        appends: options.value("open-mode", values::open_mode)?.unwrap_or(false),
    })
}

/// In MiB, in the order of `MEMORY_OPTIONS`. All but one are 0.
struct Memory([u64; 3]);

impl Memory {
    fn of(options: &JobOptions, variables: &mut Variables) -> Result<Self> {
        ensure!(
            MEMORY_OPTIONS.iter().filter(|(option, _)| options.has(option)).count() <= 1,
            "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive."
        );
        let mut amounts = [0; 3];
        for ((option, variable), mib) in MEMORY_OPTIONS.into_iter().zip(&mut amounts) {
            *mib = options.value(option, values::memory)?.unwrap_or(0);
            variables.set_some(variable, (*mib > 0).then_some(*mib));
        }
        Ok(Self(amounts))
    }

    fn mib(&self, share: Share) -> u64 {
        let counts = [1, share.cpus, share.gpus].map(u64::from);
        self.0.iter().zip(counts).map(|(mib, count)| mib.saturating_mul(count)).max().unwrap_or(0)
    }
}

fn could_hold(node: &Node, share: Share, mib: u64) -> bool {
    let has = node.has();
    has.cpus >= share.cpus.into() && has.gpus >= share.gpus.into() && has.mib >= mib
}

/// The fewest of `candidates` that could hold the job. If none could, it waits for one host.
fn fewest_nodes(request: &Request, memory: &Memory, candidates: &[&Node]) -> Result<u32> {
    let gpus = request.gpus.as_ref().map(|gpus| gpus.count);
    let most = request.ranks.or(gpus).unwrap_or(1).min(candidates.len() as u32);
    for nodes in 1..=most {
        let share = request.shares(nodes)?[0];
        let fitting = candidates.iter().filter(|node| could_hold(node, share, memory.mib(share)));
        if fitting.count() >= nodes as usize {
            return Ok(nodes);
        }
    }
    Ok(1)
}

/// For `--mem=0`: all that the partition can use of the smallest node that could hold `share`.
fn whole_memory(candidates: &[&Node], share: Share, partition: Option<&str>) -> u64 {
    let queue = partition.map_or(DEFAULT_QUEUE.to_owned(), full_queue_name);
    let usable = |node: &&Node| {
        let amounts =
            node.offer.scalars().filter(|(name, role, _)| *name == MEM && role.admits(&queue));
        amounts.map(|(_, _, amount)| amount.thousandths()).sum::<u64>() / 1000
    };
    candidates.iter().filter(|node| could_hold(node, share, 0)).map(usable).min().unwrap_or(0)
}
