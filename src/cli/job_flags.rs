//! The flags that describe a job, and what it takes over from the caller.

use std::{
    env,
    ffi::OsString,
    num::NonZeroU32,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use nix::sys::{
    resource::{Resource, getrlimit},
    stat::{Mode, umask},
};

use super::{job_file, root_flags::RootFlags, usage_error};
use crate::model::{
    CPUS, DEFAULT_GRACE, DEFAULT_QUEUE, GPUS, Gang, GpuWish, JobId, JobSpec, MEM, MIG_PREFIX,
    OpenFiles, OsText, Placement, Quantities, Resources, Scalar, SpecError, TaskSpec, mig_resource,
    printable,
    units::{parse_duration, parse_size},
};

/// These name a terminal, a display or a socket that ends with the caller's login.
const LOGIN_VARIABLES: [&str; 16] = [
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "GPG_TTY",
    "SSH_AGENT_PID",
    "SSH_AUTH_SOCK",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
    "STY",
    "TMUX",
    "TMUX_PANE",
    "WAYLAND_DISPLAY",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_CLASS",
    "XDG_SESSION_ID",
    "XDG_SESSION_TYPE",
];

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
    /// Only GPUs with at least this much memory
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
    resources: Option<Quantities>,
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

    pub fn spec(mut self, subcommand: &str) -> Result<JobSpec> {
        if let Some(path) = self.file.take() {
            let mut file = job_file::read(&path)?;
            file.give_way_to(&self);
            ensure!(
                file.gpus.zip(file.gpu_share).is_none(),
                "{} has both `gpus` and `gpu-share`",
                path.display()
            );
            self = self.or(file);
            ensure!(
                !self.command.is_empty() || self.root.image.is_some(),
                "{} has no `command`, and none follows `--`",
                path.display()
            );
        }
        let placement = self.placement().unwrap_or_else(|wrong| usage_error(subcommand, wrong));
        let mut resources = self.resources.clone().unwrap_or_default();
        for (name, flag) in self.amounts() {
            match flag {
                Some(_) if resources.get(name) != Scalar::ZERO => {
                    usage_error(subcommand, format!("--{name} and --resources both give {name}"))
                }
                Some(amount) => resources.set(name, amount),
                None => {}
            }
        }
        self.mig.iter().for_each(|profile| resources.set(&mig_resource(profile), Scalar::ONE));
        let has_default_cpus = resources.get(CPUS) == Scalar::ZERO;
        if has_default_cpus {
            resources.set(CPUS, Scalar::ONE);
        }
        if self.root.has_image_flags_in_vain() {
            usage_error(
                subcommand,
                "--entrypoint and --pull need --image before the command; --pull takes no value",
            );
        }
        let image = self.root.image()?;
        let (workdir, inherited, output) = match image {
            Some(_) => (
                self.workdir.unwrap_or_default(),
                Vec::new(),
                self.output.map(anchored).transpose()?,
            ),
            None => {
                let workdir =
                    std::path::absolute(self.workdir.as_deref().unwrap_or(Path::new(".")));
                let workdir =
                    workdir.context("cannot tell the current directory; give --workdir")?;
                (workdir, inherited_environment(self.workdir.is_none()), self.output)
            }
        };
        let program = self.command.first().cloned().or_else(|| self.root.image_name());
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let spec = JobSpec {
            name: self.name.unwrap_or_else(|| default_name(&program.unwrap_or_default())),
            task: TaskSpec {
                command: self.command.into_iter().map(os_text).collect(),
                environment: [inherited, self.env].concat(),
                workdir: os_text(workdir.into()),
                resources,
                gpu: GpuWish {
                    model: self.gpu_model,
                    least_memory_mib: self.gpu_mem.map(|size| size.thousandths().div_ceil(1000)),
                    is_share: self.gpu_share.is_some(),
                },
                cpu_limit: self.cpu_limit,
                time_limit: self.time,
                grace: self.grace.unwrap_or(DEFAULT_GRACE),
                umask: current_umask(),
                open_files: Some(OpenFiles { soft, hard }),
                output_file: output.map(|path| os_text(path.into())),
                takes_input: false,
                expects_reader: false,
                image,
                volumes: self.root.volume,
                shm_bytes: self.root.shm_size,
                terminal: None,
            },
            task_count: self.nodes.or(self.tasks).map_or(1, Into::into),
            retries: self.retries.unwrap_or(0),
            requeue: !self.no_requeue,
            queue: self.queue.unwrap_or_else(|| DEFAULT_QUEUE.to_owned()),
            placement,
            has_default_cpus,
        };
        use SpecError::{
            CpuLimit, GangOnOneAgent, MixedGpus, Name, Place, SharingGang, ThrottledGang, TimeLimit,
        };
        match spec.check() {
            Err(
                wrong @ (TimeLimit
                | CpuLimit
                | Name
                | Place(_)
                | ThrottledGang
                | GangOnOneAgent
                | MixedGpus
                | SharingGang
                | SpecError::Workdir(_)
                | SpecError::Shm
                | SpecError::SameTarget(_)
                | SpecError::Model
                | SpecError::GpuWish),
            ) => usage_error(subcommand, wrong),
            checked => Ok(checked.map(|()| spec)?),
        }
    }

    /// Several flags can say the same thing, and the one on the command line wins.
    fn give_way_to(&mut self, flags: &Self) {
        self.nodes = self.nodes.map(|nodes| flags.tasks.unwrap_or(nodes));
        self.tasks.take_if(|_| flags.nodes.is_some());
        let listed = flags.resources.clone().unwrap_or_default();
        let mut given: Vec<&str> = listed.iter().map(|(name, _)| name).collect();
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
            *resources = resources.iter().filter(|(name, _)| !is_given(name)).collect();
        }
    }

    fn amounts(&self) -> [(&'static str, Option<Scalar>); 3] {
        [(CPUS, self.cpus), (GPUS, self.gpus.or(self.gpu_share)), (MEM, self.mem)]
    }

    fn placement(&self) -> Result<Placement> {
        let kind = self.gang.or(self.nodes.map(|_| GangKind::Hard));
        let counts = self.nodes.zip(self.tasks);
        ensure!(counts.is_none_or(|(nodes, tasks)| nodes == tasks), "--nodes and --tasks disagree");
        ensure!(
            kind.is_some() || self.gang_timeout.is_none(),
            "--gang-timeout needs --gang or --nodes"
        );
        let gang = kind.map(|kind| Gang {
            is_hard: kind == GangKind::Hard,
            timeout: self.gang_timeout,
            one_per_host: self.nodes.is_some(),
        });
        Ok(Placement {
            priority: self.priority.unwrap_or(0),
            gang,
            on: self.on.clone(),
            after: self.after.iter().copied().collect(),
            max_running: self.max_running,
            ports: self.ports.unwrap_or(0),
        })
    }
}

