//! The options of `sbatch` and `srun`: which Berth honours, and what each source has given.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::getopt::{self, BadOption, Found, Spec};
use crate::cli::output::print::say;

/// In the notation of [`getopt::specs`]. Every option of Slurm's is listed, so that an abbreviation
/// means what it does there.
pub struct Table {
    program: &'static str,
    honoured: &'static [&'static str],
    /// They change neither where nor how the job runs, or Berth always acts that way.
    harmless: &'static [&'static str],
    refused: &'static [&'static str],
}

const HONOURED: &str = "chdir,D= cpus-per-task,c= gpus,G= gpus-per-node= \
    gpus-per-task= gres= job-name,J= nodelist,w= nodes,N= ntasks,n= ntasks-per-node= \
    tasks-per-node= quiet,Q exclude,x= exclusive? clusters,M= \
    distribution,m= gpu-bind= ntasks-per-gpu= overcommit,O";
const OF_STREAMS: &str = "error,e= export= input,i= open-mode= output,o=";
const HARMLESS: &str = "acctg-freq= contiguous cores-per-socket= cpu-freq= delay-boot= gres-flags= \
    hint= mem-bind= network= no-kill,k? ntasks-per-core= ntasks-per-socket= \
    oversubscribe,s profile= propagate? sockets-per-node= spread-job switches= threads-per-core= \
    time-min= tmp= use-min-nodes verbose,v prefer= extra-node-info,B=";
const REFUSED: &str = "bb= bbf= cluster-constraint= container= core-spec,S= deadline= \
    gid= gpu-freq= gpus-per-socket= licenses,L= mcs-label= mincpus= nodefile,F= \
    power= priority= reboot thread-spec= uid=";

const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];

/// These describe a job, and so mean nothing to a step.
const OF_JOB: &str = "account,A= begin,b= comment= constraint,C= cpus-per-gpu= dependency,d= hold,H \
    mail-type= mail-user= mem= mem-per-cpu= mem-per-gpu= nice? partition,p= qos,q= reservation= \
    time,t= wckey=";
const OF_STEP: &str =
    "exact jobid= kill-on-bad-exit,K? label,l mpi= overlap pty unbuffered,u wait,W=";
const HARMLESS_TO_STEP: &str =
    "accel-bind= cpu-bind= cpu_bind= disable-status,X preserve-env,E quit-on-interrupt";
const REFUSED_TO_STEP: &str = "bcast? epilog= het-group= immediate,I? multi-prog prolog= relative,r= \
    signal= task-epilog= task-prolog= test-only x11?";

pub const SBATCH: Table = Table {
    program: "sbatch",
    honoured: &[
        HONOURED,
        OF_STREAMS,
        OF_JOB,
        "array,a= kill-on-invalid-dep= no-requeue parsable requeue signal= test-only wait,W wrap=",
    ],
    harmless: &[HARMLESS, "get-user-env? ignore-pbs wait-all-nodes="],
    refused: &[REFUSED, "batch= export-file="],
};

pub const SALLOC: Table = Table {
    program: "salloc",
    honoured: &[HONOURED, OF_JOB],
    harmless: &[HARMLESS, "bell kill-command,K? no-bell wait-all-nodes="],
    refused: &[REFUSED, "immediate,I? no-shell signal= x11?"],
};

pub const SRUN_AS_JOB: Table = Table {
    program: "srun",
    honoured: &[HONOURED, OF_STREAMS, OF_JOB, OF_STEP],
    harmless: &[HARMLESS, HARMLESS_TO_STEP],
    refused: &[REFUSED, REFUSED_TO_STEP],
};

pub const SRUN_IN_JOB: Table = Table {
    program: "srun",
    honoured: &[HONOURED, OF_STREAMS, OF_STEP, "time,t="],
    harmless: &[
        HARMLESS,
        HARMLESS_TO_STEP,
        "account,A= comment= cpus-per-gpu= mem= mem-per-cpu= mem-per-gpu= nice? partition,p= qos,q= wckey=",
        "mail-type= mail-user= reservation=",
    ],
    refused: &[REFUSED, REFUSED_TO_STEP, "begin,b= constraint,C= dependency,d= hold,H"],
};

/// Where an option was given, as in `line 3`. Empty for the command line.
type Origin = String;

/// Of an option that is given twice, the later counts.
pub struct JobOptions {
    table: &'static Table,
    given: BTreeMap<&'static str, (String, Origin)>,
}

fn lists(lists: &'static [&'static str]) -> impl Iterator<Item = Spec> {
    lists.iter().copied().flat_map(getopt::specs)
}

fn describe(name: &str, origin: &str) -> String {
    if origin.is_empty() { format!("--{name}") } else { format!("--{name} ({origin})") }
}

impl JobOptions {
    pub fn new(table: &'static Table) -> Self {
        Self { table, given: BTreeMap::new() }
    }

    /// Returns the options at the start of `words`, and the rest.
    pub fn parse<'a>(&self, words: &'a [String]) -> Result<(Vec<Found>, &'a [String]), BadOption> {
        let Table { honoured, harmless, refused, .. } = *self.table;
        let specs: Vec<Spec> = [honoured, harmless, refused].into_iter().flat_map(lists).collect();
        getopt::leading(&specs, words)
    }

    pub fn add(&mut self, found: Vec<Found>, origin: &str) {
        for (name, value) in found {
            let name = if name == "tasks-per-node" { "ntasks-per-node" } else { name };
            // One way of asking for memory replaces another that a weaker source has given.
            if MEMORY.contains(&name) && !origin.starts_with("line") {
                self.given.retain(|other, (_, its_origin)| {
                    !MEMORY.contains(other) || its_origin == origin
                });
            }
            match name {
                "requeue" => self.given.remove("no-requeue"),
                _ => self.given.insert(name, (value, origin.to_owned())),
            };
        }
    }

    pub fn add_from_environment(&mut self, variables: &'static str) {
        for (variable, found) in getopt::from_environment(variables) {
            self.add(vec![found], variable);
        }
    }

    /// Refuses what Berth cannot honour, unless it is harmless. All of that gets one warning.
    pub fn check_support(&self) -> Result<()> {
        let given_of = |list| -> Vec<String> {
            let given = lists(list).filter_map(|spec| self.given.get_key_value(spec.name));
            // Steps share all of their job's memory, which is what 0 asks for.
            let given = given.filter(|(name, (value, _))| (**name, &**value) != ("mem", "0"));
            given.map(|(name, (_, origin))| describe(name, origin)).collect()
        };
        let (refused, harmless) = (given_of(self.table.refused), given_of(self.table.harmless));
        if !refused.is_empty() {
            bail!(
                "Berth does not support {}\n  help: see \"Coming from Slurm\" in the manual",
                refused.join(", ")
            );
        } else if !harmless.is_empty() {
            let program = self.table.program;
            say(format_args!("{program}: warning: Berth ignores {}", harmless.join(", ")));
        }
        Ok(())
    }

    pub fn program(&self) -> &'static str {
        self.table.program
    }

    pub fn has(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.given.get(name).map(|(value, _)| value.as_str())
    }

    /// The error names the option, and where it was given.
    pub fn value<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let Some((value, origin)) = self.given.get(name) else { return Ok(None) };
        let invalid =
            || BadOption(format!("Invalid {} specification `{value}`", describe(name, origin)));
        parse(value).with_context(invalid).map(Some)
    }
}
