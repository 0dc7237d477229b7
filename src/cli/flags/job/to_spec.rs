//! Makes a job's spec from its flags.

use super::flags::{GangKind, JobFlags};
use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use super::submitter::{Submitter, escape_percent};
use crate::model::{
    CPUS, DEFAULT_GRACE, DEFAULT_QUEUE, GPUS, Gang, GpuRequest, Image, ImageSource, JobSpec,
    JobSpecError, MEM, OsText, Placement, Quantities, Scalar, TaskSpec, TaskSpecError,
    mig_resource, printable,
};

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
}
