//! A job in Slurm's words. One row may stand for all the waiting elements of an array.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result};

use super::{
    batch_command::BatchCommand, file_pattern::Writer, hostlist, job_id::SlurmId,
    output::record::Tres, variables,
};
use crate::{
    model::{CPUS, GPUS, MEM, Time, short_queue_name},
    rpc::pb::{self, JobState, Reason, WaitReason},
};

/// Begins the name of the throttle of `--dependency=singleton`.
pub const SINGLETON_PREFIX: &str = "singleton-";
const STATES: [(&str, &str); 16] = [
    ("PENDING", "PD"),
    ("RUNNING", "R"),
    ("COMPLETING", "CG"),
    ("COMPLETED", "CD"),
    ("CANCELLED", "CA"),
    ("FAILED", "F"),
    ("TIMEOUT", "TO"),
    ("OUT_OF_MEMORY", "OOM"),
    ("NODE_FAIL", "NF"),
    ("PREEMPTED", "PR"),
    // No job is ever in these, but a filter may name them.
    ("SUSPENDED", "S"),
    ("CONFIGURING", "CF"),
    ("REQUEUED", "RQ"),
    ("RESIZING", "RS"),
    ("BOOT_FAIL", "BF"),
    ("DEADLINE", "DL"),
];

pub struct JobRow {
    pub job: pb::Job,
    /// Empty unless they were asked for.
    pub tasks: Vec<pb::Task>,
    /// The array elements that it stands for.
    pub indexes: BTreeSet<u32>,
}

pub fn partition(queue: &str) -> &str {
    short_queue_name(queue)
}

pub fn state_named(name: &str) -> Result<&'static str> {
    let is_named = |(long, short): &&(&str, &str)| {
        long.eq_ignore_ascii_case(name) || short.eq_ignore_ascii_case(name)
    };
    Ok(STATES
        .iter()
        .find(is_named)
        .with_context(|| format!("Invalid job state specified: {name}"))?
        .0)
}

impl From<pb::Job> for JobRow {
    fn from(job: pb::Job) -> Self {
        Self { indexes: SlurmId::of(&job).index.into_iter().collect(), job, tasks: Vec::new() }
    }
}

impl JobRow {
    pub fn id(&self) -> String {
        let id = SlurmId::of(&self.job);
        match self.index_list().filter(|_| self.indexes.len() > 1) {
            Some(list) => format!("{}_[{list}]", id.job),
            None => id.to_string(),
        }
    }

    pub fn raw_id(&self) -> u64 {
        if self.indexes.len() > 1 { SlurmId::of(&self.job).job } else { self.job.id }
    }

    /// Such as `3`, or `1-4,7%2`.
    pub fn index_list(&self) -> Option<String> {
        let indexes: Vec<u32> = self.indexes.iter().copied().collect();
        let runs = indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let limit = self.throttle().filter(|_| indexes.len() > 1).map(|limit| format!("%{limit}"));
        (!indexes.is_empty()).then(|| variables::list(runs) + &limit.unwrap_or_default())
    }

    pub fn throttle(&self) -> Option<u32> {
        let throttle = self.job.placement.as_ref()?.throttle.as_ref()?;
        Some(throttle.limit).filter(|&limit| limit < u32::MAX && !self.is_singleton())
    }

    fn is_singleton(&self) -> bool {
        self.placement()
            .throttle
            .is_some_and(|throttle| throttle.name.starts_with(SINGLETON_PREFIX))
    }

    pub fn placement(&self) -> pb::Placement {
        self.job.placement.clone().unwrap_or_default()
    }

