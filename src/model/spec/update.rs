//! `berth update`: the changes that a live job's spec may get.

use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use super::JobSpec;
use crate::model::{
    CPUS, GPUS, Scalar, Time, pb,
    pb::update_job_request::Time as WireTime,
    units::{MAX_DURATION, exact_duration},
    wire::{WireError, decode_duration, invalid},
};

/// `None` leaves a field as it is.
#[derive(Clone, Debug, Default)]
pub struct JobUpdate {
    pub time: Option<NewTime>,
    pub priority: Option<i32>,
    pub name: Option<String>,
    pub max_running: Option<Option<NonZeroU32>>,
    pub throttle_limit: Option<NonZeroU32>,
    pub queue: Option<String>,
    pub resources: BTreeMap<String, Scalar>,
    pub begin: Option<Time>,
    pub first: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum NewTime {
    Limit(Duration),
    Extra(Duration),
}

impl JobUpdate {
    /// Whether the job must be admitted anew, which it can be only while none of it is placed.
    pub fn needs_admission(&self) -> bool {
        self.queue.is_some() || !self.resources.is_empty()
    }

    /// The new spec, unchecked. `None` if time is added to a job that has no limit.
    pub fn applied_to(&self, old: &JobSpec) -> Option<JobSpec> {
        let mut spec = old.clone();
        if self.needs_admission() {
            spec.drop_queue_defaults();
        }
        spec.task.time_limit = match self.time {
            None => old.task.time_limit,
            Some(NewTime::Limit(limit)) => Some(limit),
            Some(NewTime::Extra(extra)) => Some((old.task.time_limit? + extra).min(MAX_DURATION)),
        };
        for (name, amount) in &self.resources {
            spec.task.resources.set(name, *amount);
            spec.has_default_cpus &= name != CPUS;
            spec.task.gpu.is_share &= name != GPUS;
        }
        spec.name = self.name.clone().unwrap_or(spec.name);
        spec.queue = self.queue.clone().unwrap_or(spec.queue);
        let placement = &mut spec.placement;
        placement.priority = self.priority.unwrap_or(placement.priority);
        placement.max_running = self.max_running.unwrap_or(placement.max_running);
        placement.begin = self.begin.or(placement.begin);
        if let Some(throttle) = &mut placement.throttle {
            throttle.limit = self.throttle_limit.unwrap_or(throttle.limit);
        }
        Some(spec)
    }

    /// What this has changed from `old` to `new`, in words. Every user may read them.
    pub fn describe(&self, old: &JobSpec, new: &JobSpec) -> String {
        let fields = |spec: &JobSpec| {
            let placement = &spec.placement;
            let begin =
                placement.begin.and_then(|at| jiff::Timestamp::from_second(at.0 / 1000).ok());
            [
                ("time", spec.task.time_limit.map(exact_duration)),
                ("priority", Some(placement.priority.to_string())),
                ("queue", Some(spec.queue.clone())),
                ("name", Some(spec.name.clone())),
                ("max-running", placement.max_running.map(|most| most.to_string())),
                ("throttle", placement.throttle.as_ref().map(ToString::to_string)),
                ("resources", Some(spec.task.resources.to_string())),
                ("begin", begin.map(|at| at.to_string())),
            ]
        };
        let or_none = |value: Option<String>| value.unwrap_or_else(|| "none".to_owned());
        let changed = fields(old).into_iter().zip(fields(new)).filter(|(old, new)| old != new);
        let mut changes: Vec<String> = changed
            .map(|((key, old), (_, new))| format!("{key} {} -> {}", or_none(old), or_none(new)))
            .collect();
        changes.extend(self.first.then(|| "first among its owner's jobs".to_owned()));
        changes.join(", ")
    }
}

impl TryFrom<pb::UpdateJobRequest> for JobUpdate {
    type Error = WireError;

    fn try_from(request: pb::UpdateJobRequest) -> Result<Self, WireError> {
        let amount = |(name, thousandths): (String, u64)| {
            Ok((name, Scalar::from_thousandths(thousandths).map_err(invalid("resources"))?))
        };
        Ok(Self {
            time: request.time.map(|time| match time {
                WireTime::TimeLimitMs(millis) => NewTime::Limit(decode_duration(millis)),
                WireTime::ExtraTimeMs(millis) => NewTime::Extra(decode_duration(millis)),
            }),
            priority: request.priority,
            name: request.name,
            max_running: request.max_running.map(NonZeroU32::new),
            throttle_limit: NonZeroU32::new(request.throttle_limit),
            queue: request.queue,
            resources: request
                .resources
                .into_iter()
                .map(amount)
                .collect::<Result<_, WireError>>()?,
            begin: request.begin_ms.map(Time),
            first: request.first,
        })
    }
}
