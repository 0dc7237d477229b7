//! A task's spec: its command, and what it gets. It reaches the executor and init whole.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use nix::sys::resource::Resource;
use serde::{Deserialize, Serialize};

use super::Warning;
use crate::model::{
    CPUS, GPUS, GpuRequest, Image, ImageSource, Login, MEM, MIG_PREFIX, OsText, PORTS, Quantities,
    Scalar, Volume, is_identifier, pb,
    wire::{WireError, decode_duration, encode_duration, encode_quantities, invalid},
};

pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// Lists, each as `NAME=value;`, the variables that Berth has fitted to a task. A job that is
/// submitted from inside the task does not inherit those.
pub const DEFAULTS_VARIABLE: &str = "BERTH_DEFAULTS";

const MAX_VOLUMES: usize = 100;
const MAX_LOGIN_BYTES: usize = 32 << 10;
const MAX_MODEL_BYTES: usize = 96;
const MAX_RESOURCE_NAMES: usize = 32;
/// For the command, environment and paths: half of what `execve` takes with the usual stack limit.
pub(super) const MAX_TEXT_BYTES: usize = 1 << 20;
/// For one argument or variable: the kernel's MAX_ARG_STRLEN, less the terminator.
const MAX_ENTRY_BYTES: usize = (128 << 10) - 1;
/// The kernel's least CPU quota is 1 ms in each period of 100 ms.
const MIN_CPU_LIMIT_THOUSANDTHS: u64 = 10;

/// `common.proto` documents each field. A stored spec that lacks one gets its default, so a new
/// field needs no migration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskSpec {
    pub command: Vec<OsText>,
    /// Empty in a stored job, like the image's login: see [`Secrets`](super::Secrets).
    pub environment: Vec<OsText>,
    /// Empty for the image's own working directory.
    pub workdir: OsText,
    pub resources: Quantities,
    pub gpu: GpuRequest,
    pub cpu_limit: Option<Scalar>,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    pub umask: u32,
    pub open_files: Option<OpenFiles>,
    pub output_file: Option<OsText>,
    pub takes_input: bool,
    pub expects_reader: bool,
    pub image: Option<Image>,
    pub volumes: Vec<Volume>,
    pub shm_bytes: Option<u64>,
    pub terminal: Option<WindowSize>,
    pub input_awaits_running: bool,
    pub stop: StopOrder,
    pub soft_limits: BTreeMap<SoftLimit, u64>,
    pub nested: bool,
    pub pins_cpus: bool,
    pub is_program_known: bool,
    pub warning: Option<Warning>,
    pub error_file: Option<OsText>,
    pub is_idle: bool,
}

/// Who gets SIGTERM when.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum StopOrder {
    #[default]
    WorkersLast,
    All,
    Command,
}

/// The resource limits that a task takes from its submitter, besides that on open files. The others
/// count all of a user's processes, and so describe the submitter's host.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SoftLimit {
    Stack,
    Core,
    Fsize,
    Data,
    As,
    Cpu,
}

impl SoftLimit {
    pub fn resource(self) -> Resource {
        match self {
            Self::Stack => Resource::RLIMIT_STACK,
            Self::Core => Resource::RLIMIT_CORE,
            Self::Fsize => Resource::RLIMIT_FSIZE,
            Self::Data => Resource::RLIMIT_DATA,
            Self::As => Resource::RLIMIT_AS,
            Self::Cpu => Resource::RLIMIT_CPU,
        }
    }
}

/// RLIMIT_NOFILE.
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

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TaskSpecError {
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
    #[error("a task needs at least 0.001 cpus")]
    NoCpus,
    #[error("a CPU limit is at least 0.01")]
    CpuLimit,
    #[error("a memory limit is at least 1M")]
    Memory,
    #[error("a time limit of 0 would end the task at once; leave it out for no limit")]
    TimeLimit,
    #[error("a warning is a signal that a program can catch, such as USR1")]
    WarningSignal,
    #[error(
        "the warning would come before the task has started: its time limit is too short for --warn"
    )]
    EarlyWarning,
    #[error("GPUs are granted whole\n  help: ask for part of one with --gpu-share or --mig")]
    PartOfGpu,
    #[error("a share is more than 0 and less than 1 of a GPU")]
    Share,
    #[error("a task has whole GPUs, a share of one, or one MIG instance, and no two of these")]
    MixedGpus,
    #[error("--gpu-model and --gpu-mem need --gpus or --gpu-share")]
    ModelWithoutGpus,
    #[error("a model's name has {MAX_MODEL_BYTES} bytes at most")]
    Model,
    #[error("`{0}` is not the name of a scalar resource")]
    ResourceName(OsText),
    #[error("a task may ask for {MAX_RESOURCE_NAMES} kinds of resource at most")]
    TooManyResources,
}

