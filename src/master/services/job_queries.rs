//! Describes jobs: their records come from the store, and how they stand now from the engine.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tonic::Status;

use super::{
    Master, Sender,
    estimates::TimedEstimates,
    job_views::{self, LiveStatus, LiveTask},
    no_such,
};
use crate::{
    master::{
        access::Caller,
        engine::Core,
        store::{JobDetail, JobFilter},
    },
    model::{JobId, Target, Task},
    rpc::pb,
};

impl Master {
    pub async fn describe_job(
        &self,
        id: JobId,
        caller: &Caller,
    ) -> Result<pb::GetJobResponse, Status> {
        let detail = self.read(move |store| store.job_detail(id)).await?;
        let JobDetail { job, tasks, last_seq } =
            detail.ok_or_else(|| no_such(Target { job: id, index: None }))?;
        let look = move |Core { cluster, .. }: &mut Core| {
            Ok((LiveStatus::of(cluster, &[id].into()).remove(&id), LiveTask::of(cluster, id)))
        };
        let (status, mut live_tasks) = self.engine.call(look).await.unwrap_or_default();
        let forecast = self.forecast_for(status.iter()).await;
        let waiting = status.as_ref().and_then(|status| status.waiting.as_ref());
        let shows_details = caller.may_see_details_of(job.user.uid);
        let view = |task: Task| {
            let live = live_tasks.remove(&task.id.index).unwrap_or_default();
            job_views::task(&job, task, live, waiting, shows_details)
        };
        let tasks = tasks.into_iter().map(view).collect();
        let job = job_views::job(&job, status.as_ref(), forecast.as_deref(), caller);
        Ok(pb::GetJobResponse { job: Some(job), tasks, last_seq })
    }

    pub(super) async fn spec_of(
        &self,
        id: JobId,
        caller: &Caller,
    ) -> Result<pb::GetJobSpecResponse, Status> {
        let job = self.job(id).await?;
        caller.must_own(&job)?;
        let has_environment = self.read(move |store| store.environment_of(id)).await?.is_some();
        let mut spec = Arc::unwrap_or_clone(job.spec);
        spec.drop_queue_defaults();
        let is_partial = job.partial_spec.is_some();
        Ok(pb::GetJobSpecResponse { spec: Some(spec.into()), has_environment, is_partial })
    }

    pub(super) async fn send_jobs(
        &self,
        caller: &Caller,
        filter: JobFilter,
        client: &Sender<pb::Job>,
    ) -> Result<(), Status> {
        let mut after = 0;
        // One for all pages, so that no two jobs have the same position.
        let mut forecast = None;
        loop {
            let filter = filter.clone();
            let jobs = self.read(move |store| store.jobs_after(after, &filter)).await?;
            let Some(last) = jobs.last() else { return Ok(()) };
            after = last.id;
            let statuses = self.live_statuses(jobs.iter().map(|job| job.id).collect()).await;
            if forecast.is_none() {
                forecast = self.forecast_for(statuses.values()).await;
            }
            for job in jobs {
                let view = job_views::job(&job, statuses.get(&job.id), forecast.as_deref(), caller);
                if client.send(Ok(view)).await.is_err() {
                    return Ok(());
                }
            }
        }
    }

    /// Empty if the engine does not answer, so that a listing still succeeds.
    async fn live_statuses(&self, jobs: BTreeSet<JobId>) -> BTreeMap<JobId, LiveStatus> {
        self.engine
            .call(move |core| Ok(LiveStatus::of(&core.cluster, &jobs)))
            .await
            .unwrap_or_default()
    }

    /// `None` if none of those jobs has a use for it.
    pub async fn forecast_for(
        &self,
        mut jobs: impl Iterator<Item = &LiveStatus>,
    ) -> Option<Arc<TimedEstimates>> {
        if !jobs.any(LiveStatus::may_have_estimate) {
            return None;
        }
        self.estimates.get(&self.engine).await
    }
}
