//! The flags that describe a job.

mod file;
mod registry_login;
mod root;
mod spec;

use std::{
    ffi::OsString, num::NonZeroU32, os::unix::ffi::OsStringExt, path::PathBuf, time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};

use self::root::RootFlags;
use crate::model::{
    CPUS, GPUS, JobId, MEM, MIG_PREFIX, OsText, Resources, Scalar,
    units::{parse_duration, parse_size},
};

/// With its zeros, which override a file.
type Listed = Vec<(String, Scalar)>;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GangKind {
    Hard,
    Soft,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Job")]
pub struct JobFlags {
    /// Whole GPUs for each task [default: 0]
    #[arg(long, value_name = "N", value_parser = gpus, allow_negative_numbers = true)]
    gpus: Option<Scalar>,
    /// That fraction of one GPU, shared only with your own tasks; its memory is not fenced
    #[arg(long, value_name = "F", value_parser = share, conflicts_with_all = ["gpus", "mig"])]
    gpu_share: Option<Scalar>,
    /// One MIG instance of this profile, such as 1g.10gb
    #[arg(long, value_name = "PROFILE", conflicts_with = "gpus")]
    mig: Option<String>,
    /// Only GPUs whose model's name contains this
    #[arg(long, value_name = "TEXT")]
    gpu_model: Option<String>,
    /// Only GPUs with at least this much memory, by the size that they are sold as
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    gpu_mem: Option<Scalar>,
    /// CPUs reserved for each task, and its weight; idle CPU may be used too [default: 1]
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    cpus: Option<Scalar>,
    /// A hard cap on each task's CPU use
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    cpu_limit: Option<Scalar>,
    /// Memory reserved for each task, and its hard limit, as in 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = memory, allow_negative_numbers = true)]
    mem: Option<Scalar>,
    /// Any scalar resources for each task, as in `cpus:2;licences:1`
    #[arg(long, value_name = "TEXT", value_parser = resources)]
    resources: Option<Listed>,
    /// Host ports for each task, given as BERTH_PORTS [default: 0]
    #[arg(long, value_name = "N")]
    ports: Option<u16>,
    /// A name that everyone can see [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// Set a variable; may be repeated
    #[arg(short, long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<OsText>,
    /// Where the command runs [default: here, or the image's directory]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Also append the output to this file; %j is the job, and %t the task's index
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// How many tasks of this shape, numbered from 0 [default: 1]
    #[arg(long, value_name = "N", value_parser = count)]
    tasks: Option<NonZeroU32>,
    /// How many of them may run at once [default: all]
    #[arg(long, value_name = "N", value_parser = count)]
    max_running: Option<NonZeroU32>,
    /// Start all tasks together; at the timeout a hard gang fails, and a soft one goes on task by task
    #[arg(long, value_name = "KIND", ignore_case = true)]
    gang: Option<GangKind>,
    /// How long a gang may wait for its first start [default: for ever]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    gang_timeout: Option<Duration>,
    /// A hard gang of N tasks, one to a host
    #[arg(long, value_name = "N", value_parser = count)]
    nodes: Option<NonZeroU32>,
    /// The queue, with or without `root.` [default: root.default]
    #[arg(long, value_name = "Q")]
    queue: Option<String>,
    /// Higher goes first within the queue [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Run only on this agent
    #[arg(long, value_name = "AGENT")]
    on: Option<String>,
    /// Start once these jobs have completed, and fail if one does not
    #[arg(long, value_name = "JOB", value_delimiter = ',', value_parser = job_id)]
    after: Vec<JobId>,
    /// End each task after this long, as in 90s, 2h30m or 3d
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    time: Option<Duration>,
    /// How long a task has between SIGTERM and SIGKILL [default: 30s]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// New attempts for a task that fails [default: 0]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Do not start a task again after it was preempted, or its host rebooted or was removed
    #[arg(long)]
    no_requeue: bool,
    /// A YAML job: its keys are these flags and `command`, and flags override it
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    root: RootFlags,
    /// The program and its arguments; no shell reads them
    #[arg(required_unless_present_any = ["file", "image"], trailing_var_arg = true, help_heading = "Arguments")]
    command: Vec<OsString>,
}

impl JobFlags {
    /// Takes from `other` what these leave open.
    pub fn or(self, other: Self) -> Self {
        fn either<T>(first: Vec<T>, second: Vec<T>) -> Vec<T> {
            if first.is_empty() { second } else { first }
        }
        Self {
            gpus: self.gpus.or(other.gpus),
            gpu_share: self.gpu_share.or(other.gpu_share),
            mig: self.mig.or(other.mig),
            gpu_model: self.gpu_model.or(other.gpu_model),
            gpu_mem: self.gpu_mem.or(other.gpu_mem),
            cpus: self.cpus.or(other.cpus),
            cpu_limit: self.cpu_limit.or(other.cpu_limit),
            mem: self.mem.or(other.mem),
            resources: self.resources.or(other.resources),
            ports: self.ports.or(other.ports),
            name: self.name.or(other.name),
            env: [other.env, self.env].concat(),
            workdir: self.workdir.or(other.workdir),
            output: self.output.or(other.output),
            tasks: self.tasks.or(other.tasks),
            max_running: self.max_running.or(other.max_running),
            gang: self.gang.or(other.gang),
            gang_timeout: self.gang_timeout.or(other.gang_timeout),
            nodes: self.nodes.or(other.nodes),
            queue: self.queue.or(other.queue),
            priority: self.priority.or(other.priority),
            on: self.on.or(other.on),
            after: either(self.after, other.after),
            time: self.time.or(other.time),
            grace: self.grace.or(other.grace),
            retries: self.retries.or(other.retries),
            no_requeue: self.no_requeue || other.no_requeue,
            file: None,
            root: self.root.or(other.root),
            command: either(self.command, other.command),
        }
    }

    /// Several flags can say the same thing, and the one on the command line wins.
    fn give_way_to(&mut self, flags: &Self) {
        self.nodes = self.nodes.map(|nodes| flags.tasks.unwrap_or(nodes));
        self.tasks.take_if(|_| flags.nodes.is_some());
        let mut given: Vec<&str> =
            flags.resources.iter().flatten().map(|(name, _)| &**name).collect();
        given.extend(flags.amounts().iter().filter_map(|(name, flag)| flag.and(Some(name))));
        let is_gpu = |name: &str| name == GPUS || name.starts_with(MIG_PREFIX);
        let gives_gpus = flags.mig.is_some() || given.iter().any(|name| is_gpu(name));
        let is_given = |name: &str| given.contains(&name) || (gives_gpus && is_gpu(name));
        self.cpus.take_if(|_| is_given(CPUS));
        self.mem.take_if(|_| is_given(MEM));
        if gives_gpus {
            (self.gpus, self.gpu_share, self.mig) = (None, None, None);
        }
        if let Some(resources) = &mut self.resources {
            resources.retain(|(name, _)| !is_given(name));
        }
    }

    fn amounts(&self) -> [(&'static str, Option<Scalar>); 3] {
        [(CPUS, self.cpus), (GPUS, self.gpus.or(self.gpu_share)), (MEM, self.mem)]
    }
}

fn gpus(text: &str) -> Result<Scalar> {
    let amount: Scalar = text.parse().ok().context("expected a whole number, such as 2")?;
    if amount.as_whole().is_none() {
        bail!("GPUs are granted whole; ask for part of one with --gpu-share or --mig");
    }
    Ok(amount)
}

fn share(text: &str) -> Result<Scalar> {
    let amount = positive(text)?;
    ensure!(amount < Scalar::ONE, "a share is less than 1; ask for whole GPUs with --gpus");
    Ok(amount)
}

fn count(text: &str) -> Result<NonZeroU32> {
    text.parse().ok().context("expected a whole number, of at least 1")
}

fn job_id(text: &str) -> Result<JobId> {
    text.trim().parse().ok().context("expected a job's id, such as 42")
}

fn positive(text: &str) -> Result<Scalar> {
    let amount: Scalar = text.parse()?;
    ensure!(amount > Scalar::ZERO, "it must be more than 0");
    Ok(amount)
}

fn memory(text: &str) -> Result<Scalar> {
    let size = parse_size(text)?;
    ensure!(size >= Scalar::ONE, "the least is 1M; leave the flag out for no limit");
    Ok(size)
}

fn resources(text: &str) -> Result<Listed> {
    let resources: Resources = text.parse()?;
    ensure!(
        resources.ports().next().is_none(),
        "a job can ask for scalars only; ask for `ports` with --ports"
    );
    if let Some((name, ..)) = resources.scalars().find(|(_, role, _)| role.queue().is_some()) {
        bail!("`{name}` has a role, which only an agent's resources can have");
    }
    Ok(resources.scalars().map(|(name, _, amount)| (name.to_owned(), amount)).collect())
}

fn variable(text: OsString) -> Result<OsText> {
    Some(OsText(text.into_vec()))
        .filter(|entry| entry.as_variable().is_some())
        .context("expected NAME=value")
}