impl TaskSpec {
    /// The resource that counts the task's GPUs or MIG instances, and how many of them it opens.
    pub fn gpu_units(&self) -> Option<(&str, usize)> {
        let is_gpu = |name: &str| name == GPUS || name.starts_with(MIG_PREFIX);
        let (name, amount) = self.resources.iter().find(|(name, _)| is_gpu(name))?;
        Some((name, amount.ceil() as usize))
    }

    /// The size of the command, environment, paths and registry login.
    pub fn text_bytes(&self) -> usize {
        self.texts().map(OsText::execve_bytes).sum::<usize>() + self.login_bytes()
    }

    fn texts(&self) -> impl Iterator<Item = &OsText> {
        let volumes = self.volumes.iter().flat_map(|volume| [&volume.source, &volume.target]);
        let paths = [&self.workdir].into_iter().chain(self.output_files()).chain(volumes);
        let entrypoint = self.image.iter().flat_map(|image| &image.entrypoint);
        self.command.iter().chain(&self.environment).chain(paths).chain(entrypoint)
    }

    fn output_files(&self) -> impl Iterator<Item = &OsText> {
        self.output_file.iter().chain(&self.error_file)
    }

    fn login_bytes(&self) -> usize {
        let login = self.image.as_ref().and_then(|image| image.login.as_ref());
        login.map_or(0, Login::bytes)
    }

    pub fn check(&self) -> Result<(), TaskSpecError> {
        self.check_text()?;
        self.check_files()?;
        self.check_limits()?;
        self.check_gpus()
    }

    fn check_text(&self) -> Result<(), TaskSpecError> {
        let size = self.text_bytes();
        let has_program = self.command.first().is_some_and(|program| !program.0.is_empty());
        let uses_image_workdir = self.image.is_some() && self.workdir.0.is_empty();
        if size > MAX_TEXT_BYTES {
            Err(TaskSpecError::TooLarge(size))
        } else if let Some(text) = self.texts().find(|text| text.0.len() > MAX_ENTRY_BYTES) {
            Err(TaskSpecError::EntryTooLarge(text.0.len()))
        } else if let Some(text) = self.texts().find(|text| text.0.contains(&0)) {
            Err(TaskSpecError::Nul(text.clone()))
        } else if self.image.is_none() && !has_program {
            Err(TaskSpecError::NoCommand)
        } else if let Some(entry) = self.environment.iter().find(|e| e.as_variable().is_none()) {
            Err(TaskSpecError::Variable(entry.clone()))
        } else if !self.workdir.as_path().is_absolute() && !uses_image_workdir {
            Err(TaskSpecError::Workdir(self.workdir.clone()))
        } else {
            Ok(())
        }
    }

    fn check_files(&self) -> Result<(), TaskSpecError> {
        let layout = self.image.iter().filter_map(|image| match &image.source {
            ImageSource::Layout { dir, .. } => Some(dir.as_path()),
            ImageSource::Registry { .. } => None,
        });
        // On the host's files, the output file may be relative to the working directory.
        let output = self.output_files().filter(|_| self.image.is_some());
        let volumes = self.volumes.iter().flat_map(|volume| [&volume.source, &volume.target]);
        let mut paths = volumes.chain(output).map(OsText::as_path).chain(layout);
        if let Some(path) = paths.find(|path| !path.is_absolute()) {
            Err(TaskSpecError::Relative(OsText(path.as_os_str().as_encoded_bytes().into())))
        } else if self.volumes.len() > MAX_VOLUMES {
            Err(TaskSpecError::Volumes)
        } else if let Some(target) = self.repeated_volume_target() {
            Err(TaskSpecError::SameTarget(target.clone()))
        } else if self.login_bytes() > MAX_LOGIN_BYTES {
            Err(TaskSpecError::Login)
        } else if self.shm_bytes.is_some_and(|bytes| bytes < 4096) {
            Err(TaskSpecError::Shm)
        } else {
            Ok(())
        }
    }

