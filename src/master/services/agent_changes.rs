//! The calls that take an agent or a GPU out of service, or put it back.

use tonic::{Request, Response, Status};

use super::{Answer, Master};
use crate::{
    master::{cluster::AgentChange, engine::Core},
    model::AuditKind,
    rpc::{
        WireError, non_empty,
        pb::{self, change_agent_request::Change},
    },
};

pub async fn change_agent(
    master: &Master,
    request: Request<pb::ChangeAgentRequest>,
) -> Answer<pb::ChangeAgentResponse> {
    let by = master.top_admin(&request).await?;
    let request = request.into_inner();
    let reason = checked_reason(request.reason.clone())?;
    let (action, change) = match request.change() {
        Change::Drain => ("drain", AgentChange::Drain { reason: non_empty(reason.clone()) }),
        Change::Resume => ("resume", AgentChange::Resume),
        Change::Remove => ("remove", AgentChange::Remove),
        Change::Unspecified => return Err(WireError::Missing("change").into()),
    };
    let apply = move |Core { cluster, .. }: &mut Core| {
        let changed = cluster.change_agent(&request.name, change);
        changed.map_err(|error| Status::not_found(error.to_string()))?;
        cluster.audit(&by, AuditKind::Agent, &request.name, action, &reason);
        Ok(Response::new(pb::ChangeAgentResponse { last_seq: cluster.last_seq() }))
    };
    master.engine.change(apply).await
}

pub async fn quarantine_gpu(
    master: &Master,
    request: Request<pb::QuarantineGpuRequest>,
) -> Answer<pb::QuarantineGpuResponse> {
    let by = master.top_admin(&request).await?;
    let pb::QuarantineGpuRequest { uuid, reason } = request.into_inner();
    let reason = non_empty(checked_reason(reason)?).ok_or(WireError::Missing("reason"))?;
    let quarantine = move |Core { cluster, .. }: &mut Core| {
        let asked = cluster.quarantine_gpu(&uuid, format!("{reason} (by {by})"));
        let uuid = asked.map_err(|error| Status::failed_precondition(error.to_string()))?;
        cluster.audit(&by, AuditKind::Gpu, &uuid, "quarantine", &reason);
        Ok(Response::new(pb::QuarantineGpuResponse { uuid }))
    };
    master.engine.change(quarantine).await
}

pub async fn resume_gpu(
    master: &Master,
    request: Request<pb::ResumeGpuRequest>,
) -> Answer<pb::ResumeGpuResponse> {
    let by = master.top_admin(&request).await?;
    let uuid = request.into_inner().uuid;
    let resume = move |Core { cluster, .. }: &mut Core| {
        let resumed = cluster.resume_gpu(&uuid);
        let was_quarantined =
            resumed.map_err(|error| Status::failed_precondition(error.to_string()))?;
        if was_quarantined {
            cluster.audit(&by, AuditKind::Gpu, &uuid, "resume", "");
        }
        Ok(Response::new(pb::ResumeGpuResponse { was_quarantined }))
    };
    master.engine.change(resume).await
}

fn checked_reason(text: String) -> Result<String, Status> {
    if text.len() > 1024 || text.contains(char::is_control) {
        return Err(Status::invalid_argument("a reason is one line of 1,024 bytes at most"));
    }
    Ok(text)
}
