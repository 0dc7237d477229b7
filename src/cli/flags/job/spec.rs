//! Makes a job of its flags, its file, and what it takes over from the caller.

use std::{
    env,
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::sys::{
    resource::{Resource, getrlimit},
    stat::{Mode, umask},
};

use super::{GangKind, JobFlags, file};
use crate::{
    cli::usage_error,
    model::{
        CPUS, DEFAULT_GRACE, DEFAULT_QUEUE, Gang, GpuWish, JobSpec, OpenFiles, OsText, Placement,
        Quantities, Scalar, SpecError, TaskSpec, mig_resource, printable,
    },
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

impl JobFlags {
    pub fn spec(mut self, subcommand: &str) -> Result<JobSpec> {
        if let Some(path) = self.file.take() {
            let mut file = file::read(&path)?;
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
        let mut resources: Quantities =
            self.resources.iter().flatten().map(|(name, amount)| (&**name, *amount)).collect();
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
        let image = self.root.image();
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