    fn repeated_volume_target(&self) -> Option<&OsText> {
        let mut seen = BTreeSet::new();
        self.volumes.iter().map(|volume| &volume.target).find(|path| !seen.insert(path.as_path()))
    }

    fn check_limits(&self) -> Result<(), TaskSpecError> {
        let resources = &self.resources;
        if let Some((name, _)) = resources.iter().find(|(n, _)| !is_identifier(n) || *n == PORTS) {
            Err(TaskSpecError::ResourceName(name.into()))
        } else if resources.iter().count() > MAX_RESOURCE_NAMES {
            Err(TaskSpecError::TooManyResources)
        } else if resources.get(CPUS) == Scalar::ZERO {
            Err(TaskSpecError::NoCpus)
        } else if (1..1000).contains(&resources.get(MEM).thousandths()) {
            Err(TaskSpecError::Memory)
        } else if self.cpu_limit.is_some_and(|cap| cap.thousandths() < MIN_CPU_LIMIT_THOUSANDTHS) {
            Err(TaskSpecError::CpuLimit)
        } else if self.time_limit == Some(Duration::ZERO) {
            Err(TaskSpecError::TimeLimit)
        } else if self.warning.is_some_and(|warning| warning.catchable_signal().is_none()) {
            Err(TaskSpecError::WarningSignal)
        } else if self.warning.zip(self.time_limit).is_some_and(|(w, limit)| w.before >= limit) {
            Err(TaskSpecError::EarlyWarning)
        } else {
            Ok(())
        }
    }

    fn check_gpus(&self) -> Result<(), TaskSpecError> {
        let gpus = self.resources.get(GPUS);
        let GpuRequest { model, least_memory_mib, is_share } = &self.gpu;
        let mig_instances: Vec<Scalar> = self
            .resources
            .iter()
            .filter(|(name, _)| name.starts_with(MIG_PREFIX))
            .map(|(_, amount)| amount)
            .collect();
        let has_only_one_instance = mig_instances == [Scalar::ONE] && gpus == Scalar::ZERO;
        if *is_share && !(1..1000).contains(&gpus.thousandths()) {
            Err(TaskSpecError::Share)
        } else if !is_share && gpus.as_whole().is_none() {
            Err(TaskSpecError::PartOfGpu)
        } else if !mig_instances.is_empty() && !has_only_one_instance {
            Err(TaskSpecError::MixedGpus)
        } else if (model.is_some() || least_memory_mib.is_some()) && gpus == Scalar::ZERO {
            Err(TaskSpecError::ModelWithoutGpus)
        } else if model.as_ref().is_some_and(|text| text.len() > MAX_MODEL_BYTES) {
            Err(TaskSpecError::Model)
        } else {
            Ok(())
        }
    }
}

impl From<TaskSpec> for pb::TaskSpec {
    fn from(spec: TaskSpec) -> Self {
        Self {
            command: spec.command.into_iter().map(|text| text.0).collect(),
            environment: spec.environment.into_iter().map(|text| text.0).collect(),
            workdir: spec.workdir.0,
            resources: encode_quantities(&spec.resources),
            gpu: Some(spec.gpu.into()),
            cpu_limit: spec.cpu_limit.map(Scalar::thousandths),
            time_limit_ms: spec.time_limit.map(encode_duration),
            grace_ms: Some(encode_duration(spec.grace)),
            umask: Some(spec.umask),
            open_files: spec
                .open_files
                .map(|OpenFiles { soft, hard }| pb::OpenFiles { soft, hard }),
            output_file: spec.output_file.unwrap_or_default().0,
            takes_input: spec.takes_input,
            expects_reader: spec.expects_reader,
            image: spec.image.map(Into::into),
            volumes: spec.volumes.into_iter().map(Into::into).collect(),
            shm_bytes: spec.shm_bytes,
            terminal: spec.terminal.map(Into::into),
            input_awaits_running: spec.input_awaits_running,
            stop: pb::StopOrder::from(spec.stop).into(),
            soft_limits: spec.soft_limits.iter().map(|(l, most)| (l.to_string(), *most)).collect(),
            nested: spec.nested,
            pins_cpus: spec.pins_cpus,
            is_program_known: spec.is_program_known,
            warning: spec.warning.map(Into::into),
            error_file: spec.error_file.unwrap_or_default().0,
            is_idle: spec.is_idle,
        }
    }
}

