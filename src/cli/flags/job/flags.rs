//! The flags that describe a job. `to_spec.rs` makes a spec of them.
//!
//! A flag is declared here alone. Its key in a job file, its help and its manual page follow.

use std::{ffi::OsString, num::NonZeroU32, path::PathBuf, time::Duration};

use clap::builder::{OsStringValueParser, TypedValueParser};

use super::values::{self, ResourceList};
use crate::model::{
    ImageSource, JobId, OsText, Scalar, StopOrder, Throttle, Time, Volume, Warning,
    units::{parse_bytes, parse_duration},
};
use crate::{cli::flags::values::feature, model::NotifyOn};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum GangKind {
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
    pub(super) gpu_model: Option<String>,
    /// Only GPUs with at least this much memory, by the size that they are sold as
    #[arg(long, value_name = "SIZE", value_parser = values::memory)]
    pub(super) gpu_mem: Option<Scalar>,
    /// CPUs reserved for each task, and its weight; idle CPU may be used too [default: 1]
    #[arg(long, value_name = "N", value_parser = values::positive, allow_negative_numbers = true)]
    pub(super) cpus: Option<Scalar>,
    /// A hard cap on each task's CPU use
    #[arg(long, value_name = "N", value_parser = values::positive, allow_negative_numbers = true)]
    pub(super) cpu_limit: Option<Scalar>,
    /// Give the task its --cpus for itself, near its GPUs
    #[arg(long)]
    pub(super) pin_cpus: bool,
    /// Memory reserved for each task, and its hard limit, as in 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = values::memory, allow_negative_numbers = true)]
    pub(super) mem: Option<Scalar>,
    /// Any scalar resources for each task, as in `cpus:2;licences:1`
    #[arg(long, value_name = "TEXT", value_parser = values::resources)]
    pub(super) resources: Option<ResourceList>,
    /// Host ports for each task, given as BERTH_PORTS [default: 0]
    #[arg(long, value_name = "N")]
    pub(super) ports: Option<u16>,
    /// A name that everyone can see [default: the program's]
    #[arg(long)]
    pub(super) name: Option<String>,
    /// A note that everyone can see, and that has no effect; may be repeated
    #[arg(long, value_name = "K=V", value_parser = values::tag)]
    pub(super) tag: Vec<(String, String)>,
    /// Have the site's notifier tell you of these: start, end, fail
    #[arg(long, value_name = "WHEN", value_delimiter = ',', value_parser = values::notify)]
    pub(super) notify: Vec<NotifyOn>,
    /// Set a variable; may be repeated
    #[arg(short, long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(values::variable))]
    pub(super) env: Vec<OsText>,
    /// Where the command runs [default: here, or the image's directory]
    #[arg(short, long, value_name = "DIR")]
    pub(super) workdir: Option<PathBuf>,
    /// Also append the output to this file; %j is the job, and %t the task's index
    #[arg(long, value_name = "PATH")]
    pub(super) output: Option<PathBuf>,
    /// Append standard error to this file, and not to that of --output
    #[arg(long, value_name = "PATH")]
    pub(super) error: Option<PathBuf>,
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
    pub(super) max_running: Option<NonZeroU32>,
    /// Start all tasks together; at the timeout a hard gang fails, and a soft one goes on task by task
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub(super) gang: Option<GangKind>,
    /// How long a gang may wait for its first start [default: for ever]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    pub(super) gang_timeout: Option<Duration>,
    /// A hard gang of N tasks, one to a host
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub(super) nodes: Option<NonZeroU32>,
    /// With --nodes or --gang hard: only task 0 runs the command, and the others hold their room for its steps
    #[arg(long)]
    pub(super) allocate: bool,
    /// The queue, with or without `root.` [default: root.default]
    #[arg(long, value_name = "Q")]
    pub(super) queue: Option<String>,
    /// Higher goes first within the queue [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(super) priority: Option<i32>,
    /// Run only on this agent
    #[arg(long, value_name = "AGENT")]
    pub(super) on: Option<String>,
    /// Never run on these agents
    #[arg(long, value_name = "AGENT", value_delimiter = ',')]
    pub(super) exclude: Vec<String>,
    /// Run only on agents that were started with each of these as a --feature
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = feature)]
    pub(super) feature: Vec<String>,
    /// Run only within this reservation; see `berth reserve list`
    #[arg(long, value_name = "NAME")]
    pub(super) reservation: Option<String>,
    /// Give each task a host to itself, with its CPUs and GPUs
    #[arg(long)]
    pub(super) exclusive: bool,
    /// Wait for `berth release`
    #[arg(long)]
    pub(super) hold: bool,
    /// Start no sooner than this, as in 09:00, 2027-01-05T09:00 or +2h
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub(super) begin: Option<Time>,
    /// Start once these jobs have completed, and fail if one does not
    #[arg(long, value_name = "JOB", value_delimiter = ',', value_parser = values::job_id)]
    pub(super) after: Vec<JobId>,
    /// Start once these jobs have ended, in any way
    #[arg(long, value_name = "JOB", value_delimiter = ',', value_parser = values::job_id)]
    pub(super) after_any: Vec<JobId>,
    /// Start once these jobs have ended, if one of them did not complete
    #[arg(long, value_name = "JOB", value_delimiter = ',', value_parser = values::job_id)]
    pub(super) after_failure: Vec<JobId>,
    /// Run only N of your jobs with this NAME at once, in the order of their submission
    #[arg(long, value_name = "NAME=N", value_parser = values::throttle)]
    pub(super) throttle: Option<Throttle>,
    /// End each task after this long, as in 90s, 2h30m or 3d
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    pub(super) time: Option<Duration>,
    /// Send the command this signal so long before its time limit, and when it is preempted, as in
    /// USR1@5m
    #[arg(long, value_name = "SIG@DUR", value_parser = values::warning)]
    pub(super) warn: Option<Warning>,
    /// Requeue a task at its time limit, up to this many times [default: 0]
    #[arg(long, value_name = "N")]
    pub(super) resume: Option<u32>,
    /// How long a task has between SIGTERM and SIGKILL [default: 30s]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    pub(super) grace: Option<Duration>,
    /// Who gets SIGTERM when: workers after their parents, all at once, or the command before the
    /// rest [default: workers-last]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    pub(super) stop: Option<StopOrder>,
    /// New attempts for a task that fails [default: 0]
    #[arg(long, value_name = "N")]
    pub(super) retries: Option<u32>,
    /// Do not start a task again after it was preempted, or its host rebooted or was removed
    #[arg(long)]
    pub(super) no_requeue: bool,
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
    pub(super) shm_size: Option<u64>,
    /// May mount in user namespaces of its own, as Apptainer, bubblewrap and FUSE do
    #[arg(long, help_heading = "Files")]
    pub(super) nested: bool,
    /// Replace the image's entrypoint; '' for none
    #[arg(long, value_name = "PROGRAM", help_heading = "Files")]
    pub(super) entrypoint: Option<OsString>,
    /// Ask the registry what the tag means now, even if the host has the image
    #[arg(long, help_heading = "Files")]
    pub(super) pull: bool,
    /// The program and its arguments; no shell reads them
    #[arg(required_unless_present_any = ["file", "image"], trailing_var_arg = true, help_heading = "Arguments")]
    pub(super) command: Vec<OsString>,
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    #[test]
    fn each_flag_is_in_the_docs_table() {
        let page = include_str!("../../../../docs/jobs.md");
        let rows: Vec<&str> = page.lines().filter(|line| line.starts_with("| `")).collect();
        let parser = JobFlags::augment_args(clap::Command::new("job"));
        for flag in parser.get_arguments().filter_map(clap::Arg::get_long) {
            let is_named = |row: &&str| {
                let first_cell = row.split(" | ").next().unwrap();
                first_cell.split([' ', '`', ',']).any(|word| word == format!("--{flag}"))
            };
            assert!(rows.iter().any(is_named), "docs/jobs.md has no row for --{flag}");
        }
    }
}
