//! The gRPC service that clients call.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Answer, Master, Sender, history, no_such, relay, submission::submit_once, usage, views,
};
use crate::{
    master::{
        access::Caller,
        cluster::{AgentChange, Explanation},
        engine::Core,
        quota::PER_USER,
        store::{JobDetail, JobFilter},
    },
    model::{JobId, JobSpec, JobState, Run, Target, Task, TaskId, TaskState, Time},
    rpc::{
        WireEnum, WireError, decode_duration, non_empty,
        pb::{self, change_agent_request::Change, client_service_server::ClientService},
        transport::Replies,
    },
};

#[tonic::async_trait]
impl ClientService for Master {
    type ListJobsStream = Replies<pb::Job>;
    type WatchEventsStream = Replies<pb::Event>;
    type ReadOutputStream = Replies<pb::OutputPiece>;
    type WriteInputStream = Replies<pb::InputReceipt>;
    type ExecStream = Replies<pb::ExecOutput>;
    type ListImagesStream = Replies<pb::ImageCache>;
    type PruneImagesStream = Replies<pb::ImageCache>;
    type ListAgentsStream = Replies<pb::Agent>;
    type GetUsageStream = Replies<pb::UsageTotal>;
    type ListQueuesStream = Replies<pb::Queue>;

    async fn submit_job(
        &self,
        request: Request<pb::SubmitJobRequest>,
    ) -> Answer<pb::SubmitJobResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let request_id = non_empty(request.request_id.clone()).map(|id| id.parse()).transpose();
        let request_id =
            request_id.map_err(|_| Status::invalid_argument("request_id is not a UUID"))?;
        let (spec, user) = (JobSpec::try_from(request)?, caller.into_user().await?);
        let submit = move |core: &mut Core| {
            let job = submit_once(core, user, spec, request_id)?;
            Ok((job, core.cluster.grace_of(job).map(|grace| grace.as_millis() as u64)))
        };
        let (job, grace_ms) = self.engine.change(submit).await?;
        let Explanation { message, fits_no_agent, .. } =
            self.explain([job].into()).await.remove(&job).unwrap_or_default();
        Ok(Response::new(pb::SubmitJobResponse { job, message, fits_no_agent, grace_ms }))
    }

    async fn list_jobs(
        &self,
        request: Request<pb::ListJobsRequest>,
    ) -> Answer<Self::ListJobsStream> {
        let (master, caller, request) = (self.clone(), Caller::of(&request)?, request.into_inner());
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
        let (caller, id) = (Caller::of(&request)?, request.into_inner().job);
        self.describe_job(id, &caller).await.map(Response::new)
    }

    async fn watch_events(
        &self,
        request: Request<pb::WatchEventsRequest>,
    ) -> Answer<Self::WatchEventsStream> {
        let (master, caller, request) = (self.clone(), Caller::of(&request)?, request.into_inner());
        self.stream(caller.identity.uid(), |client| async move {
            history::watch(&master, &caller, request, &client).await
        })
    }

    async fn kill_job(&self, request: Request<pb::KillJobRequest>) -> Answer<pb::KillJobResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let target = Target { job: request.job, index: request.index };
        let job = self.job(target.job).await?;
        caller.must_own(&job)?;
        if target.index.is_some_and(|index| index >= job.task_count) {
            return Err(no_such(target));
        }
        let kill = move |core: &mut Core| {
            core.cluster.kill(target, request.grace_ms.map(decode_duration));
            Ok(Response::new(pb::KillJobResponse {}))
        };
        self.engine.change(kill).await
    }

    async fn read_output(
        &self,
        request: Request<pb::ReadOutputRequest>,
    ) -> Answer<Self::ReadOutputStream> {
        let (master, caller, request) = (self.clone(), Caller::of(&request)?, request.into_inner());
        let task = self.own_task(&caller, request.task).await?;
        let attempt = if request.attempt == 0 { task.attempt } else { request.attempt };
        if attempt > task.attempt {
            let (id, last) = (task.id, task.attempt);
            return Err(Status::not_found(format!(
                "task {id} has no attempt {attempt}; its latest is {last}"
            )));
        }
        let (run, range) = (started_run(&task, attempt), request.range.unwrap_or_default().into());
        self.stream(caller.identity.uid(), |client| async move {
            match run {
                Some(run) => relay::output(&master, run, range, &client).await,
                None => Ok(()),
            }
        })
    }

    async fn write_input(
        &self,
        request: Request<Streaming<pb::WriteInputRequest>>,
    ) -> Answer<Self::WriteInputStream> {
        let (master, caller, mut messages) =
            (self.clone(), Caller::of(&request)?, request.into_inner());
        let first = messages.message().await?.unwrap_or_default();
        let task = self.own_task(&caller, first.task).await?;
        let run = started_run(&task, 1)
            .ok_or_else(|| Status::failed_precondition("the task has not started"))?;
        let messages = tokio_stream::once(first).chain(messages.map_while(Result::ok));
        let chunks = messages.filter_map(|message| message.chunk);
        self.stream(caller.identity.uid(), |client| async move {
            relay::input(&master, run, chunks, &client).await
        })
    }

    async fn exec(&self, request: Request<Streaming<pb::ExecInput>>) -> Answer<Self::ExecStream> {
        let (master, caller, mut inputs) =
            (self.clone(), Caller::of(&request)?, request.into_inner());
        let first = inputs.message().await?.unwrap_or_default();
        let task =
            self.own_task(&caller, first.start.as_ref().and_then(|start| start.task)).await?;
        let run = task
            .current_run()
            .filter(|_| matches!(task.state, TaskState::Running | TaskState::Killing));
        let not_running = || {
            Status::failed_precondition(format!(
                "task {} is not running: it is {}",
                task.id, task.state
            ))
        };
        let (run, inputs) = (
            run.ok_or_else(not_running)?.clone(),
            tokio_stream::once(first).chain(inputs.map_while(Result::ok)),
        );
        self.stream(caller.identity.uid(), |client| async move {
            relay::exec(&master, run, inputs, &client).await
        })
    }

    async fn list_images(
        &self,
        request: Request<pb::ImagesRequest>,
    ) -> Answer<Self::ListImagesStream> {
        self.images(request, false)
    }

    async fn prune_images(
        &self,
        request: Request<pb::ImagesRequest>,
    ) -> Answer<Self::PruneImagesStream> {
        self.images(request, true)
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
        Ok(Response::new(Box::pin(tokio_stream::iter(self.engine.call(list).await?).map(Ok))))
    }

    async fn list_queues(
        &self,
        _: Request<pb::ListQueuesRequest>,
    ) -> Answer<Self::ListQueuesStream> {
        let list =
            |core: &mut Core| Ok(core.cluster.queue_use().map(views::queue).collect::<Vec<_>>());
        Ok(Response::new(Box::pin(tokio_stream::iter(self.engine.call(list).await?).map(Ok))))
    }

    async fn get_usage(
        &self,
        request: Request<pb::GetUsageRequest>,
    ) -> Answer<Self::GetUsageStream> {
        let totals = usage::totals(self, request.into_inner().since_ms.map(Time)).await?;
        Ok(Response::new(Box::pin(tokio_stream::iter(totals).map(Ok))))
    }

    async fn resume_gpu(
        &self,
        request: Request<pb::ResumeGpuRequest>,
    ) -> Answer<pb::ResumeGpuResponse> {
        let uuid = request.into_inner().uuid;
        let resume = move |core: &mut Core| {
            core.cluster.resume_gpu(&uuid).map_err(|e| Status::failed_precondition(e.to_string()))
        };
        let was_quarantined = self.engine.call(resume).await?;
        Ok(Response::new(pb::ResumeGpuResponse { was_quarantined }))
    }

    async fn change_agent(
        &self,
        request: Request<pb::ChangeAgentRequest>,
    ) -> Answer<pb::ChangeAgentResponse> {
        let request = request.into_inner();
        let change = match request.change() {
            Change::Drain => AgentChange::Drain,
            Change::Resume => AgentChange::Resume,
            Change::Remove => AgentChange::Remove,
            Change::Unspecified => return Err(WireError::Missing("change").into()),
        };
        let apply = move |core: &mut Core| {
            let changed = core.cluster.change_agent(&request.name, change);
            changed.map_err(|error| Status::not_found(error.to_string()))?;
            Ok(Response::new(pb::ChangeAgentResponse { last_seq: core.cluster.last_seq() }))
        };
        self.engine.change(apply).await
    }
}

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
            Ok((cluster.explain(&[id].into()).remove(&id), cluster.samples_of(id)))
        };
        let (waits, mut samples) = self.engine.call(look).await.unwrap_or_default();
        let is_privy = caller.is_privy_to(job.user.uid);
        let view = |task: Task| {
            let sample = samples.remove(&task.id.index);
            views::task(&job, task, sample, waits.as_ref(), is_privy)
        };
        let tasks = tasks.into_iter().map(view).collect();
        Ok(pb::GetJobResponse {
            job: Some(views::job(job, waits.as_ref(), caller)),
            tasks,
            last_seq,
        })
    }

    /// Streams what `produce` sends, and then its error if it has one.
    fn stream<T, F>(
        &self,
        uid: Option<u32>,
        produce: impl FnOnce(Sender<T>) -> F,
    ) -> Answer<Replies<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let too_many = || Status::unavailable(format!("one user may have {PER_USER} streams open"));
        let share = uid.and_then(|uid| self.streams.take(uid)).ok_or_else(too_many)?;
        let (client, replies) = mpsc::channel(4);
        let work = produce(client.clone());
        tokio::spawn(async move {
            if let Err(status) = work.await {
                client.send(Err(status)).await.ok();
            }
            drop(share);
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(replies))))
    }

    fn images(
        &self,
        request: Request<pb::ImagesRequest>,
        prunes: bool,
    ) -> Answer<Replies<pb::ImageCache>> {
        let (master, caller, only) =
            (self.clone(), Caller::of(&request)?, non_empty(request.into_inner().agent));
        self.stream(caller.identity.uid(), |client| async move {
            relay::images(&master, &caller, only, prunes, &client).await
        })
    }

    /// A courtesy: a listing does not fail for want of it.
    async fn explain(&self, jobs: BTreeSet<JobId>) -> BTreeMap<JobId, Explanation> {
        self.engine.call(move |core| Ok(core.cluster.explain(&jobs))).await.unwrap_or_default()
    }

    async fn own_task(&self, caller: &Caller, id: Option<pb::TaskId>) -> Result<Task, Status> {
        let id: TaskId = id.ok_or(WireError::Missing("task"))?.into();
        let found = self.read(move |store| Ok(store.job(id.job)?.zip(store.task(id)?))).await?;
        let (job, task) =
            found.ok_or_else(|| no_such(Target { job: id.job, index: Some(id.index) }))?;
        caller.must_own(&job).map(|()| task)
    }

    async fn send_jobs(
        &self,
        caller: &Caller,
        filter: JobFilter,
        client: &Sender<pb::Job>,
    ) -> Result<(), Status> {
        let mut after = 0;
        loop {
            let filter = filter.clone();
            let jobs = self.read(move |store| store.jobs_after(after, &filter)).await?;
            let Some(last) = jobs.last() else { return Ok(()) };
            after = last.id;
            let waits = self.explain(jobs.iter().map(|job| job.id).collect()).await;
            for job in jobs {
                let waits = waits.get(&job.id);
                if client.send(Ok(views::job(job, waits, caller))).await.is_err() {
                    return Ok(());
                }
            }
        }
    }
}

fn started_run(task: &Task, attempt: u32) -> Option<Run> {
    task.run_of(attempt).filter(|run| run.started).cloned()
}