impl TryFrom<pb::TaskSpec> for TaskSpec {
    type Error = WireError;

    fn try_from(spec: pb::TaskSpec) -> Result<Self, WireError> {
        let mut resources = Quantities::try_from(&spec.resources)?;
        if !spec.resources.contains_key(CPUS) {
            resources.set(CPUS, Scalar::ONE);
        }
        let cpu_limit = spec.cpu_limit.map(Scalar::from_thousandths).transpose();
        let non_empty = |bytes: Vec<u8>| (!bytes.is_empty()).then_some(OsText(bytes));
        let stop = spec.stop().into();
        let known_limit = |(name, most): (&String, &u64)| Some((name.parse().ok()?, *most));
        let default_workdir = if spec.image.is_some() { "" } else { "/" };
        let spec = Self {
            command: spec.command.into_iter().map(OsText).collect(),
            environment: spec.environment.into_iter().map(OsText).collect(),
            workdir: non_empty(spec.workdir).unwrap_or_else(|| default_workdir.into()),
            resources,
            gpu: spec.gpu.unwrap_or_default().into(),
            cpu_limit: cpu_limit.map_err(invalid("cpu_limit"))?,
            time_limit: spec.time_limit_ms.map(decode_duration),
            grace: spec.grace_ms.map_or(DEFAULT_GRACE, decode_duration),
            umask: spec.umask.unwrap_or(0o022) & 0o777,
            open_files: spec
                .open_files
                .map(|pb::OpenFiles { soft, hard }| OpenFiles { soft, hard }),
            output_file: non_empty(spec.output_file),
            takes_input: spec.takes_input,
            expects_reader: spec.expects_reader,
            image: spec.image.map(TryInto::try_into).transpose()?,
            volumes: spec.volumes.into_iter().map(Into::into).collect(),
            shm_bytes: spec.shm_bytes,
            terminal: spec.terminal.map(Into::into),
            input_awaits_running: spec.input_awaits_running,
            stop,
            soft_limits: spec.soft_limits.iter().filter_map(known_limit).collect(),
            nested: spec.nested,
            pins_cpus: spec.pins_cpus,
            is_program_known: spec.is_program_known,
            warning: spec.warning.map(Into::into),
            error_file: non_empty(spec.error_file),
            is_idle: spec.is_idle,
        };
        spec.check().map_err(|error| WireError::Spec(error.into()))?;
        Ok(spec)
    }
}

impl From<StopOrder> for pb::StopOrder {
    fn from(order: StopOrder) -> Self {
        match order {
            StopOrder::WorkersLast => Self::WorkersLast,
            StopOrder::All => Self::All,
            StopOrder::Command => Self::Command,
        }
    }
}

impl From<pb::StopOrder> for StopOrder {
    fn from(order: pb::StopOrder) -> Self {
        match order {
            pb::StopOrder::WorkersLast => Self::WorkersLast,
            pb::StopOrder::All => Self::All,
            pb::StopOrder::Command => Self::Command,
        }
    }
}

impl From<WindowSize> for pb::WindowSize {
    fn from(WindowSize { rows, columns }: WindowSize) -> Self {
        Self { rows: rows.into(), columns: columns.into() }
    }
}

impl From<pb::WindowSize> for WindowSize {
    fn from(size: pb::WindowSize) -> Self {
        let narrow = |count: u32| count.try_into().unwrap_or(u16::MAX);
        Self { rows: narrow(size.rows), columns: narrow(size.columns) }
    }
}
