//! Conversion of the types that all three protocols share.

use std::time::Duration;

use uuid::Uuid;

use super::{WireEnum, WireError, decode_duration, invalid, non_empty, pb};
use crate::model::{
    AgentMessage, AttemptId, Kill, LastLines, Offsets, Outcome, OutputRange, PORTS, Ports, Reason,
    Resources, Role, Scalar, Stream, TaskId, TaskState, Time, Update, User,
};

impl From<TaskId> for pb::TaskId {
    fn from(TaskId { job, index }: TaskId) -> Self {
        Self { job, index }
    }
}

impl From<pb::TaskId> for TaskId {
    fn from(pb::TaskId { job, index }: pb::TaskId) -> Self {
        Self { job, index }
    }
}

impl From<User> for pb::User {
    fn from(User { name, uid, gid, groups }: User) -> Self {
        Self { name, uid: Some(uid), gid: Some(gid), groups }
    }
}

impl TryFrom<pb::User> for User {
    type Error = WireError;

    fn try_from(user: pb::User) -> Result<Self, WireError> {
        let uid = user.uid.ok_or(WireError::Missing("user.uid"))?;
        let gid = user.gid.ok_or(WireError::Missing("user.gid"))?;
        // To setresuid, -1 means "leave as it is", which here would be root.
        if [uid, gid].iter().chain(&user.groups).any(|&id| id == u32::MAX) {
            return Err(invalid("user")("4294967295 is not a user or a group"));
        }
        let name = non_empty(user.name).unwrap_or_else(|| uid.to_string());
        Ok(Self { name, uid, gid, groups: user.groups })
    }
}

pub fn resource_list(resources: &Resources) -> Vec<pb::Resource> {
    let entry = |name: &str, role: &Role| pb::Resource {
        name: name.to_owned(),
        role: role.queue().unwrap_or_default().to_owned(),
        ..pb::Resource::default()
    };
    let scalars = resources.scalars().map(|(name, role, amount)| pb::Resource {
        thousandths: amount.thousandths(),
        ..entry(name, role)
    });
    let range = |&(a, b): &(u16, u16)| pb::PortRange { first: a.into(), last: b.into() };
    let ports = resources.ports().map(|(role, ports)| pb::Resource {
        ranges: ports.ranges().iter().map(range).collect(),
        ..entry(PORTS, role)
    });
    scalars.chain(ports).collect()
}

impl TryFrom<&[pb::Resource]> for Resources {
    type Error = WireError;

    fn try_from(list: &[pb::Resource]) -> Result<Self, WireError> {
        let mut resources = Self::default();
        for entry in list {
            let added = add_resource(&mut resources, entry);
            added.map_err(|problem| invalid("resources")(format!("{}: {problem}", entry.name)))?;
        }
        Ok(resources)
    }
}

fn add_resource(
    resources: &mut Resources,
    entry: &pb::Resource,
) -> Result<(), Box<dyn std::error::Error>> {
    let role = if entry.role.is_empty() { Role::unreserved() } else { entry.role.parse()? };
    if entry.name != PORTS {
        let amount = Scalar::from_thousandths(entry.thousandths)?;
        return Ok(resources.add_scalar(&entry.name, role, amount)?);
    }
    let mut ranges = Vec::new();
    for range in &entry.ranges {
        ranges.push((range.first.try_into()?, range.last.try_into()?));
    }
    Ok(resources.add_ports(role, &Ports::from_ranges(ranges)?)?)
}

pub(super) fn attempt_id(text: &str) -> Result<AttemptId, WireError> {
    text.parse().map_err(invalid("attempt_id"))
}

