//! What a new job must pass before the cluster takes it.

use tonic::Status;
use uuid::Uuid;

use super::{Master, job_views, no_such};
use crate::{
    master::{access::Caller, cluster::Trial, engine::Core, store::StoreError},
    model::{JobId, JobSpec, JobState, Refusal, Target, User, Waiting},
    os::disk,
    rpc::pb,
};

/// The jobs that a new one comes after and that have ended already.
type EndedDependencies = Vec<(JobId, JobState)>;

/// A repeat of a user's `request_id` gives the job that the first call made.
pub fn submit_once(
    core: &mut Core,
    user: User,
    spec: JobSpec,
    request_id: Option<Uuid>,
) -> Result<JobId, Status> {
    if let Some(request_id) = request_id {
        let stored = core.store.jobs_by_request(request_id)?;
        let mut earlier = stored.iter().chain(core.cluster.unstored_job(request_id));
        if let Some(job) = earlier.find(|job| job.user.uid == user.uid) {
            return Ok(job.id);
        }
    }
    let (spec, ended) = admit(core, &user, spec)?;
    let id = core.cluster.submit(user, spec, request_id);
    core.cluster.apply_ended_dependencies(id, &ended);
    Ok(id)
}

/// Serves `CheckJob`.
pub async fn dry_run(master: &Master, caller: Caller, spec: JobSpec) -> Result<pb::Job, Status> {
    let user = caller.clone().into_user().await?;
    let prepare = move |core: &mut Core| {
        let (spec, ended) = admit(core, &user, spec)?;
        let would_fail = |why| Status::failed_precondition(format!("it would fail at once: {why}"));
        let Trial { job, waiting, estimator } =
            core.cluster.trial(user, spec, &ended).map_err(would_fail)?;
        Ok(((job, waiting), estimator))
    };
    let ((job, waiting), mut forecast) =
        master.estimates.run_trial(&master.engine, prepare).await?;
    let total = job.spec.task_count as usize;
    let unplaced = |(pending, why)| Waiting::Unplaced { pending, total, why, fault: None };
    let waiting = waiting.or(forecast.estimates.trial_obstacle.take().map(unplaced));
    let status = job_views::LiveStatus { waiting, ..Default::default() };
    Ok(pb::Job { id: 0, ..job_views::job(&job, Some(&status), Some(&forecast), &caller) })
}

fn admit(
    core: &mut Core,
    user: &User,
    mut spec: JobSpec,
) -> Result<(JobSpec, EndedDependencies), Status> {
    if !disk::has_room_for_jobs(core.store.path()) {
        return Err(StoreError::Full(core.store.path().to_owned()).into());
    }
    add_earlier_environment(core, user, &mut spec)?;
    let spec = core.cluster.admit(user, spec)?;
    core.cluster.check_task_count(user, &spec.queue, spec.task_count as usize, None)?;
    // The queue's defaults are held to the same limits as what the user asked for.
    spec.check().map_err(|error| Status::invalid_argument(error.to_string()))?;
    core.store.check_fits(&(user, &spec))?;
    let has_room = core.cluster.check_backlog(user, &spec);
    has_room.map_err(|error| Status::resource_exhausted(error.to_string()))?;
    let ended = ended_dependencies(core, &spec)?;
    Ok((spec, ended))
}

/// Not even root gets another user's environment this way.
fn add_earlier_environment(core: &mut Core, user: &User, spec: &mut JobSpec) -> Result<(), Status> {
    let Some(retry_of) = &spec.retry_of else { return Ok(()) };
    let id = retry_of.job;
    let earlier = core.store.job(id)?.ok_or_else(|| no_such(Target { job: id, index: None }))?;
    if earlier.user.uid != user.uid {
        let owner = earlier.user.name;
        return Err(Status::permission_denied(format!(
            "job {id} belongs to {owner}, and only its owner may retry it"
        )));
    }
    if retry_of.reuses_environment {
        let erased = || {
            Status::failed_precondition(format!(
                "the environment of job {id} has just been erased\n  \
                 help: retry again, to run with your present one"
            ))
        };
        spec.task.environment.splice(..0, core.store.environment_of(id)?.ok_or_else(erased)?);
    }
    Ok(())
}

fn ended_dependencies(core: &mut Core, spec: &JobSpec) -> Result<EndedDependencies, Status> {
    let mut ended = Vec::new();
    for id in spec.placement.dependencies().filter(|&id| core.cluster.job(id).is_none()) {
        let missing = || Status::not_found(format!("there is no job {id} for it to come after"));
        ended.push((id, core.store.job(id)?.ok_or_else(missing)?.status.state));
    }
    Ok(ended)
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::TooManyTasks { .. } => Self::resource_exhausted(refusal.to_string()),
            Refusal::NotAMember { .. }
            | Refusal::Priority(..)
            | Refusal::Denied { .. }
            | Refusal::NotReserved(_) => Self::permission_denied(refusal.to_string()),
            _ => Self::failed_precondition(refusal.to_string()),
        }
    }
}
