//! Conversion of what a user asks to run.

use std::time::Duration;

use super::{WireError, encode_quantities, invalid, non_empty, pb};
use crate::model::{
    CPUS, DEFAULT_GRACE, DEFAULT_QUEUE, Gang, Image, JobSpec, Login, OpenFiles, OsText, Placement,
    Quantities, Scalar, TaskSpec, Volume, WindowSize, units::MAX_DURATION,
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
            gpu: Some(spec.gpu.into()),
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
            image: spec.image.map(Into::into),
            volumes: spec.volumes.into_iter().map(Into::into).collect(),
            shm_bytes: spec.shm_bytes,
            terminal: spec.terminal.map(Into::into),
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
            workdir: present(spec.workdir)
                .unwrap_or_else(|| if spec.image.is_some() { "" } else { "/" }.into()),
            resources,
            gpu: spec.gpu.unwrap_or_default().into(),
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
            image: spec.image.map(TryInto::try_into).transpose()?,
            volumes: spec.volumes.into_iter().map(Into::into).collect(),
            shm_bytes: spec.shm_bytes,
            terminal: spec.terminal.map(Into::into),
        };
        spec.check()?;
        Ok(spec)
    }
}

impl From<Image> for pb::Image {
    fn from(Image { source, login, entrypoint, pulls_anew }: Image) -> Self {
        let (username, secret) = login
            .map(|login| (login.username.unwrap_or_default(), login.secret))
            .unwrap_or_default();
        let entrypoint = entrypoint.map(|text| text.0);
        Self { reference: source.to_string(), username, secret, entrypoint, pull: pulls_anew }
    }
}

impl TryFrom<pb::Image> for Image {
    type Error = WireError;

    fn try_from(image: pb::Image) -> Result<Self, WireError> {
        Ok(Self {
            source: image.reference.parse().map_err(invalid("image"))?,
            login: non_empty(image.secret)
                .map(|secret| Login { username: non_empty(image.username), secret }),
            entrypoint: image.entrypoint.map(OsText),
            pulls_anew: image.pull,
        })
    }
}

impl From<Volume> for pb::Volume {
    fn from(Volume { source, target, is_read_only }: Volume) -> Self {
        Self { source: source.0, target: target.0, read_only: is_read_only }
    }
}

impl From<pb::Volume> for Volume {
    fn from(pb::Volume { source, target, read_only }: pb::Volume) -> Self {
        Self { source: OsText(source), target: OsText(target), is_read_only: read_only }
    }
}

impl From<WindowSize> for pb::WindowSize {
    fn from(WindowSize { rows, columns }: WindowSize) -> Self {
        Self { rows: rows.into(), columns: columns.into() }
    }
}

impl From<pb::WindowSize> for WindowSize {
    fn from(size: pb::WindowSize) -> Self {
        let narrow = |count: u32| count.try_into().unwrap_or(u16::MAX);
        Self { rows: narrow(size.rows), columns: narrow(size.columns) }
    }
}

impl From<Placement> for pb::Placement {
    fn from(Placement { priority, gang, on, after, max_running, ports }: Placement) -> Self {
        let gang = gang.map(|Gang { is_hard, timeout, one_per_host }| pb::Gang {
            soft: !is_hard,
            timeout_ms: timeout.map(|timeout| timeout.as_millis() as u64),
            one_per_host,
        });
        Self {
            priority,
            gang,
            on: on.unwrap_or_default(),
            after: after.into_iter().collect(),
            max_running: max_running.map_or(0, Into::into),
            ports: ports.into(),
        }
    }
}

impl From<pb::Placement> for Placement {
    fn from(
        pb::Placement { priority, gang, on, after, max_running, ports }: pb::Placement,
    ) -> Self {
        let gang = gang.map(|pb::Gang { soft, timeout_ms, one_per_host }| Gang {
            is_hard: !soft,
            timeout: timeout_ms.map(decode_duration),
            one_per_host,
        });
        Self {
            priority,
            gang,
            on: non_empty(on),
            after: after.into_iter().collect(),
            max_running: max_running.try_into().ok(),
            ports: ports.try_into().unwrap_or(u16::MAX),
        }
    }
}

impl From<JobSpec> for pb::SubmitJobRequest {
    fn from(spec: JobSpec) -> Self {
        let mut task = pb::TaskSpec::from(spec.task);
        task.resources.retain(|name, _| !(name == CPUS && spec.has_default_cpus));
        Self {
            name: spec.name,
            task: Some(task),
            task_count: spec.task_count,
            retries: spec.retries,
            no_requeue: !spec.requeue,
            request_id: String::new(),
            queue: spec.queue,
            placement: Some(spec.placement.into()),
        }
    }
}

impl TryFrom<pb::SubmitJobRequest> for JobSpec {
    type Error = WireError;

    fn try_from(request: pb::SubmitJobRequest) -> Result<Self, WireError> {
        let task = request.task.ok_or(WireError::Missing("task"))?;
        let spec = Self {
            name: request.name,
            has_default_cpus: !task.resources.contains_key(CPUS),
            task: task.try_into()?,
            task_count: request.task_count.max(1),
            retries: request.retries,
            requeue: !request.no_requeue,
            queue: non_empty(request.queue).unwrap_or_else(|| DEFAULT_QUEUE.to_owned()),
            placement: request.placement.unwrap_or_default().into(),
        };
        spec.check()?;
        Ok(spec)
    }
}
