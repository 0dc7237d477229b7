//! The flags that describe a job, and the spec that they make.
//!
//! A flag is declared here alone. Its key in a job file, its help and its manual page follow.

use std::{
    ffi::{OsStr, OsString},
    num::NonZeroU32,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::builder::{OsStringValueParser, TypedValueParser};

use super::{
    submitter::{Submitter, escape_percent},
    values::{self, ResourceList},
};
use crate::model::{
    CPUS, DEFAULT_GRACE, DEFAULT_QUEUE, GPUS, Gang, GpuRequest, Image, ImageSource, JobId, JobSpec,
    JobSpecError, MEM, OsText, Placement, Quantities, Scalar, StopOrder, TaskSpec, TaskSpecError,
    Throttle, Time, Volume, Warning, mig_resource, printable,
    units::{parse_bytes, parse_duration},
};
use crate::{cli::flags::values::feature, model::NotifyOn};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GangKind {
    Hard,
    Soft,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Job")]
pub struct JobFlags {
    /// Whole GPUs for each task [default: 0]
    #[arg(long, value_name = "N", value_parser = values::gpus, allow_negative_numbers = true)]
    pub(super) gpus: Option<Scalar>,
    /// That fraction of one GPU, shared only with your own tasks; its memory is not fenced
    #[arg(long, value_name = "F", value_parser = values::share, conflicts_with_all = ["gpus", "mig"])]
    pub(super) gpu_share: Option<Scalar>,
    /// One MIG instance of this profile, such as 1g.10gb
    #[arg(long, value_name = "PROFILE", conflicts_with = "gpus")]
    pub(super) mig: Option<String>,
    /// Only GPUs whose model's name contains this
    #[arg(long, value_name = "TEXT")]
    gpu_model: Option<String>,
    /// Only GPUs with at least this much memory, by the size that they are sold as
    #[arg(long, value_name = "SIZE", value_parser = values::memory)]
    gpu_mem: Option<Scalar>,
    /// CPUs reserved for each task, and its weight; idle CPU may be used too [default: 1]
    #[arg(long, value_name = "N", value_parser = values::positive, allow_negative_numbers = true)]
    pub(super) cpus: Option<Scalar>,
    /// A hard cap on each task's CPU use
    #[arg(long, value_name = "N", value_parser = values::positive, allow_negative_numbers = true)]
    cpu_limit: Option<Scalar>,
    /// Give the task its --cpus for itself, near its GPUs
    #[arg(long)]
    pin_cpus: bool,
    /// Memory reserved for each task, and its hard limit, as in 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = values::memory, allow_negative_numbers = true)]
    pub(super) mem: Option<Scalar>,
    /// Any scalar resources for each task, as in `cpus:2;licences:1`
    #[arg(long, value_name = "TEXT", value_parser = values::resources)]
    pub(super) resources: Option<ResourceList>,
    /// Host ports for each task, given as BERTH_PORTS [default: 0]
    #[arg(long, value_name = "N")]
    ports: Option<u16>,
    /// A name that everyone can see [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// A note that everyone can see, and that has no effect; may be repeated
    #[arg(long, value_name = "K=V", value_parser = values::tag)]
    tag: Vec<(String, String)>,
    /// Have the site's notifier tell you of these: start, end, fail
    #[arg(long, value_name = "WHEN", value_delimiter = ',', value_parser = values::notify)]
    notify: Vec<NotifyOn>,
    /// Set a variable; may be repeated
    #[arg(short, long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(values::variable))]
    pub(super) env: Vec<OsText>,
    /// Where the command runs [default: here, or the image's directory]
    #[arg(short, long, value_name = "DIR")]
    pub(super) workdir: Option<PathBuf>,
    /// Also append the output to this file; %j is the job, and %t the task's index
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// Append standard error to this file, and not to that of --output
    #[arg(long, value_name = "PATH")]
    error: Option<PathBuf>,
    /// One task for each line of FILE that is not blank; the line replaces {} in the command, and
    /// is in BERTH_ITEM
    #[arg(long, value_name = "FILE")]
    pub(super) each: Option<PathBuf>,
    /// The lines of `each`, once they have been read.
    #[arg(skip)]
    pub(super) items: Option<Vec<OsText>>,
    /// How many tasks of this shape, numbered from 0 [default: 1]
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub(super) tasks: Option<NonZeroU32>,
    /// How many of them may run at once [default: all]
    #[arg(long, value_name = "N", value_parser = values::count)]
    max_running: Option<NonZeroU32>,
    /// Start all tasks together; at the timeout a hard gang fails, and a soft one goes on task by task
    #[arg(long, value_name = "KIND", ignore_case = true)]
    gang: Option<GangKind>,
    /// How long a gang may wait for its first start [default: for ever]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    gang_timeout: Option<Duration>,
    /// A hard gang of N tasks, one to a host
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub(super) nodes: Option<NonZeroU32>,
    /// With --nodes or --gang hard: only task 0 runs the command, and the others hold their room for its steps
    #[arg(long)]
    allocate: bool,
    /// The queue, with or without `root.` [default: root.default]
    #[arg(long, value_name = "Q")]
    queue: Option<String>,
    /// Higher goes first within the queue [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Run only on this agent
    #[arg(long, value_name = "AGENT")]
    on: Option<String>,
    /// Never run on these agents
    #[arg(long, value_name = "AGENT", value_delimiter = ',')]
    exclude: Vec<String>,
    /// Run only on agents that were started with each of these as a --feature
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = feature)]
    feature: Vec<String>,
    /// Run only within this reservation; see `berth reserve list`
    #[arg(long, value_name = "NAME")]
    reservation: Option<String>,
    /// Give each task a host to itself, with its CPUs and GPUs
    #[arg(long)]
    exclusive: bool,
    /// Wait for `berth release`
    #[arg(long)]
    hold: bool,
    /// Start no sooner than this, as in 09:00, 2027-01-05T09:00 or +2h
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    begin: Option<Time>,
    /// Start once these jobs have completed, and fail if one does not
    #[arg(long, value_name = "JOB", value_delimiter = ',', value_parser = values::job_id)]
    after: Vec<JobId>,
    /// Start once these jobs have ended, in any way
    #[arg(long, value_name = "JOB", value_delimiter = ',', value_parser = values::job_id)]
    after_any: Vec<JobId>,
    /// Start once these jobs have ended, if one of them did not complete
    #[arg(long, value_name = "JOB", value_delimiter = ',', value_parser = values::job_id)]
    after_failure: Vec<JobId>,
    /// Run only N of your jobs with this NAME at once, in the order of their submission
    #[arg(long, value_name = "NAME=N", value_parser = values::throttle)]
    throttle: Option<Throttle>,
    /// End each task after this long, as in 90s, 2h30m or 3d
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Send the command this signal so long before its time limit, and when it is preempted, as in
    /// USR1@5m
    #[arg(long, value_name = "SIG@DUR", value_parser = values::warning)]
    warn: Option<Warning>,
    /// Requeue a task at its time limit, up to this many times [default: 0]
    #[arg(long, value_name = "N")]
    resume: Option<u32>,
    /// How long a task has between SIGTERM and SIGKILL [default: 30s]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// Who gets SIGTERM when: workers after their parents, all at once, or the command before the
    /// rest [default: workers-last]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    stop: Option<StopOrder>,
    /// New attempts for a task that fails [default: 0]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Do not start a task again after it was preempted, or its host rebooted or was removed
    #[arg(long)]
    no_requeue: bool,
    /// Store nothing: say whether the job would be admitted, and when it should start
    #[arg(long)]
    pub(super) dry_run: bool,
    /// A YAML job: its keys are these flags and `command`, and flags override it; - is standard input
    #[arg(short, long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Run in this image, such as pytorch/pytorch, oci:DIR[:TAG], oci-archive:FILE[:TAG] or
    /// docker-archive:FILE[:NAME:TAG] [default: the host's files]
    #[arg(long, value_name = "REF", value_parser = values::image, help_heading = "Files")]
    pub(super) image: Option<ImageSource>,
    /// Show the host's SRC at DST, with your own rights; may be repeated
    #[arg(short, long, value_name = "SRC:DST[:ro]", value_parser = OsStringValueParser::new().try_map(values::volume), help_heading = "Files")]
    pub(super) volume: Vec<Volume>,
    /// Run in a copy, made now, of the files that git tracks or does not ignore
    #[arg(long, help_heading = "Files")]
    pub(super) snapshot: bool,
    /// The size of /dev/shm [default: --mem, or half the host's memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, help_heading = "Files")]
    shm_size: Option<u64>,
    /// May mount in user namespaces of its own, as Apptainer, bubblewrap and FUSE do
    #[arg(long, help_heading = "Files")]
    nested: bool,
    /// Replace the image's entrypoint; '' for none
    #[arg(long, value_name = "PROGRAM", help_heading = "Files")]
    entrypoint: Option<OsString>,
    /// Ask the registry what the tag means now, even if the host has the image
    #[arg(long, help_heading = "Files")]
    pull: bool,
    /// The program and its arguments; no shell reads them
    #[arg(required_unless_present_any = ["file", "image"], trailing_var_arg = true, help_heading = "Arguments")]
    pub(super) command: Vec<OsString>,
}

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    /// The flags contradict each other, or one has a value that no job may have.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl JobFlags {
    /// Builds the spec from the flags and `submitter` alone: it reads nothing from this process.
    pub fn into_spec(self, submitter: &Submitter) -> Result<JobSpec, BuildError> {
        let placement = self.placement()?;
        let task_count = self.task_count()?;
        let mut resources = self.resources()?;
        let has_default_cpus = resources.get(CPUS) == Scalar::ZERO;
        if has_default_cpus {
            resources.set(CPUS, Scalar::ONE);
        }
        let image = self.image(submitter)?;
        let program = self.command.first().filter(|_| image.is_none());
        let is_program_known = program.is_some_and(|name| !submitter.lacks_program(name.as_ref()));
        let spec = JobSpec {
            name: self.name.clone().unwrap_or_else(|| self.default_name()),
            task: TaskSpec {
                environment: self.environment(submitter),
                workdir: os_text(self.workdir(submitter)?),
                output_file: self.output_file(self.output.as_deref(), submitter)?.map(os_text),
                error_file: self.output_file(self.error.as_deref(), submitter)?.map(os_text),
                command: self.command.into_iter().map(os_text).collect(),
                resources,
                gpu: GpuRequest {
                    model: self.gpu_model,
                    least_memory_mib: self.gpu_mem.map(|size| size.thousandths().div_ceil(1000)),
                    is_share: self.gpu_share.is_some(),
                },
                cpu_limit: self.cpu_limit,
                time_limit: self.time,
                grace: self.grace.unwrap_or(DEFAULT_GRACE),
                umask: submitter.umask,
                open_files: Some(submitter.open_files),
                takes_input: false,
                expects_reader: false,
                image,
                volumes: self.volume,
                shm_bytes: self.shm_size,
                terminal: None,
                input_awaits_running: false,
                stop: self.stop.unwrap_or_default(),
                soft_limits: submitter.soft_limits.clone(),
                nested: self.nested,
                pins_cpus: self.pin_cpus,
                is_program_known,
                warning: self.warn,
                is_idle: false,
            },
            task_count,
            items: self.items.unwrap_or_default(),
            resumes: self.resume.unwrap_or(0),
            allocates: self.allocate,
            retry_of: None,
            tags: self.tag.into_iter().collect(),
            notify: self.notify.into_iter().collect(),
            default_resources: Default::default(),
            retries: self.retries.unwrap_or(0),
            requeue: !self.no_requeue,
            queue: self.queue.unwrap_or_else(|| DEFAULT_QUEUE.to_owned()),
            placement,
            has_default_cpus,
            wants_snapshot: self.snapshot,
        };
        match spec.check() {
            Ok(()) => Ok(spec),
            Err(error) if is_wrong_usage(&error) => Err(BuildError::Usage(error.to_string())),
            Err(error) => Err(BuildError::Other(error.into())),
        }
    }

    fn task_count(&self) -> Result<u32, BuildError> {
        let given = self.nodes.or(self.tasks).map(u32::from);
        let lines = self.items.as_ref().map(|items| items.len() as u32);
        match (given, lines) {
            (Some(given), Some(lines)) if given != lines => Err(BuildError::Usage(format!(
                "--each gives {lines} tasks, and --tasks or --nodes gives {given}"
            ))),
            _ => Ok(given.or(lines).unwrap_or(1)),
        }
    }

    fn placement(&self) -> Result<Placement, BuildError> {
        let kind = self.gang.or(self.nodes.map(|_| GangKind::Hard));
        if self.nodes.zip(self.tasks).is_some_and(|(nodes, tasks)| nodes != tasks) {
            return Err(BuildError::Usage("--nodes and --tasks disagree".into()));
        }
        if kind.is_none() && self.gang_timeout.is_some() {
            return Err(BuildError::Usage("--gang-timeout needs --gang or --nodes".into()));
        }
        let gang = kind.map(|kind| Gang {
            is_hard: kind == GangKind::Hard,
            timeout: self.gang_timeout,
            one_per_host: self.nodes.is_some(),
        });
        Ok(Placement {
            priority: self.priority.unwrap_or(0),
            gang,
            on: self.on.clone(),
            exclude: self.exclude.iter().cloned().collect(),
            after: self.after.iter().copied().collect(),
            max_running: self.max_running,
            ports: self.ports.unwrap_or(0),
            after_any: self.after_any.iter().copied().collect(),
            after_failure: self.after_failure.iter().copied().collect(),
            features: self.feature.iter().cloned().collect(),
            is_exclusive: self.exclusive,
            hold: self.hold,
            begin: self.begin,
            reservation: self.reservation.clone(),
            throttle: self.throttle.clone(),
        })
    }

    fn resources(&self) -> Result<Quantities, BuildError> {
        let listed = self.resources.iter().flatten();
        let mut resources: Quantities = listed.map(|(name, amount)| (&**name, *amount)).collect();
        for (name, amount) in self.resource_flags() {
            if resources.get(name) != Scalar::ZERO {
                let problem = format!("--{name} and --resources both give {name}");
                return Err(BuildError::Usage(problem));
            }
            resources.set(name, amount);
        }
        if let Some(profile) = &self.mig {
            resources.set(&mig_resource(profile), Scalar::ONE);
        }
        Ok(resources)
    }

    /// The amounts that were given by a flag of their own, and not in `--resources`.
    pub(super) fn resource_flags(&self) -> impl Iterator<Item = (&'static str, Scalar)> {
        let flags = [(CPUS, self.cpus), (GPUS, self.gpus.or(self.gpu_share)), (MEM, self.mem)];
        flags.into_iter().filter_map(|(name, amount)| Some((name, amount?)))
    }

    fn image(&self, submitter: &Submitter) -> Result<Option<Image>, BuildError> {
        let Some(source) = self.image.clone() else {
            if self.pull || self.entrypoint.is_some() {
                let problem = "--entrypoint and --pull need --image before the command; --pull takes no value";
                return Err(BuildError::Usage(problem.into()));
            }
            return Ok(None);
        };
        let login = match &source {
            ImageSource::Registry { host, repository, .. } => {
                (submitter.find_login)(host, repository)
            }
            ImageSource::Layout { .. } => None,
        };
        let entrypoint = self.entrypoint.clone().map(os_text);
        Ok(Some(Image { source, login, entrypoint, pulls_anew: self.pull }))
    }

    /// A task in an image inherits nothing, since the submitter's paths mean nothing there.
    fn environment(&self, submitter: &Submitter) -> Vec<OsText> {
        let mut variables = match self.image {
            Some(_) => Vec::new(),
            None => submitter.inherited_environment(self.workdir.is_none()),
        };
        variables.extend(self.env.iter().cloned());
        variables
    }

    fn workdir(&self, submitter: &Submitter) -> anyhow::Result<PathBuf> {
        match self.image {
            Some(_) => Ok(self.workdir.clone().unwrap_or_default()),
            None => submitter.resolve_workdir(self.workdir.as_deref().unwrap_or(Path::new("."))),
        }
    }

    /// The output file of a task in an image is on the host, relative to the submitter's directory.
    fn output_file(
        &self,
        pattern: Option<&Path>,
        submitter: &Submitter,
    ) -> anyhow::Result<Option<PathBuf>> {
        let Some(pattern) = pattern else { return Ok(None) };
        // No shell has expanded a `~` in quotes or in a job file, and no folder should get that name.
        if let Some((in_home, home)) =
            pattern.strip_prefix("~").ok().zip(submitter.variable("HOME"))
        {
            return Ok(Some(escape_percent(home.as_ref()).join(in_home)));
        }
        match self.image {
            Some(_) => submitter.resolve_output(pattern).map(Some),
            None => Ok(Some(pattern.to_owned())),
        }
    }

    /// The file name of the program, or else the last part of the image's name.
    fn default_name(&self) -> String {
        let image_name = self.image.as_ref().and_then(|image| match image {
            ImageSource::Registry { repository, .. } => Path::new(repository).file_name(),
            ImageSource::Layout { dir, .. } => dir.file_name(),
        });
        let program = self.command.first().map(OsString::as_os_str).or(image_name);
        let program = program.map(OsStr::to_string_lossy).unwrap_or_default();
        // Everyone sees the name. A quoted command line, or a leading `TOKEN=secret`, must not show.
        let word = program.split(|c: char| c == '=' || c.is_whitespace()).next();
        let file = word.and_then(|word| word.rsplit('/').next());
        printable(file.unwrap_or_default()).chars().take(60).collect()
    }
}

