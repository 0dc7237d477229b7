//! A job's id as Slurm writes it. Two tags say which element of which array a job is.

use std::{fmt, str::FromStr};

use anyhow::Result;

use crate::{cli::flags::job::values::job_id, model::JobId, rpc::pb};

/// The id of the array's first element. That one does not have the tag.
pub const ARRAY_TAG: &str = "array";
pub const INDEX_TAG: &str = "array-index";

/// `42`, which is a job or all of an array, or `42_3`.
#[derive(Clone, Copy, PartialEq)]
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

    pub fn list(text: &str) -> Result<Vec<Self>> {
        text.split(',').filter(|id| !id.is_empty()).map(str::parse).collect()
    }

    pub fn names(self, job: &pb::Job) -> bool {
        let other = Self::of(job);
        self == other || (self.index.is_none() && [job.id, other.job].contains(&self.job))
    }
}

impl FromStr for SlurmId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (job, index) = text.split_once('_').map_or((text, None), |(j, i)| (j, Some(i)));
        Ok(Self { job: job_id(job)?, index: index.map(str::parse).transpose()? })
    }
}

impl fmt::Display for SlurmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.job)?;
        self.index.map_or(Ok(()), |index| write!(f, "_{index}"))
    }
}
