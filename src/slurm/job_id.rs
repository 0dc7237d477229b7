//! A job's id as Slurm writes it. Two tags say which element of which array a job is.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result, ensure};

use crate::{cli::flags::job::values::job_id, model::JobId, rpc::pb};

/// The id of the array's first element. That one does not have the tag.
pub const ARRAY_TAG: &str = "array";
pub const INDEX_TAG: &str = "array-index";

/// `42`, which is a job or all of an array, or `42_3`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlurmId {
    pub job: JobId,
    pub index: Option<u32>,
}

impl SlurmId {
    pub fn of(job: &pb::Job) -> Self {
        let index = job.tags.get(INDEX_TAG).and_then(|index| index.parse().ok());
        let array = job.tags.get(ARRAY_TAG).filter(|_| index.is_some());
        Self { job: array.and_then(|id| id.parse().ok()).unwrap_or(job.id), index }
    }

    /// Each id that names the job.
    pub fn all_of(job: &pb::Job) -> [Self; 3] {
        let own = Self::of(job);
        [own, Self { index: None, ..own }, Self { job: job.id, index: None }]
    }
}

impl FromStr for SlurmId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            !text.contains('.'),
            "{text} is a step, and Berth's steps have no ids outside their job"
        );
        let (job, index) = text.split_once('_').map_or((text, None), |(j, i)| (j, Some(i)));
        let invalid = || format!("Invalid job id {text}");
        let index = index.filter(|index| *index != "*").map(str::parse).transpose();
        Ok(Self { job: job_id(job).with_context(invalid)?, index: index.with_context(invalid)? })
    }
}

impl fmt::Display for SlurmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.job)?;
        self.index.map_or(Ok(()), |index| write!(f, "_{index}"))
    }
}
