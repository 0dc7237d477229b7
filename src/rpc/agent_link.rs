//! Conversion of what agent and master send on their control stream.

use std::sync::Arc;

use prost::Message;

use super::{
    WireError, acknowledgement,
    common::attempt_id,
    decode_duration, decode_update, encode_quantities, fetch, invalid, non_empty,
    pb::{self, agent_message::Kind as FromAgent, master_message::Kind as FromMaster},
    resource_list,
};
use crate::model::{
    AgentInfo, AgentMessage, AttemptId, AttemptReport, Capabilities, DEFAULT_QUEUE, FetchImage,
    GPUS, Launch, MasterMessage, OpenTunnel, Quantities, Registration, Rendezvous, Scalar, Term,
    User, full_queue_name, is_identifier,
};

/// These two limits keep each record that the master stores within the size that etcd accepts.
const MAX_DESCRIPTION_BYTES: usize = 128 << 10;
const MAX_REPORT_BYTES: usize = 32 << 10;

impl From<AgentMessage> for pb::AgentMessage {
    fn from(message: AgentMessage) -> Self {
        let kind = match message {
            AgentMessage::Register(registration) => FromAgent::Register((*registration).into()),
            AgentMessage::Update(update) => FromAgent::Update(update.into()),
            AgentMessage::UnknownUpdate { attempt, uuid } => FromAgent::Update(pb::Update {
                attempt_id: attempt.to_string(),
                uuid: uuid.to_string(),
                ..pb::Update::default()
            }),
            AgentMessage::Heartbeat => FromAgent::Heartbeat(pb::Heartbeat {}),
            AgentMessage::BusyGpus(gpus) => FromAgent::BusyGpus(gpus.into()),
            AgentMessage::Samples(samples) => FromAgent::Samples(samples.into()),
            AgentMessage::CachedImages(images) => FromAgent::CachedImages(images.into()),
            AgentMessage::FetchReport(id, state) => {
                FromAgent::FetchReport(fetch::encode_report(id, state))
            }
            AgentMessage::HostProblem(problem) => {
                FromAgent::HostProblem(problem.unwrap_or_default())
            }
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<pb::AgentMessage> for AgentMessage {
    type Error = WireError;

    fn try_from(message: pb::AgentMessage) -> Result<Self, WireError> {
        Ok(match message.kind.ok_or(WireError::UnknownKind)? {
            FromAgent::Register(register) => Self::Register(Box::new(register.try_into()?)),
            FromAgent::Update(update) => decode_update(update)?,
            FromAgent::Heartbeat(_) => Self::Heartbeat,
            FromAgent::BusyGpus(busy) => Self::BusyGpus(busy.into()),
            FromAgent::Samples(samples) => Self::Samples(samples.into()),
            FromAgent::CachedImages(images) => Self::CachedImages(images.into()),
            FromAgent::FetchReport(report) => Self::FetchReport(report.id, report.into()),
            FromAgent::HostProblem(mut problem) => {
                problem.truncate(problem.floor_char_boundary(MAX_REPORT_BYTES));
                Self::HostProblem(non_empty(problem))
            }
        })
    }
}

impl From<Registration> for pb::Register {
    fn from(Registration { info, cluster_id, busy_gpus, attempts, .. }: Registration) -> Self {
        let report = |report: AttemptReport| pb::AttemptReport {
            attempt_id: report.id.to_string(),
            ended: report.ended,
            task: Some(report.task.into()),
            user: Some(report.user.into()),
            queue: report.queue,
            resources: encode_quantities(&report.resources),
            gpus: report.gpus,
            share_group: report.share_group,
            ports: report.ports.into_iter().map(Into::into).collect(),
        };
        Self {
            name: info.name,
            agent_id: info.id,
            boot_id: info.boot_id,
            cluster_id: cluster_id.unwrap_or_default(),
            version: info.version,
            device_control: info.device_control,
            resources: resource_list(&info.resources),
            gpus: info.gpus.into_iter().map(Into::into).collect(),
            address: info.address.unwrap_or_default(),
            busy_gpus: Some(busy_gpus.into()),
            gpu_problem: info.gpu_problem.unwrap_or_default(),
            attempts: attempts.into_iter().map(report).collect(),
            accepts_tunnels: true,
            passes_late_input: info.passes_late_input,
            protocol_revision: info.capabilities.protocol_revision,
            features: info.capabilities.features.into_iter().collect(),
        }
    }
}

impl TryFrom<pb::Register> for Registration {
    type Error = WireError;

    fn try_from(mut register: pb::Register) -> Result<Self, WireError> {
        let attempts = std::mem::take(&mut register.attempts);
        if register.encoded_len() > MAX_DESCRIPTION_BYTES {
            return Err(invalid("resources")("an agent may take 128 KiB to describe itself"));
        }
        if !AgentInfo::is_valid_name(&register.name) {
            return Err(invalid("name")("expected 1 to 253 letters, digits, `.`, `-` or `_`"));
        }
        let info = AgentInfo {
            name: register.name,
            id: non_empty(register.agent_id).ok_or(WireError::Missing("agent_id"))?,
            boot_id: non_empty(register.boot_id).ok_or(WireError::Missing("boot_id"))?,
            version: register.version,
            device_control: register.device_control,
            resources: register.resources.as_slice().try_into()?,
            gpus: register.gpus.into_iter().map(Into::into).collect(),
            gpu_problem: non_empty(register.gpu_problem),
            address: host("address", register.address)?,
            passes_late_input: register.passes_late_input,
            capabilities: Capabilities {
                protocol_revision: register.protocol_revision,
                features: register.features.iter().map(|name| name.to_ascii_lowercase()).collect(),
            },
        };
        Ok(Self {
            info,
            cluster_id: non_empty(register.cluster_id),
            master_address: None,
            busy_gpus: register.busy_gpus.unwrap_or_default().into(),
            attempts: attempts.into_iter().map(decode_report).collect::<Result<_, _>>()?,
        })
    }
}

/// The attempt runs even if its report is incomplete, so only a malformed id is an error.
fn decode_report(report: pb::AttemptReport) -> Result<AttemptReport, WireError> {
    if report.encoded_len() > MAX_REPORT_BYTES {
        return Ok(AttemptReport {
            ended: report.ended,
            ..AttemptReport::bare(attempt_id(&report.attempt_id)?)
        });
    }
    let mut resources = Quantities::try_from(&report.resources).unwrap_or_default();
    let whole_gpus = report.gpus.iter().filter(|uuid| !uuid.starts_with("MIG-")).count() as u64;
    let is_share = whole_gpus <= 1 && (1..1000).contains(&resources.get(GPUS).thousandths());
    let share_group = report.share_group.filter(|_| is_share);
    if share_group.is_none() {
        resources.set(GPUS, resources.get(GPUS).max(Scalar::whole(whole_gpus)));
    }
    Ok(AttemptReport {
        id: attempt_id(&report.attempt_id)?,
        ended: report.ended,
        task: report.task.unwrap_or_default().into(),
        user: report.user.and_then(|user| user.try_into().ok()).unwrap_or_else(User::root),
        queue: queue_or_default(report.queue),
        resources,
        gpus: report.gpus,
        share_group,
        ports: report.ports.into_iter().filter_map(|number| port(number).ok()).collect(),
    })
}

fn queue_or_default(queue: String) -> String {
    if is_identifier(&queue) { full_queue_name(&queue) } else { DEFAULT_QUEUE.to_owned() }
}

fn host(field: &'static str, text: String) -> Result<Option<String>, WireError> {
    match non_empty(text) {
        Some(text) if !AgentInfo::is_valid_address(&text) => {
            Err(invalid(field)("expected a host's name or an IP address"))
        }
        host => Ok(host),
    }
}

fn port(number: u32) -> Result<u16, WireError> {
    number.try_into().map_err(invalid("port"))
}

impl From<MasterMessage> for pb::MasterMessage {
    fn from(message: MasterMessage) -> Self {
        let kind = match message {
            MasterMessage::Registered { term, timeout, requeues_host_faults, fetches_images } => {
                FromMaster::Registered(pb::Registered {
                    fetches_images,
                    requeues_host_faults,
                    cluster_id: term.cluster_id,
                    epoch: term.epoch,
                    timeout_ms: timeout.unwrap_or_default().as_millis() as u64,
                })
            }
            MasterMessage::Refused { message, removed } => {
                FromMaster::Refused(pb::Refused { message, removed })
            }
            MasterMessage::Launch(launch) => FromMaster::Launch(Box::new((*launch).into())),
            MasterMessage::BadLaunch { attempt, .. } => FromMaster::Launch(Box::new(pb::Launch {
                attempt_id: attempt.to_string(),
                ..pb::Launch::default()
            })),
            MasterMessage::Kill(attempt, kill) => FromMaster::Kill((attempt, kill).into()),
            MasterMessage::SetTimeLimit(attempt, limit) => {
                FromMaster::SetTimeLimit((attempt, limit).into())
            }
            MasterMessage::Acknowledge { attempt, uuid } => {
                FromMaster::Acknowledge(acknowledgement(attempt, uuid))
            }
            MasterMessage::Recall(attempt) => {
                FromMaster::Recall(pb::Recall { attempt_id: attempt.to_string() })
            }
            MasterMessage::Drain(draining) => FromMaster::Drain(pb::Drain { draining }),
            MasterMessage::ResumeGpu(uuid) => FromMaster::ResumeGpu(pb::ResumeGpu { uuid }),
            MasterMessage::QuarantineGpu { uuid, reason } => {
                FromMaster::QuarantineGpu(pb::QuarantineGpu { uuid, reason })
            }
            MasterMessage::FetchImage(fetch) => FromMaster::FetchImage(Box::new((*fetch).into())),
            MasterMessage::BadFetch { id, .. } => {
                FromMaster::FetchImage(Box::new(pb::FetchImage { id, ..Default::default() }))
            }
            MasterMessage::CancelFetch(id) => FromMaster::CancelFetch(id),
            MasterMessage::Heartbeat => FromMaster::Heartbeat(pb::Heartbeat {}),
            MasterMessage::CloseTunnel(id) => FromMaster::CloseTunnel(id),
            MasterMessage::OpenTunnel(open) => FromMaster::OpenTunnel(pb::OpenTunnel {
                tunnel_id: open.id,
                attempt_id: open.attempt.map(|id| id.to_string()).unwrap_or_default(),
                method: open.method,
                caller_uid: open.caller_uid,
                only_request: open.only_request,
            }),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<pb::MasterMessage> for MasterMessage {
    type Error = WireError;

    fn try_from(message: pb::MasterMessage) -> Result<Self, WireError> {
        Ok(match message.kind.ok_or(WireError::UnknownKind)? {
            FromMaster::Registered(pb::Registered {
                cluster_id,
                epoch,
                timeout_ms,
                requeues_host_faults,
                fetches_images,
            }) => {
                let timeout = (timeout_ms > 0).then(|| decode_duration(timeout_ms));
                Self::Registered {
                    term: Term { cluster_id, epoch },
                    timeout,
                    requeues_host_faults,
                    fetches_images,
                }
            }
            FromMaster::Refused(pb::Refused { message, removed }) => {
                Self::Refused { message, removed }
            }
            FromMaster::Launch(launch) => {
                let attempt = attempt_id(&launch.attempt_id)?;
                match decode_launch(attempt, *launch) {
                    Ok(launch) => Self::Launch(Box::new(launch)),
                    Err(problem) => Self::BadLaunch { attempt, problem: problem.to_string() },
                }
            }
            FromMaster::Kill(kill) => Self::Kill(attempt_id(&kill.attempt_id)?, (&kill).into()),
            FromMaster::SetTimeLimit(set) => {
                Self::SetTimeLimit(attempt_id(&set.attempt_id)?, decode_duration(set.time_limit_ms))
            }
            FromMaster::Acknowledge(acknowledge) => Self::Acknowledge {
                attempt: attempt_id(&acknowledge.attempt_id)?,
                uuid: acknowledge.uuid.parse().map_err(invalid("uuid"))?,
            },
            FromMaster::Recall(recall) => Self::Recall(attempt_id(&recall.attempt_id)?),
            FromMaster::Drain(drain) => Self::Drain(drain.draining),
            FromMaster::QuarantineGpu(pb::QuarantineGpu { uuid, reason }) => {
                Self::QuarantineGpu { uuid, reason }
            }
            FromMaster::ResumeGpu(resume) => Self::ResumeGpu(resume.uuid),
            FromMaster::FetchImage(fetch) => {
                let id = fetch.id;
                match FetchImage::try_from(*fetch) {
                    Ok(fetch) => Self::FetchImage(Box::new(fetch)),
                    Err(problem) => Self::BadFetch { id, problem: problem.to_string() },
                }
            }
            FromMaster::CancelFetch(id) => Self::CancelFetch(id),
            FromMaster::Heartbeat(_) => Self::Heartbeat,
            FromMaster::CloseTunnel(id) => Self::CloseTunnel(id),
            FromMaster::OpenTunnel(open) => Self::OpenTunnel(OpenTunnel {
                id: open.tunnel_id,
                attempt: non_empty(open.attempt_id).map(|id| attempt_id(&id)).transpose()?,
                method: open.method,
                caller_uid: open.caller_uid,
                only_request: open.only_request,
            }),
            // The agent has answered these already, unless their attempt id is malformed.
            FromMaster::OpenOutput(_)
            | FromMaster::OpenInput(_)
            | FromMaster::OpenExec(_)
            | FromMaster::AskImages(_) => return Err(invalid("attempt_id")("expected a UUID")),
        })
    }
}

impl From<Launch> for pb::Launch {
    fn from(launch: Launch) -> Self {
        Self {
            attempt_id: launch.id.to_string(),
            cluster_id: launch.term.cluster_id,
            epoch: launch.term.epoch,
            boot_id: launch.boot_id,
            agent_id: launch.agent_id.unwrap_or_default(),
            user: Some(launch.user.into()),
            spec: Some(Arc::unwrap_or_clone(launch.spec).into()),
            task: Some(launch.task.into()),
            attempt: launch.attempt,
            reported_index: Some(launch.reported_index),
            task_count: launch.task_count,
            queue: launch.queue,
            grant: Some(launch.grant.into()),
            may_be_handed_back: launch.may_be_handed_back,
            fetch_failure: launch.fetch_failure.unwrap_or_default(),
            checks_user: launch.checks_user,
            ports: launch.ports.into_iter().map(Into::into).collect(),
            rendezvous: launch.rendezvous.map(|Rendezvous { host, port }| pb::Rendezvous {
                host: host.unwrap_or_default(),
                port: port.into(),
            }),
        }
    }
}

fn decode_launch(id: AttemptId, launch: pb::Launch) -> Result<Launch, WireError> {
    let rendezvous = |at: pb::Rendezvous| -> Result<Rendezvous, WireError> {
        Ok(Rendezvous { host: host("rendezvous", at.host)?, port: port(at.port)? })
    };
    Ok(Launch {
        id,
        term: Term { cluster_id: launch.cluster_id, epoch: launch.epoch },
        boot_id: non_empty(launch.boot_id).ok_or(WireError::Missing("boot_id"))?,
        agent_id: non_empty(launch.agent_id),
        task: launch.task.unwrap_or_default().into(),
        attempt: launch.attempt.max(1),
        reported_index: launch.reported_index.unwrap_or(launch.task.unwrap_or_default().index),
        task_count: launch.task_count.max(1),
        user: launch.user.ok_or(WireError::Missing("user"))?.try_into()?,
        queue: queue_or_default(launch.queue),
        grant: launch.grant.unwrap_or_default().into(),
        may_be_handed_back: launch.may_be_handed_back,
        checks_user: launch.checks_user,
        ports: launch.ports.into_iter().map(port).collect::<Result<_, _>>()?,
        fetch_failure: non_empty(launch.fetch_failure),
        rendezvous: launch.rendezvous.map(rendezvous).transpose()?,
        spec: Arc::new(launch.spec.ok_or(WireError::Missing("spec"))?.try_into()?),
    })
}
