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

use super::usage_error;
use crate::model::{
    CPUS, GPUS, JobSpec, MEM, OpenFiles, OsText, Quantities, Resources, Scalar, SpecError,
    TaskSpec, printable,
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

#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub struct JobFlags {
    /// Whole GPUs for each task [default: 0]
    #[arg(long, value_name = "N", value_parser = gpus, allow_negative_numbers = true)]
    gpus: Option<Scalar>,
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
    /// A name that everyone can see [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// Set a variable; may be repeated
    #[arg(long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<OsText>,
    /// Where the command runs [default: here]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Also append the output to this file; %j is the job, and %t the task's index
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// How many tasks of this shape, numbered from 0
    #[arg(long, value_name = "N", default_value = "1")]
    tasks: NonZeroU32,
    /// End each task after this long, as in 90s, 2h30m or 3d
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    time: Option<Duration>,
    /// How long a task has between SIGTERM and SIGKILL
    #[arg(long, value_name = "DUR", default_value = "30s", value_parser = parse_duration)]
    grace: Duration,
    /// New attempts for a task that fails
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Do not start a task again after its host has rebooted or been removed
    #[arg(long)]
    no_requeue: bool,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true, help_heading = "Arguments")]
    command: Vec<OsString>,
}

impl JobFlags {
    pub fn spec(self, subcommand: &str) -> Result<JobSpec> {
        let mut resources = self.resources.unwrap_or_default();
        for (name, flag) in [(CPUS, self.cpus), (GPUS, self.gpus), (MEM, self.mem)] {
            match flag {
                Some(_) if resources.get(name) != Scalar::ZERO => {
                    usage_error(subcommand, format!("--{name} and --resources both give {name}"))
                }
                Some(amount) => resources.set(name, amount),
                None if name == CPUS && resources.get(CPUS) == Scalar::ZERO => {
                    resources.set(CPUS, Scalar::ONE)
                }
                None => {}
            }
        }
        let workdir = std::path::absolute(self.workdir.as_deref().unwrap_or(Path::new(".")));
        let workdir = workdir.context("cannot tell the current directory; give --workdir")?;
        let is_inherited = |name: &OsString| {
            !LOGIN_VARIABLES.iter().any(|login| name == login)
                && (name != "PWD" || self.workdir.is_none())
        };
        let inherited = env::vars_os().filter(|(name, _)| is_inherited(name));
        let inherited =
            inherited.map(|(name, value)| OsText([name.into_vec(), value.into_vec()].join(&b'=')));
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let spec = JobSpec {
            name: self.name.unwrap_or_else(|| default_name(&self.command)),
            task: TaskSpec {
                command: self.command.into_iter().map(os_text).collect(),
                environment: inherited
                    .filter(|entry| entry.as_variable().is_some())
                    .chain(self.env)
                    .collect(),
                workdir: os_text(workdir.into()),
                resources,
                cpu_limit: self.cpu_limit,
                time_limit: self.time,
                grace: self.grace,
                umask: current_umask(),
                open_files: Some(OpenFiles { soft, hard }),
                output_file: self.output.map(|path| os_text(path.into())),
                takes_input: false,
                expects_reader: false,
            },
            task_count: self.tasks.get(),
            retries: self.retries,
            requeue: !self.no_requeue,
        };
        match spec.check() {
            Err(wrong @ (SpecError::TimeLimit | SpecError::CpuLimit | SpecError::Name)) => {
                usage_error(subcommand, wrong)
            }
            checked => Ok(checked.map(|()| spec)?),
        }
    }
}

fn os_text(text: OsString) -> OsText {
    OsText(text.into_vec())
}

/// Only the first word, since a command line quoted as one argument may hold a secret.
fn default_name(command: &[OsString]) -> String {
    let program = command.first().map(|program| program.to_string_lossy()).unwrap_or_default();
    let file = program.split_whitespace().next().and_then(|word| word.rsplit('/').next());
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
        bail!("GPUs are granted whole; this version has no --gpu-share or --mig for a part of one");
    }
    Ok(amount)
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
        "a job can ask for scalars only, and not for `ports`"
    );
    if let Some((name, ..)) = resources.scalars().find(|(_, role, _)| role.queue().is_some()) {
        bail!("`{name}` has a role, which only an agent's resources can have");
    }
    Ok(resources.total())
}

fn variable(text: OsString) -> Result<OsText> {
    Some(os_text(text)).filter(|entry| entry.as_variable().is_some()).context("expected NAME=value")
}