    pub fn state(&self) -> &'static str {
        let is_placed = self.job.task_counts.is_some_and(|counts| counts.running > 0);
        match (self.job.state(), self.job.reason()) {
            (JobState::Accepted, _) if is_placed => "RUNNING",
            (JobState::Accepted | JobState::Unspecified, _) => "PENDING",
            (JobState::Running, _) => "RUNNING",
            (JobState::Failing | JobState::Killing, _) => "COMPLETING",
            (JobState::Completed, _) => "COMPLETED",
            (_, Reason::Preempted) => "PREEMPTED",
            (JobState::Killed, _) | (_, Reason::DependencyFailed) => "CANCELLED",
            (_, Reason::TimeLimit) => "TIMEOUT",
            (_, Reason::MemoryLimit) => "OUT_OF_MEMORY",
            (_, Reason::AgentRebooted | Reason::AgentRemoved) => "NODE_FAIL",
            (JobState::Failed, _) => "FAILED",
        }
    }

    pub fn short_state(&self) -> &'static str {
        STATES.iter().find(|(long, _)| *long == self.state()).map_or("?", |(_, short)| short)
    }

    pub fn is_pending(&self) -> bool {
        self.state() == "PENDING"
    }

    pub fn reason(&self) -> &'static str {
        match self.job.waiting.as_ref().map(pb::Waiting::reason) {
            None if self.job.reason() == Reason::DependencyFailed => "DependencyNeverSatisfied",
            None if self.job.reason() == Reason::LaunchFailed => "JobLaunchFailure",
            Some(WaitReason::Resources) => "Resources",
            Some(WaitReason::Priority) => "Priority",
            Some(WaitReason::QueueLimit) => "AssocGrpTRES",
            Some(WaitReason::UserLimit) if self.throttle().is_some() => "JobArrayTaskLimit",
            Some(WaitReason::UserLimit) if self.is_singleton() => "Dependency",
            Some(WaitReason::UserLimit) => "QOSMaxTRESPerUser",
            Some(WaitReason::Dependency) => "Dependency",
            Some(WaitReason::Held) => "JobHeldUser",
            Some(WaitReason::BeginTime | WaitReason::RetryPause) => "BeginTime",
            Some(WaitReason::Reservation) if self.placement().reservation.is_empty() => {
                "ReqNodeNotAvail"
            }
            Some(WaitReason::Reservation) => "Reservation",
            Some(WaitReason::NoAgentFits) => "PartitionConfig",
            Some(WaitReason::Image | WaitReason::Unspecified) | None => "None",
        }
    }

    /// Empty once it is met.
    pub fn dependency(&self) -> String {
        let pb::Placement { after, after_any, after_failure, .. } = self.placement();
        let kinds = [("afterok", after), ("afterany", after_any), ("afternotok", after_failure)];
        let all =
            kinds.iter().flat_map(|(kind, ids)| ids.iter().map(move |id| format!("{kind}:{id}")));
        variables::list(all.filter(|_| ["Dependency", "JobHeldUser"].contains(&self.reason())))
    }

    pub fn tag(&self, name: &str) -> String {
        self.job.tags.get(name).cloned().unwrap_or_default()
    }

    /// In whole units.
    pub fn per_node(&self, resource: &str) -> u64 {
        self.job.resources.get(resource).copied().unwrap_or(0).div_ceil(1000)
    }

    pub fn total(&self) -> Tres {
        let nodes = self.job.task_count.into();
        let [cpus, mib, gpus] =
            [CPUS, MEM, GPUS].map(|name| self.per_node(name).saturating_mul(nodes));
        Tres { cpus, mib, nodes, gpus }
    }

    pub fn nodes(&self) -> Vec<String> {
        let mut seen = BTreeSet::from([""]);
        let first_on_each = self.tasks.iter().filter(|task| seen.insert(&task.agent));
        first_on_each.map(|task| task.agent.clone()).collect()
    }

    pub fn node_list(&self) -> String {
        hostlist::compress(&self.nodes())
    }

    /// `CODE:SIGNAL`.
    pub fn exit_code(&self) -> String {
        let (code, signal) = self.tasks.first().map_or((0, 0), |t| (t.exit_code(), t.signal()));
        format!("{code}:{signal}")
    }

    pub fn restarts(&self) -> u32 {
        self.tasks.first().map_or(0, |task| task.attempt.saturating_sub(1))
    }

    /// After a requeue, that of its latest run, if its tasks are known.
    pub fn start_ms(&self) -> Option<i64> {
        let latest =
            self.tasks.first().filter(|_| self.restarts() > 0).and_then(|t| t.attempts.last());
        latest
            .map(|attempt| attempt.placed_ms)
            .or(self.job.started_ms)
            .filter(|_| !self.is_pending())
    }

    pub fn start_or_estimate_ms(&self) -> Option<i64> {
        self.start_ms().or(self.job.waiting.as_ref().and_then(|wait| wait.expected_start_ms))
    }

    pub fn run_time_ms(&self) -> u64 {
        let last_run = self.tasks.first().and_then(|task| task.attempts.last());
        let until =
            last_run.and_then(|run| run.ended_ms).or(self.job.ended_ms).unwrap_or(Time::now().0);
        self.start_ms().map_or(0, |start| until.saturating_sub(start).max(0).unsigned_abs())
    }

    pub fn workdir(&self) -> String {
        String::from_utf8_lossy(&self.job.workdir).into_owned()
    }

    fn words(&self) -> Vec<String> {
        self.job.command.iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect()
    }

    /// `None` also if the caller may not see the job's command.
    pub fn batch(&self) -> Option<BatchCommand> {
        BatchCommand::of(&self.words())
    }

    pub fn command(&self) -> String {
        let words = match self.batch() {
            Some(BatchCommand { script, arguments, .. }) => {
                script.into_iter().chain(arguments).collect()
            }
            None => self.words(),
        };
        words.join(" ")
    }

    /// The paths of a batch job's input, output and errors.
    pub fn paths(&self) -> Option<[String; 3]> {
        let id = SlurmId::of(&self.job);
        let batch = self.batch()?;
        let files = batch.files.of(&Writer {
            job: self.raw_id(),
            element: id.index.filter(|_| self.indexes.len() == 1).map(|index| (id.job, index)),
            name: &batch.name,
            user: &self.job.user,
            step: None,
            node: self.tasks.first().map_or("%N", |task| &task.agent),
            node_index: 0,
            rank: 0,
        });
        let paths = [files.input, files.output.clone(), files.error.or(files.output)];
        let workdir = self.workdir();
        let full =
            |path: Option<String>| Path::new(&workdir).join(path.as_deref().unwrap_or("/dev/null"));
        Some(paths.map(|path| full(path).display().to_string()))
    }
}
