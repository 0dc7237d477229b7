//! The gRPC service that clients call.

use tonic::{Request, Response, Status, Streaming};

use super::{
    Answer, Master, agent_changes, audit, backup, event_stream, images, job_changes, job_views,
    legacy_clients, queues,
    reply_stream::all_of,
    reservations,
    submission::{dry_run, submit_once},
    tunnel, usage, views,
};
use crate::{
    master::{access::Caller, engine::Core, store::JobFilter},
    model::{JobSpec, JobState, PROTOCOL_REVISION, Time, WaitReason, Waiting, natural_order},
    rpc::{
        WireEnum, non_empty,
        pb::{self, client_service_server::ClientService},
        transport::Replies,
    },
};

#[tonic::async_trait]
impl ClientService for Master {
    type ListJobsStream = Replies<pb::Job>;
    type WatchEventsStream = Replies<pb::Event>;
    type TunnelStream = Replies<pb::TunnelReply>;
    type ReadOutputStream = Replies<pb::OutputPiece>;
    type WriteInputStream = Replies<pb::InputReceipt>;
    type ExecStream = Replies<pb::ExecOutput>;
    type ListImagesStream = Replies<pb::ImageCache>;
    type PruneImagesStream = Replies<pb::ImageCache>;
    type ListAgentsStream = Replies<pb::Agent>;
    type GetUsageStream = Replies<pb::UsageTotal>;
    type ListQueuesStream = Replies<pb::Queue>;
    type ListStandingsStream = Replies<pb::Standing>;
    type ListReservationsStream = Replies<pb::Reservation>;
    type ListAuditStream = Replies<pb::AuditEntry>;
    type BackupStream = Replies<pb::BackupPiece>;

    async fn submit_job(
        &self,
        request: Request<pb::SubmitJobRequest>,
    ) -> Answer<pb::SubmitJobResponse> {
        let caller = Caller::of(&request)?;
        let request = request.into_inner();
        let request_id = non_empty(request.request_id.clone()).map(|id| id.parse()).transpose();
        let request_id =
            request_id.map_err(|_| Status::invalid_argument("request_id is not a UUID"))?;
        let spec = JobSpec::try_from(request)?;
        let user = caller.into_user().await?;
        let submit = move |core: &mut Core| {
            let job = submit_once(core, user, spec, request_id)?;
            Ok((job, core.cluster.grace_of(job).map(|grace| grace.as_millis() as u64)))
        };
        let (job, grace_ms) = self.engine.change(submit).await?;
        let explain = move |core: &mut Core| Ok(core.cluster.explain(&[job].into()).remove(&job));
        let waiting = self.engine.call(explain).await.unwrap_or_default();
        let message = waiting.as_ref().map(Waiting::to_string).unwrap_or_default();
        let fits_no_agent =
            waiting.as_ref().and_then(Waiting::reason) == Some(WaitReason::NoAgentFits);
        let waiting = waiting.as_ref().and_then(job_views::waiting);
        Ok(Response::new(pb::SubmitJobResponse { job, message, fits_no_agent, grace_ms, waiting }))
    }

    async fn check_job(
        &self,
        request: Request<pb::SubmitJobRequest>,
    ) -> Answer<pb::CheckJobResponse> {
        let job = dry_run(self, Caller::of(&request)?, request.into_inner().try_into()?).await?;
        Ok(Response::new(pb::CheckJobResponse { job: Some(job) }))
    }

    async fn describe_master(
        &self,
        request: Request<pb::DescribeMasterRequest>,
    ) -> Answer<pb::DescribeMasterResponse> {
        let caller = Caller::of(&request)?.into_user().await?.name;
        Ok(Response::new(pb::DescribeMasterResponse {
            protocol_revision: PROTOCOL_REVISION,
            caller,
            notifies: self.notify_hook.is_some(),
        }))
    }

    async fn list_jobs(
        &self,
        request: Request<pb::ListJobsRequest>,
    ) -> Answer<Self::ListJobsStream> {
        let master = self.clone();
        let caller = Caller::of(&request)?;
        let request = request.into_inner();
        let filter = JobFilter {
            includes_ended: request.all,
            user: non_empty(request.user),
            state: JobState::from_wire(request.state),
            not_ended_before: request.since_ms.map(Time),
        };
        if request.state != 0 && filter.state.is_none() {
            return Err(Status::invalid_argument("this master does not know that state"));
        }
        self.stream(caller.identity.uid(), |client| async move {
            master.send_jobs(&caller, filter, &client).await
        })
    }

    async fn get_job(&self, request: Request<pb::GetJobRequest>) -> Answer<pb::GetJobResponse> {
        let caller = Caller::of(&request)?;
        let id = request.into_inner().job;
        self.describe_job(id, &caller).await.map(Response::new)
    }

    async fn watch_events(
        &self,
        request: Request<pb::WatchEventsRequest>,
    ) -> Answer<Self::WatchEventsStream> {
        let master = self.clone();
        let caller = Caller::of(&request)?;
        let request = request.into_inner();
        self.stream(caller.identity.uid(), |client| async move {
            event_stream::watch(&master, &caller, request, &client).await
        })
    }

    async fn get_job_spec(
        &self,
        request: Request<pb::GetJobRequest>,
    ) -> Answer<pb::GetJobSpecResponse> {
        self.spec_of(request.get_ref().job, &Caller::of(&request)?).await.map(Response::new)
    }

