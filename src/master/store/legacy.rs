//! Jobs as earlier formats stored them: the store's 1 and 2, and etcd's 1.
//!
//! There a job's record was flat, and had only a summary of its spec. The rest was in a second
//! record, which was deleted at the job's end. Ended jobs stay in that form until they expire.

use std::{sync::Arc, time::Duration};

use rusqlite::Row;
use serde::Deserialize;
use uuid::Uuid;

use super::sql::parse;
use crate::model::{
    Image, ImageSource, Job, JobId, JobSpec, JobStatus, OsText, PartialSpec, Placement, Quantities,
    Secrets, TaskSpec, User,
};

#[derive(Deserialize)]
struct FlatJob {
    id: JobId,
    request_id: Option<Uuid>,
    name: String,
    user: User,
    queue: String,
    command: Vec<OsText>,
    workdir: OsText,
    image: Option<ImageSource>,
    resources: Quantities,
    task_count: u32,
    #[serde(default)]
    placement: Placement,
    time_limit: Option<Duration>,
    /// Format 1 lacks it.
    grace: Option<Duration>,
    #[serde(flatten)]
    status: JobStatus,
}

/// The second record of a live job.
#[derive(Deserialize)]
pub struct SpecRecord {
    task: TaskSpec,
    retries: u32,
    requeue: bool,
}

/// Reads a job's record of any format.
pub fn parse_job(row: &Row<'_>) -> rusqlite::Result<Job> {
    parse(row).or_else(|error| parse::<FlatJob>(row).map(Job::from).map_err(|_| error))
}

impl From<FlatJob> for Job {
    fn from(job: FlatJob) -> Self {
        let image = |source| Image { source, login: None, entrypoint: None, pulls_anew: false };
        let task = TaskSpec {
            command: job.command,
            workdir: job.workdir,
            image: job.image.map(image),
            resources: job.resources,
            time_limit: job.time_limit,
            grace: job.grace.unwrap_or_default(),
            ..TaskSpec::default()
        };
        let spec = JobSpec {
            task_count: job.task_count,
            queue: job.queue,
            placement: job.placement,
            ..JobSpec::new(job.name, task)
        };
        let partial_spec = match job.grace {
            Some(_) => PartialSpec::Summary,
            None => PartialSpec::SummaryWithoutLimits,
        };
        Self {
            id: job.id,
            request_id: job.request_id,
            user: job.user,
            spec: Arc::new(spec),
            partial_spec: Some(partial_spec),
            status: job.status,
        }
    }
}

/// Gives a live job its whole spec, and returns the secrets that were in it.
pub fn complete_spec(job: &mut Job, SpecRecord { task, retries, requeue }: SpecRecord) -> Secrets {
    let mut spec = JobSpec { task, retries, requeue, ..JobSpec::clone(&job.spec) };
    let secrets = Secrets::take_from(&mut spec.task);
    job.spec = Arc::new(spec);
    job.partial_spec = None;
    secrets
}