impl From<Update> for pb::Update {
    fn from(update: Update) -> Self {
        Self {
            uuid: update.uuid.to_string(),
            attempt_id: update.attempt.to_string(),
            state: update.state.to_wire(),
            ended: update.state.has_ended(),
            time_ms: update.time.0,
            reason: update.outcome.reason.map_or(0, Reason::to_wire),
            message: update.outcome.message.unwrap_or_default(),
            exit_code: update.outcome.exit_code,
            signal: update.outcome.signal,
            gpus: update.gpus,
            usage: update.usage.map(Into::into),
            last_lines: update.outcome.last_lines.map(|lines| (*lines).into()),
        }
    }
}

/// Gives `Update`, or `UnknownUpdate` for a live state that is not an agent's to report.
pub fn decode_update(mut update: pb::Update) -> Result<AgentMessage, WireError> {
    use TaskState::*;
    // The update is stored, so it is cut to sizes that no honest agent exceeds.
    update.message.truncate(update.message.floor_char_boundary(16 << 10));
    update.gpus.retain(|uuid| uuid.len() <= 128);
    update.gpus.truncate(256);
    let attempt = attempt_id(&update.attempt_id)?;
    let uuid = update.uuid.parse().map_err(invalid("uuid"))?;
    let state = match TaskState::from_wire(update.state) {
        Some(state @ (Starting | Running | Killing | Finished | Failed | Killed | Gone)) => state,
        _ if update.ended => Failed,
        _ => return Ok(AgentMessage::UnknownUpdate { attempt, uuid }),
    };
    let outcome = Outcome {
        reason: Reason::from_wire(update.reason),
        message: non_empty(update.message),
        exit_code: update.exit_code,
        signal: update.signal,
        last_lines: update
            .last_lines
            .filter(|_| state == Failed)
            .and_then(|lines| LastLines::of(lines.stdout.as_bytes(), lines.stderr.as_bytes())),
    };
    Ok(AgentMessage::Update(Update {
        uuid,
        attempt,
        state,
        time: Time(update.time_ms),
        outcome,
        gpus: update.gpus,
        usage: update.usage.map(Into::into),
    }))
}

pub fn acknowledgement(attempt: AttemptId, uuid: Uuid) -> pb::Acknowledge {
    pb::Acknowledge { attempt_id: attempt.to_string(), uuid: uuid.to_string() }
}

impl From<(AttemptId, Kill)> for pb::Kill {
    fn from((attempt, kill): (AttemptId, Kill)) -> Self {
        Self {
            attempt_id: attempt.to_string(),
            grace_ms: kill.grace.map(|grace| grace.as_millis() as u64),
            reason: kill.reason.to_wire(),
        }
    }
}

impl From<(AttemptId, Duration)> for pb::SetTimeLimit {
    fn from((attempt, limit): (AttemptId, Duration)) -> Self {
        Self { attempt_id: attempt.to_string(), time_limit_ms: limit.as_millis() as u64 }
    }
}

impl From<&pb::Kill> for Kill {
    fn from(kill: &pb::Kill) -> Self {
        Self {
            reason: Reason::from_wire(kill.reason).unwrap_or(Reason::KilledByUser),
            grace: kill.grace_ms.map(decode_duration),
        }
    }
}

impl From<Offsets> for pb::Offsets {
    fn from(offsets: Offsets) -> Self {
        Self { stdout: offsets[Stream::Stdout], stderr: offsets[Stream::Stderr] }
    }
}

impl From<pb::Offsets> for Offsets {
    fn from(offsets: pb::Offsets) -> Self {
        Self([offsets.stdout, offsets.stderr])
    }
}

impl From<OutputRange> for pb::OutputRange {
    fn from(OutputRange { from, tail_lines, follow, hold, with_times }: OutputRange) -> Self {
        Self { from: Some(from.into()), tail_lines, follow, hold, with_times }
    }
}

impl From<pb::OutputRange> for OutputRange {
    fn from(
        pb::OutputRange { from, tail_lines, follow, hold, with_times }: pb::OutputRange,
    ) -> Self {
        Self { from: from.unwrap_or_default().into(), tail_lines, follow, hold, with_times }
    }
}
