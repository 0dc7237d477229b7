//! The job's part of `berth run` and `berth submit`: flags, laid over a job file if there is one.

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::{
    file,
    flags::{BuildError, JobFlags},
    submitter::Submitter,
};
use crate::{cli::exit::usage_error, model::JobSpec};

/// It keeps the parser's matches, because only they say which flags were given.
pub struct JobArgs(ArgMatches);

impl JobArgs {
    /// Exits with 2, and the usage of `subcommand`, if the flags contradict each other.
    pub fn spec(self, subcommand: &str) -> Result<JobSpec> {
        match self.merged_flags()?.into_spec(&Submitter::current()?) {
            Err(BuildError::Usage(problem)) => usage_error(subcommand, problem),
            built => Ok(built?),
        }
    }

    fn merged_flags(&self) -> Result<JobFlags> {
        let given = JobFlags::from_arg_matches(&self.0)?;
        let Some(path) = &given.file else { return Ok(given) };
        let mut flags = file::read(path)?;
        flags.drop_overridden_by(&given);
        let path = file::name(path).display();
        ensure!(!flags.has_gpus_and_share(), "{path} has both `gpus` and `gpu-share`");
        flags.overlay(&self.0)?;
        ensure!(flags.has_command_or_image(), "{path} has no `command`, and none follows `--`");
        Ok(flags)
    }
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
