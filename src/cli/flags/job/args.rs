//! The job's part of `berth run`, `submit` and `retry`: flags, laid over a job file if there is one.

use std::{ffi::OsString, path::Path};

use anyhow::{Result, anyhow, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::{
    file, flags::JobFlags, keys::Keys, likely_mistakes, submitter::Submitter, to_spec::BuildError,
};
use crate::{
    cli::exit::usage_error,
    cli::output::print::say,
    model::{JobId, JobSpec, OsText},
};

/// It keeps the parser's matches, because only they say which flags were given.
pub struct JobArgs(ArgMatches);

pub struct Submission {
    pub spec: JobSpec,
    pub is_dry_run: bool,
}

impl JobArgs {
    /// Exits with 2, and the usage of `subcommand`, if the flags contradict each other.
    pub fn submission(self, subcommand: &str) -> Result<Submission> {
        build(self.laid_over(JobFlags::default())?, subcommand)
    }

    /// The job of `earlier` again, as far as these flags do not change it. With `has_environment`,
    /// the master can add that job's variables. The result says whether it is to, in which case the
    /// spec has only those that replace some.
    pub fn retry(self, earlier: &JobSpec, has_environment: bool) -> Result<(Submission, bool)> {
        let given = JobFlags::from_arg_matches(&self.0)?.command;
        let is_job_id = |word: &OsString| word.to_string_lossy().parse::<JobId>().is_ok();
        if given.first().is_some_and(is_job_id) {
            usage_error("retry", "it takes one job at a time");
        }
        let mut base = flags_to_repeat(earlier)?;
        let old_workdir = base.workdir.take();
        let mut flags = self.laid_over(base)?;

        // The paths and variables of the host mean nothing in an image.
        let is_same_kind = flags.image.is_some() == earlier.task.image.is_some();
        let keeps_workdir = flags.workdir.is_none() && is_same_kind && !flags.snapshot;
        if keeps_workdir {
            flags.workdir = old_workdir;
        }
        let mut replacements = flags.env.clone();
        let mut submission = build(flags, "retry")?;
        let JobSpec { task, wants_snapshot, .. } = &mut submission.spec;
        task.umask = earlier.task.umask;
        task.open_files = earlier.task.open_files;
        task.soft_limits = earlier.task.soft_limits.clone();
        let reuses_environment = has_environment && is_same_kind;
        if reuses_environment {
            if !keeps_workdir && task.image.is_none() {
                // The earlier job's would name its own directory or snapshot.
                let is_search_path = |entry: &&OsText| entry.0.starts_with(b"PYTHONPATH=");
                let search_path =
                    task.environment.iter().find(is_search_path).filter(|_| *wants_snapshot);
                let pwd = OsText([b"PWD=", &task.workdir.0[..]].concat());
                replacements.splice(..0, search_path.cloned().into_iter().chain([pwd]));
            }
            task.environment = replacements;
        }
        Ok((submission, reuses_environment))
    }

    fn laid_over(&self, mut flags: JobFlags) -> Result<JobFlags> {
        let given = JobFlags::from_arg_matches(&self.0)?;
        if let Some(path) = &given.file {
            flags = file::read(path, flags)?;
        }
        flags.drop_overridden_by(&given);
        let path = given.file.as_deref().map_or(Path::new("the job"), file::name).display();
        ensure!(!flags.has_gpus_and_share(), "{path} has both `gpus` and `gpu-share`");
        flags.overlay(&self.0)?;
        ensure!(flags.has_command_or_image(), "{path} has no `command`, and none follows `--`");
        if let Some(each) = &flags.each {
            flags.items = Some(file::read_items(each)?);
        }
        Ok(flags)
    }
}

/// The job that `berth submit` would make of these words.
pub fn spec_of_words(words: Vec<OsString>) -> Result<JobSpec> {
    Ok(flags_of_words(words)?.into_spec(&Submitter::current()?)?)
}

fn flags_of_words(words: Vec<OsString>) -> Result<JobFlags> {
    let parser = JobFlags::augment_args(Command::new("job").no_binary_name(true));
    let matches = parser.try_get_matches_from(words).map_err(|error| {
        let text = error.to_string();
        anyhow!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
    });
    Ok(JobFlags::from_arg_matches(&matches?)?)
}

/// All of a job's flags but those that only made it wait.
fn flags_to_repeat(spec: &JobSpec) -> Result<JobFlags> {
    let keys = Keys::of(spec).without(&["hold", "begin", "after", "after-any", "after-failure"]);
    // A flag cannot hold the lines of --each, nor every path of a volume.
    let words = keys.without(&[file::EACH, "volume"]).into_words();
    let mut flags = flags_of_words(words)?;
    flags.items = Some(spec.items.clone()).filter(|items| !items.is_empty());
    flags.volume = spec.task.volumes.clone();
    Ok(flags)
}

fn build(flags: JobFlags, subcommand: &str) -> Result<Submission> {
    let is_dry_run = flags.dry_run;
    let spec = match flags.into_spec(&Submitter::current()?) {
        Err(BuildError::Usage(problem)) => usage_error(subcommand, problem),
        built => built?,
    };
    for mistake in likely_mistakes::in_spec(&spec) {
        say(format_args!("warning: {mistake}"));
    }
    Ok(Submission { spec, is_dry_run })
}

impl FromArgMatches for JobArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}

impl Args for JobArgs {
    fn augment_args(command: Command) -> Command {
        JobFlags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        JobFlags::augment_args_for_update(command)
    }
}
