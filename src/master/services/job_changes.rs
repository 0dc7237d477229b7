//! The calls with which a job's owner, an admin or root changes it.

use tonic::{Request, Response, Status};

use super::{Answer, Master, no_such};
use crate::{
    master::{
        access::Caller,
        cluster::{ChangeError, Cluster},
        engine::Core,
    },
    model::{JobUpdate, Target, User},
    rpc::{decode_duration, pb},
};

pub async fn kill(
    master: &Master,
    request: Request<pb::KillJobRequest>,
) -> Answer<pb::KillJobResponse> {
    let &pb::KillJobRequest { job, index, grace_ms } = request.get_ref();
    let target = Target { job, index };
    let by = authorize(master, &Caller::of(&request)?, target).await?;
    let kill = move |core: &mut Core| {
        core.cluster.on_behalf_of(&by, "kill", target, |cluster| {
            cluster.kill(target, grace_ms.map(decode_duration))
        });
        Ok(Response::new(pb::KillJobResponse {}))
    };
    master.engine.change(kill).await
}

pub async fn update(
    master: &Master,
    request: Request<pb::UpdateJobRequest>,
) -> Answer<pb::UpdateJobResponse> {
    let caller = Caller::of(&request)?;
    let job = request.get_ref().job;
    let update = JobUpdate::try_from(request.into_inner())?;
    change(master, caller, "update", Target { job, index: None }, move |cluster, user| {
        let updated = cluster.update(job, &update, user)?;
        let unreached_agents = updated.unreached_agents.into_iter().collect();
        Ok(pb::UpdateJobResponse { message: updated.changes, unreached_agents })
    })
    .await
}

pub async fn hold(
    master: &Master,
    request: Request<pb::HoldJobRequest>,
) -> Answer<pb::HoldJobResponse> {
    let &pb::HoldJobRequest { job, release } = request.get_ref();
    let action = if release { "release" } else { "hold" };
    change(
        master,
        Caller::of(&request)?,
        action,
        Target { job, index: None },
        move |cluster, user| {
            let changed =
                if release { cluster.release_hold(job, user) } else { cluster.hold(job, user) };
            changed.map(|()| pb::HoldJobResponse {})
        },
    )
    .await
}

pub async fn requeue(
    master: &Master,
    request: Request<pb::RequeueJobRequest>,
) -> Answer<pb::RequeueJobResponse> {
    let &pb::RequeueJobRequest { job, index } = request.get_ref();
    let target = Target { job, index };
    change(master, Caller::of(&request)?, "requeue", target, move |cluster, user| {
        cluster.requeue(target, user).map(|()| pb::RequeueJobResponse {})
    })
    .await
}

/// Returns the caller's name.
async fn authorize(master: &Master, caller: &Caller, target: Target) -> Result<String, Status> {
    let job = master.job(target.job).await?;
    let name = caller.must_own_or_administer(&job, &master.queue_file.queues()).await?;
    match target.index {
        Some(index) if index >= job.spec.task_count => Err(no_such(target)),
        _ => Ok(name),
    }
}

async fn change<T: Send + 'static>(
    master: &Master,
    caller: Caller,
    action: &'static str,
    target: Target,
    apply: impl FnOnce(&mut Cluster, &User) -> Result<T, ChangeError> + Send + 'static,
) -> Answer<T> {
    authorize(master, &caller, target).await?;
    let user = caller.into_user().await?;
    let work = move |core: &mut Core| {
        let applied =
            core.cluster.on_behalf_of(&user.name, action, target, |cluster| apply(cluster, &user));
        Ok(Response::new(applied?))
    };
    master.engine.change(work).await
}

impl From<ChangeError> for Status {
    fn from(error: ChangeError) -> Self {
        match error {
            ChangeError::Refused(refusal) => refusal.into(),
            ChangeError::Spec(_) => Self::invalid_argument(error.to_string()),
            ChangeError::HeldByAdmin(_) => Self::permission_denied(error.to_string()),
            _ => Self::failed_precondition(error.to_string()),
        }
    }
}
