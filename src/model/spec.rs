//! What a user asks to run, and the limits on such a request.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    CPUS, GPUS, GpuWish, Image, ImageSource, MEM, MIG_PREFIX, OsText, PORTS, Placement, Quantities,
    Scalar, Volume, text::is_identifier,
};

pub const DEFAULT_QUEUE: &str = "root.default";
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

const MAX_TASKS: u32 = 10_000;
const MAX_RETRIES: u32 = 1000;
const MAX_DEPENDENCIES: usize = 1000;
const MAX_PORTS: u16 = 100;
const MAX_VOLUMES: usize = 100;
const MAX_LOGIN_BYTES: usize = 32 << 10;
const MAX_NAME_BYTES: usize = 256;
const MAX_MODEL_BYTES: usize = 96;
const MAX_RESOURCE_NAMES: usize = 32;
/// Half of what `execve` takes with the usual stack limit.
const MAX_TEXT_BYTES: usize = 1 << 20;
/// The kernel's MAX_ARG_STRLEN, less the terminator.
const MAX_ENTRY_BYTES: usize = (128 << 10) - 1;
/// The kernel's least quota is 1 ms in each period of 100 ms.
const MIN_CPU_LIMIT_THOUSANDTHS: u64 = 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    pub fn root() -> Self {
        Self { name: "root".to_owned(), uid: 0, gid: 0, groups: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenFiles {
    pub soft: u64,
    pub hard: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskSpec {
    pub command: Vec<OsText>,
    pub environment: Vec<OsText>,
    /// Empty for the image's.
    pub workdir: OsText,
    pub resources: Quantities,
    #[serde(default)]
    pub gpu: GpuWish,
    pub cpu_limit: Option<Scalar>,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    pub umask: u32,
    pub open_files: Option<OpenFiles>,
    pub output_file: Option<OsText>,
    pub takes_input: bool,
    pub expects_reader: bool,
    pub image: Option<Image>,
    #[serde(default)]
    pub volumes: Vec<Volume>,
    pub shm_bytes: Option<u64>,
    pub terminal: Option<WindowSize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobSpec {
    pub name: String,
    pub task: TaskSpec,
    pub task_count: u32,
    pub retries: u32,
    pub requeue: bool,
    pub queue: String,
    pub placement: Placement,
    /// The user did not say how many, so the queue may.
    pub has_default_cpus: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpecError {
    #[error("there is no command to run")]
    NoCommand,
    #[error(
        "the command and environment take {0} bytes, and the limit is {MAX_TEXT_BYTES}\n  \
         help: pass large values in a file"
    )]
    TooLarge(usize),
    #[error(
        "one argument or variable takes {0} bytes, and Linux allows {MAX_ENTRY_BYTES}\n  \
         help: pass it in a file"
    )]
    EntryTooLarge(usize),
    #[error("`{0}` contains a NUL byte")]
    Nul(OsText),
    #[error("the environment entry `{0}` is not NAME=value")]
    Variable(OsText),
    #[error("the working directory `{0}` is not an absolute path")]
    Workdir(OsText),
    #[error("`{0}` is not an absolute path")]
    Relative(OsText),
    #[error("a task may have {MAX_VOLUMES} volumes at most")]
    Volumes,
    #[error("two volumes are at `{0}`")]
    SameTarget(OsText),
    #[error("a registry's credentials may take {MAX_LOGIN_BYTES} bytes at most")]
    Login,
    #[error("the least size of /dev/shm is 4K")]
    Shm,
    #[error("a task with a terminal takes input, is its job's only one, and is not started again")]
    Terminal,
    #[error("a task needs at least 0.001 cpus")]
    NoCpus,
    #[error("a CPU limit is at least 0.01")]
    CpuLimit,
    #[error("a memory limit is at least 1M")]
    Memory,
    #[error("a time limit of 0 would end the task at once; leave it out for no limit")]
    TimeLimit,
    #[error("GPUs are granted whole\n  help: ask for part of one with --gpu-share or --mig")]
    PartOfGpu,
    #[error("a share is more than 0 and less than 1 of a GPU")]
    Share,
    #[error("a task has whole GPUs, a share of one, or one MIG instance, and no two of these")]
    MixedGpus,
    #[error("--gpu-model and --gpu-mem need --gpus or --gpu-share")]
    GpuWish,
    #[error("a model's name has {MAX_MODEL_BYTES} bytes at most")]
    Model,
    #[error("the tasks of a gang cannot share GPUs")]
    SharingGang,
    #[error("`{0}` is not the name of a scalar resource")]
    ResourceName(OsText),
    #[error("a task may ask for {MAX_RESOURCE_NAMES} kinds of resource at most")]
    TooManyResources,
    #[error("a job has 1 to {MAX_TASKS} tasks, not {0}\n  help: split it into several jobs")]
    TaskCount(u32),
    #[error("a task may be retried {MAX_RETRIES} times at most")]
    Retries,
    #[error("a job's name has {MAX_NAME_BYTES} bytes at most, and no control characters")]
    Name,
    #[error("only a job of one task can take standard input")]
    SharedInput,
    #[error("a job may come after {MAX_DEPENDENCIES} others at most")]
    Dependencies,
    #[error("a task may have {MAX_PORTS} ports at most")]
    Ports,
    #[error("`{0}` is not the name of a queue or an agent")]
    Place(OsText),
    #[error("a gang's tasks all run at once, so it cannot have a lower --max-running")]
    ThrottledGang,
    #[error("a gang with one task to a host cannot be on one agent")]
    GangOnOneAgent,
}

impl TaskSpec {
    pub fn check(&self) -> Result<(), SpecError> {
        self.check_text()?;
        self.check_files()?;
        let resources = &self.resources;
        if let Some((name, _)) = resources.iter().find(|(n, _)| !is_identifier(n) || *n == PORTS) {
            Err(SpecError::ResourceName(name.into()))
        } else if resources.iter().count() > MAX_RESOURCE_NAMES {
            Err(SpecError::TooManyResources)
        } else if resources.get(CPUS) == Scalar::ZERO {
            Err(SpecError::NoCpus)
        } else if (1..1000).contains(&resources.get(MEM).thousandths()) {
            Err(SpecError::Memory)
        } else if self.cpu_limit.is_some_and(|cap| cap.thousandths() < MIN_CPU_LIMIT_THOUSANDTHS) {
            Err(SpecError::CpuLimit)
        } else if self.time_limit == Some(Duration::ZERO) {
            Err(SpecError::TimeLimit)
        } else {
            self.check_gpus()
        }
    }

    fn check_files(&self) -> Result<(), SpecError> {
        let layout = self.image.iter().filter_map(|image| match &image.source {
            ImageSource::Layout { dir, .. } => Some(dir.as_path()),
            ImageSource::Registry { .. } => None,
        });
        let output = self.output_file.iter().filter(|_| self.image.is_some());
        let ends = self.volumes.iter().flat_map(|volume| [&volume.source, &volume.target]);
        let mut paths = ends.chain(output).map(OsText::as_path).chain(layout);
        let mut targets = BTreeSet::new();
        if let Some(path) = paths.find(|path| !path.is_absolute()) {
            Err(SpecError::Relative(OsText(path.as_os_str().as_encoded_bytes().into())))
        } else if self.volumes.len() > MAX_VOLUMES {
            Err(SpecError::Volumes)
        } else if let Some(volume) =
            self.volumes.iter().find(|v| !targets.insert(v.target.as_path()))
        {
            Err(SpecError::SameTarget(volume.target.clone()))
        } else if self.login_bytes() > MAX_LOGIN_BYTES {
            Err(SpecError::Login)
        } else if self.shm_bytes.is_some_and(|bytes| bytes < 4096) {
            Err(SpecError::Shm)
        } else {
            Ok(())
        }
    }

    fn login_bytes(&self) -> usize {
        let login = self.image.as_ref().and_then(|image| image.login.as_ref());
        login.map_or(0, |login| login.secret.len() + login.username.as_ref().map_or(0, String::len))
    }

    fn check_gpus(&self) -> Result<(), SpecError> {
        let (gpus, GpuWish { model, least_memory_mib, is_share }) =
            (self.resources.get(GPUS), &self.gpu);
        let instances: Vec<Scalar> = self
            .resources
            .iter()
            .filter(|(name, _)| name.starts_with(MIG_PREFIX))
            .map(|r| r.1)
            .collect();
        let is_choosy = model.is_some() || least_memory_mib.is_some();
        if *is_share && !(1..1000).contains(&gpus.thousandths()) {
            Err(SpecError::Share)
        } else if !is_share && gpus.as_whole().is_none() {
            Err(SpecError::PartOfGpu)
        } else if !instances.is_empty() && (instances != [Scalar::ONE] || gpus > Scalar::ZERO) {
            Err(SpecError::MixedGpus)
        } else if is_choosy && gpus == Scalar::ZERO {
            Err(SpecError::GpuWish)
        } else if model.as_ref().is_some_and(|text| text.len() > MAX_MODEL_BYTES) {
            Err(SpecError::Model)
        } else {
            Ok(())
        }
    }

    /// The resource that counts the GPUs or MIG instances that it opens, and how many those are.
    pub fn gpu_units(&self) -> Option<(&str, usize)> {
        let (name, amount) = self
            .resources
            .iter()
            .find(|(name, _)| *name == GPUS || name.starts_with(MIG_PREFIX))?;
        Some((name, amount.thousandths().div_ceil(1000) as usize))
    }

    fn texts(&self) -> impl Iterator<Item = &OsText> {
        let volumes = self.volumes.iter().flat_map(|volume| [&volume.source, &volume.target]);
        let paths = [&self.workdir].into_iter().chain(&self.output_file).chain(volumes);
        let entrypoint = self.image.iter().flat_map(|image| &image.entrypoint);
        self.command.iter().chain(&self.environment).chain(paths).chain(entrypoint)
    }

    /// As `execve` counts them: each with its terminator and a pointer to it.
    pub fn text_bytes(&self) -> usize {
        self.texts().map(|text| text.0.len() + 1 + size_of::<usize>()).sum::<usize>()
            + self.login_bytes()
    }

    fn check_text(&self) -> Result<(), SpecError> {
        let size = self.text_bytes();
        if size > MAX_TEXT_BYTES {
            Err(SpecError::TooLarge(size))
        } else if let Some(text) = self.texts().find(|text| text.0.len() > MAX_ENTRY_BYTES) {
            Err(SpecError::EntryTooLarge(text.0.len()))
        } else if let Some(text) = self.texts().find(|text| text.0.contains(&0)) {
            Err(SpecError::Nul(text.clone()))
        } else if self.image.is_none()
            && self.command.first().is_none_or(|program| program.0.is_empty())
        {
            Err(SpecError::NoCommand)
        } else if let Some(entry) = self.environment.iter().find(|e| e.as_variable().is_none()) {
            Err(SpecError::Variable(entry.clone()))
        } else if !(self.workdir.as_path().is_absolute()
            || self.image.is_some() && self.workdir.0.is_empty())
        {
            Err(SpecError::Workdir(self.workdir.clone()))
        } else {
            Ok(())
        }
    }
}

impl JobSpec {
    /// One task, in the default queue.
    pub fn new(name: String, task: TaskSpec) -> Self {
        Self {
            name,
            task,
            task_count: 1,
            retries: 0,
            requeue: true,
            queue: DEFAULT_QUEUE.to_owned(),
            placement: Placement::default(),
            has_default_cpus: false,
        }
    }

    fn check_placement(&self) -> Result<(), SpecError> {
        let Placement { gang, on, after, max_running, ports, .. } = &self.placement;
        if after.len() > MAX_DEPENDENCIES {
            Err(SpecError::Dependencies)
        } else if *ports > MAX_PORTS {
            Err(SpecError::Ports)
        } else if let Some(name) = on.iter().chain([&self.queue]).find(|n| !is_identifier(n)) {
            Err(SpecError::Place(name.as_str().into()))
        } else if gang.is_some() && self.task.gpu.is_share {
            Err(SpecError::SharingGang)
        } else if gang.is_some() && max_running.is_some_and(|most| most.get() < self.task_count) {
            Err(SpecError::ThrottledGang)
        } else if gang.is_some_and(|gang| gang.one_per_host) && on.is_some() && self.task_count > 1
        {
            Err(SpecError::GangOnOneAgent)
        } else {
            Ok(())
        }
    }

    pub fn check(&self) -> Result<(), SpecError> {
        if !(1..=MAX_TASKS).contains(&self.task_count) {
            Err(SpecError::TaskCount(self.task_count))
        } else if self.retries > MAX_RETRIES {
            Err(SpecError::Retries)
        } else if self.name.len() > MAX_NAME_BYTES || self.name.chars().any(char::is_control) {
            Err(SpecError::Name)
        } else if self.task.terminal.is_some()
            && (!self.task.takes_input || self.task_count > 1 || self.retries > 0 || self.requeue)
        {
            Err(SpecError::Terminal)
        } else if self.task.takes_input && self.task_count > 1 {
            Err(SpecError::SharedInput)
        } else {
            self.task.check().and(self.check_placement())
        }
    }
}