fn inherited_environment(runs_here: bool) -> Vec<OsText> {
    let is_inherited = |name: &OsString| {
        !LOGIN_VARIABLES.iter().any(|login| name == login) && (name != "PWD" || runs_here)
    };
    let inherited = env::vars_os().filter(|(name, _)| is_inherited(name));
    let entries =
        inherited.map(|(name, value)| OsText([name.into_vec(), value.into_vec()].join(&b'=')));
    entries.filter(|entry| entry.as_variable().is_some()).collect()
}

/// The `--output` of a task in an image is on the host, from the caller's directory.
fn anchored(pattern: PathBuf) -> Result<PathBuf> {
    let here = env::current_dir()
        .context("cannot tell the current directory")?
        .into_os_string()
        .into_vec();
    let escaped = here.split(|&byte| byte == b'%').collect::<Vec<_>>().join(&b"%%"[..]);
    Ok(PathBuf::from(OsString::from_vec(escaped)).join(pattern))
}

fn os_text(text: OsString) -> OsText {
    OsText(text.into_vec())
}

/// Only the first word, since a command line quoted as one argument may hold a secret.
fn default_name(program: &std::ffi::OsStr) -> String {
    let program = program.to_string_lossy();
    // Everyone sees the name, and a `TOKEN=secret` that was typed before the program is not one.
    let word = program.split(|c: char| c == '=' || c.is_whitespace()).next();
    let file = word.and_then(|word| word.rsplit('/').next());
    printable(file.unwrap_or_default()).chars().take(60).collect()
}

/// The only way to read it is to set it.
fn current_umask() -> u32 {
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    mask.bits()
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

fn resources(text: &str) -> Result<Quantities> {
    let resources: Resources = text.parse()?;
    ensure!(
        resources.ports().next().is_none(),
        "a job can ask for scalars only; ask for `ports` with --ports"
    );
    if let Some((name, ..)) = resources.scalars().find(|(_, role, _)| role.queue().is_some()) {
        bail!("`{name}` has a role, which only an agent's resources can have");
    }
    Ok(resources.total())
}

fn variable(text: OsString) -> Result<OsText> {
    Some(os_text(text)).filter(|entry| entry.as_variable().is_some()).context("expected NAME=value")
}