    async fn kill_job(&self, request: Request<pb::KillJobRequest>) -> Answer<pb::KillJobResponse> {
        job_changes::kill(self, request).await
    }

    async fn update_job(
        &self,
        request: Request<pb::UpdateJobRequest>,
    ) -> Answer<pb::UpdateJobResponse> {
        job_changes::update(self, request).await
    }

    async fn hold_job(&self, request: Request<pb::HoldJobRequest>) -> Answer<pb::HoldJobResponse> {
        job_changes::hold(self, request).await
    }

    async fn requeue_job(
        &self,
        request: Request<pb::RequeueJobRequest>,
    ) -> Answer<pb::RequeueJobResponse> {
        job_changes::requeue(self, request).await
    }

    async fn tunnel(
        &self,
        request: Request<Streaming<pb::TunnelRequest>>,
    ) -> Answer<Self::TunnelStream> {
        tunnel::serve(self, request).await
    }

    async fn read_output(
        &self,
        request: Request<pb::ReadOutputRequest>,
    ) -> Answer<Self::ReadOutputStream> {
        legacy_clients::read_output(self, request).await
    }

    async fn write_input(
        &self,
        request: Request<Streaming<pb::WriteInputRequest>>,
    ) -> Answer<Self::WriteInputStream> {
        legacy_clients::write_input(self, request).await
    }

    async fn exec(&self, request: Request<Streaming<pb::ExecInput>>) -> Answer<Self::ExecStream> {
        legacy_clients::exec(self, request).await
    }

    async fn list_images(
        &self,
        request: Request<pb::ImagesRequest>,
    ) -> Answer<Self::ListImagesStream> {
        images::describe(self, request, pb::DescribeImagesRequest { prune: false })
    }

    async fn prune_images(
        &self,
        request: Request<pb::ImagesRequest>,
    ) -> Answer<Self::PruneImagesStream> {
        images::describe(self, request, pb::DescribeImagesRequest { prune: true })
    }

    async fn list_agents(
        &self,
        request: Request<pb::ListAgentsRequest>,
    ) -> Answer<Self::ListAgentsStream> {
        let name = request.into_inner().name;
        let list = move |Core { cluster, .. }: &mut Core| {
            let agents =
                cluster.agents().filter(|agent| name.is_empty() || agent.record.info.name == name);
            Ok(agents.map(|agent| views::agent(cluster, agent)).collect::<Vec<_>>())
        };
        let mut agents = self.engine.call(list).await?;
        agents.sort_by_cached_key(|agent| natural_order(&agent.name));
        all_of(agents)
    }

    async fn list_queues(
        &self,
        _: Request<pb::ListQueuesRequest>,
    ) -> Answer<Self::ListQueuesStream> {
        all_of(queues::list(self).await?)
    }

    async fn list_standings(
        &self,
        _: Request<pb::ListStandingsRequest>,
    ) -> Answer<Self::ListStandingsStream> {
        all_of(self.engine.call(|core| Ok(queues::standings(&core.cluster))).await?)
    }

    async fn reload_queues(
        &self,
        request: Request<pb::ReloadQueuesRequest>,
    ) -> Answer<pb::ReloadQueuesResponse> {
        queues::reload(self, Caller::of(&request)?.name().await?).await?;
        Ok(Response::new(pb::ReloadQueuesResponse {}))
    }

    async fn get_usage(
        &self,
        request: Request<pb::GetUsageRequest>,
    ) -> Answer<Self::GetUsageStream> {
        all_of(usage::totals(self, request.into_inner()).await?)
    }

    async fn resume_gpu(
        &self,
        request: Request<pb::ResumeGpuRequest>,
    ) -> Answer<pb::ResumeGpuResponse> {
        agent_changes::resume_gpu(self, request).await
    }

    async fn quarantine_gpu(
        &self,
        request: Request<pb::QuarantineGpuRequest>,
    ) -> Answer<pb::QuarantineGpuResponse> {
        agent_changes::quarantine_gpu(self, request).await
    }

    async fn change_agent(
        &self,
        request: Request<pb::ChangeAgentRequest>,
    ) -> Answer<pb::ChangeAgentResponse> {
        agent_changes::change_agent(self, request).await
    }

    async fn create_reservation(
        &self,
        request: Request<pb::Reservation>,
    ) -> Answer<pb::Reservation> {
        reservations::create(self, request).await
    }

    async fn delete_reservation(
        &self,
        request: Request<pb::DeleteReservationRequest>,
    ) -> Answer<pb::DeleteReservationResponse> {
        reservations::delete(self, request).await
    }

    async fn list_reservations(
        &self,
        _: Request<pb::ListReservationsRequest>,
    ) -> Answer<Self::ListReservationsStream> {
        all_of(self.engine.call(|core| Ok(reservations::list(&core.cluster))).await?)
    }

    async fn list_audit(
        &self,
        request: Request<pb::ListAuditRequest>,
    ) -> Answer<Self::ListAuditStream> {
        let (master, identity) = (self.clone(), Caller::of(&request)?.identity);
        let since = Time(request.get_ref().since_ms.unwrap_or(0));
        self.stream(identity.uid(), |client| async move {
            audit::send(&master, since, identity.is_operator(), &client).await
        })
    }

    async fn backup(&self, request: Request<pb::BackupRequest>) -> Answer<Self::BackupStream> {
        let (master, caller) = (self.clone(), Caller::of(&request)?);
        self.stream(caller.identity.uid(), |client| async move {
            backup::send(&master, caller.name().await?, &client).await
        })
    }
}
