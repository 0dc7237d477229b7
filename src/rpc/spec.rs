//! Conversion of what a user asks to run.

use std::time::Duration;

use super::{WireError, encode_quantities, invalid, pb};
use crate::model::{
    CPUS, DEFAULT_GRACE, JobSpec, OpenFiles, OsText, Quantities, Scalar, TaskSpec,
    units::MAX_DURATION,
};

pub fn decode_duration(millis: u64) -> Duration {
    Duration::from_millis(millis).min(MAX_DURATION)
}

impl From<TaskSpec> for pb::TaskSpec {
    fn from(spec: TaskSpec) -> Self {
        Self {
            command: spec.command.into_iter().map(|text| text.0).collect(),
            environment: spec.environment.into_iter().map(|text| text.0).collect(),
            workdir: spec.workdir.0,
            resources: encode_quantities(&spec.resources),
            cpu_limit: spec.cpu_limit.map(Scalar::thousandths),
            time_limit_ms: spec.time_limit.map(|limit| limit.as_millis() as u64),
            grace_ms: Some(spec.grace.as_millis() as u64),
            umask: Some(spec.umask),
            open_files: spec
                .open_files
                .map(|OpenFiles { soft, hard }| pb::OpenFiles { soft, hard }),
            output_file: spec.output_file.unwrap_or_default().0,
            takes_input: spec.takes_input,
            expects_reader: spec.expects_reader,
        }
    }
}

impl TryFrom<pb::TaskSpec> for TaskSpec {
    type Error = WireError;

    fn try_from(spec: pb::TaskSpec) -> Result<Self, WireError> {
        let mut resources = Quantities::try_from(&spec.resources)?;
        if !spec.resources.contains_key(CPUS) {
            resources.set(CPUS, Scalar::ONE);
        }
        let cpu_limit = spec.cpu_limit.map(Scalar::from_thousandths).transpose();
        let present = |bytes: Vec<u8>| (!bytes.is_empty()).then_some(OsText(bytes));
        let spec = Self {
            command: spec.command.into_iter().map(OsText).collect(),
            environment: spec.environment.into_iter().map(OsText).collect(),
            workdir: present(spec.workdir).unwrap_or_else(|| "/".into()),
            resources,
            cpu_limit: cpu_limit.map_err(invalid("cpu_limit"))?,
            time_limit: spec.time_limit_ms.map(decode_duration),
            grace: spec.grace_ms.map_or(DEFAULT_GRACE, decode_duration),
            umask: spec.umask.unwrap_or(0o022) & 0o777,
            open_files: spec
                .open_files
                .map(|pb::OpenFiles { soft, hard }| OpenFiles { soft, hard }),
            output_file: present(spec.output_file),
            takes_input: spec.takes_input,
            expects_reader: spec.expects_reader,
        };
        spec.check()?;
        Ok(spec)
    }
}

impl From<JobSpec> for pb::SubmitJobRequest {
    fn from(spec: JobSpec) -> Self {
        Self {
            name: spec.name,
            task: Some(spec.task.into()),
            task_count: spec.task_count,
            retries: spec.retries,
            no_requeue: !spec.requeue,
            request_id: String::new(),
        }
    }
}

impl TryFrom<pb::SubmitJobRequest> for JobSpec {
    type Error = WireError;

    fn try_from(request: pb::SubmitJobRequest) -> Result<Self, WireError> {
        let spec = Self {
            name: request.name,
            task: request.task.ok_or(WireError::Missing("task"))?.try_into()?,
            task_count: request.task_count.max(1),
            retries: request.retries,
            requeue: !request.no_requeue,
        };
        spec.check()?;
        Ok(spec)
    }
}