/// Whether the command exits with 2 for this error. For the others, mostly limits, it exits with 1.
fn is_wrong_usage(error: &JobSpecError) -> bool {
    use JobSpecError as Job;
    use TaskSpecError as Task;
    match error {
        Job::Task(error) => matches!(
            error,
            Task::TimeLimit
                | Task::WarningSignal
                | Task::EarlyWarning
                | Task::CpuLimit
                | Task::MixedGpus
                | Task::Workdir(_)
                | Task::Shm
                | Task::SameTarget(_)
                | Task::Model
                | Task::ModelWithoutGpus
        ),
        Job::Name | Job::Tags | Job::Place(_) | Job::OnExcludedAgent => true,
        Job::ThrottledGang | Job::GangOnOneAgent | Job::SharingGang => true,
        Job::TaskCount(_) | Job::Retries | Job::Dependencies | Job::Excluded | Job::Ports => false,
        Job::Allocation | Job::Features | Job::Throttle | Job::ExclusivePart => true,
        Job::Terminal | Job::SharedInput => false,
        Job::Resumes | Job::ListLength { .. } | Job::ItemsTooLarge => false,
    }
}

fn os_text(text: impl Into<OsString>) -> OsText {
    OsText(text.into().into_vec())
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::model::{Login, OpenFiles};

    fn parser() -> clap::Command {
        JobFlags::augment_args(clap::Command::new("job").no_binary_name(true))
    }

    fn spec(layers: &[&str]) -> JobSpec {
        let submitter = Submitter {
            directory: Ok("/home/ana/100%".into()),
            variables: [("A", "shell"), ("TMUX", "gone")].map(|(n, v)| (n.into(), v.into())).into(),
            umask: 0o27,
            lacks_all: |_| true,
            soft_limits: Default::default(),
            open_files: OpenFiles { soft: 7, hard: 8 },
            find_login: |host, _| Some(Login { username: None, secret: host.to_owned() }),
        };
        let mut flags = JobFlags::default();
        for words in layers {
            flags.overlay(&parser().get_matches_from(words.split(' '))).unwrap();
        }
        flags.into_spec(&submitter).unwrap()
    }

    #[test]
    fn a_spec_takes_from_the_submitter_and_not_from_this_process() {
        let task = spec(&["-w ./runs -e B=1 true"]).task;
        assert_eq!(task.environment, ["A=shell".into(), "B=1".into()]);
        assert_eq!((task.workdir, task.umask), ("/home/ana/100%/runs".into(), 0o27));

        let task = spec(&["--image example.test/app --output %j.log"]).task;
        assert_eq!(task.output_file, Some("/home/ana/100%%/%j.log".into()));
        assert_eq!(task.image.unwrap().login.unwrap().secret, "example.test");
        assert_eq!(task.environment, []);
    }

    #[test]
    fn later_flags_replace_earlier_ones_and_leave_the_rest() {
        let job = spec(&[
            "--no-requeue --retries 1 --after 1,2 --name kept -e B=1 -v /a:/x -v /b:/y first",
            "--retries 2 --after 3 -e B=2 -v /c:/x second",
        ]);
        assert_eq!((job.requeue, job.retries, &*job.name), (false, 2, "kept"));
        assert_eq!(job.placement.after, [3].into());
        assert_eq!(job.task.command, ["second".into()]);
        assert_eq!(job.task.environment[1..], ["B=1".into(), "B=2".into()]);
        let sources: Vec<_> = job.task.volumes.iter().map(|v| v.source.to_string()).collect();
        assert_eq!(sources, ["/b", "/c"]);
    }

    #[test]
    fn each_flag_is_in_the_docs_table() {
        let page = include_str!("../../../../docs/jobs.md");
        let rows: Vec<&str> = page.lines().filter(|line| line.starts_with("| `")).collect();
        for flag in parser().get_arguments().filter_map(clap::Arg::get_long) {
            let is_named = |row: &&str| {
                let first_cell = row.split(" | ").next().unwrap();
                first_cell.split([' ', '`', ',']).any(|word| word == format!("--{flag}"))
            };
            assert!(rows.iter().any(is_named), "docs/jobs.md has no row for --{flag}");
        }
    }
}
