//! What a new job must pass before the cluster takes it.

use tonic::Status;
use uuid::Uuid;

use crate::{
    master::{engine::Core, store::StoreError},
    model::{JobId, JobSpec, JobState, Refusal, User},
    os::disk,
};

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
    if !disk::has_room_for_jobs(core.store.path()) {
        return Err(StoreError::Full(core.store.path().to_owned()).into());
    }
    let spec = core.cluster.settings.queues.admit(&user, spec)?;
    // The queue's defaults are held to the same limits as what the user asked for.
    spec.check().map_err(|error| Status::invalid_argument(error.to_string()))?;
    core.store.check_fits(&(&user, &spec.task))?;
    let has_room = core.cluster.check_backlog(&user, &spec);
    has_room.map_err(|error| Status::resource_exhausted(error.to_string()))?;
    let failed = failed_dependency(core, &spec)?;
    let id = core.cluster.submit(user, spec, request_id);
    if let Some((dependency, state)) = failed {
        core.cluster.fail_dependent(id, dependency, state);
    }
    Ok(id)
}

/// The first job of `--after` that has already ended without completing.
fn failed_dependency(core: &mut Core, spec: &JobSpec) -> Result<Option<(JobId, JobState)>, Status> {
    let mut failed = None;
    for &id in spec.placement.after.iter().filter(|&&id| core.cluster.job(id).is_none()) {
        let missing = || Status::not_found(format!("there is no job {id} for it to come after"));
        let state = core.store.job(id)?.ok_or_else(missing)?.status.state;
        failed = failed.or((state != JobState::Completed).then_some((id, state)));
    }
    Ok(failed)
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotAMember { .. } | Refusal::Priority(..) => {
                Self::permission_denied(refusal.to_string())
            }
            _ => Self::failed_precondition(refusal.to_string()),
        }
    }
}
