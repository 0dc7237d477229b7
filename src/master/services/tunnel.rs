//! The master's part of a tunnel: it authorizes a call, has the agent dial back, and copies the
//! call's messages both ways without decoding them.

use std::{pin::Pin, time::Duration};

use bytes::Bytes;
use tokio::{sync::mpsc, task::JoinSet, time::timeout};
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Request, Status, Streaming};

use super::{Answer, Master, Sender, no_such, pending_tunnels::AgentCall};
use crate::{
    master::{
        access::Caller,
        cluster::AgentError,
        engine::{Core, Handle},
    },
    model::{Attempt, AttemptId, OpenTunnel, Target, Task, TaskId, TaskState},
    rpc::{
        WireError, pb,
        transport::Replies,
        tunnel::{READ_OUTPUT, Reply, TASK_ENDED, WRONG_TASK_STATE, task_method_name},
    },
};

/// How long a connected agent has to dial back. The tunnel itself has no time limit.
pub const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest request that is sent with `OpenTunnel`, where it delays launches and heartbeats.
const MAX_INLINE_REQUEST_BYTES: usize = 1 << 10;

/// A call that its caller is allowed to make.
pub struct AuthorizedCall {
    pub agent: String,
    /// The id of the agent that had this name when the attempt was placed, if that is known.
    pub agent_id: Option<String>,
    pub attempt: Option<AttemptId>,
    pub method: String,
    pub caller_uid: Option<u32>,
}

/// An open tunnel. Dropping it tells the agent that the caller has left.
pub struct Tunnel {
    replies: Pin<Box<dyn Stream<Item = Reply> + Send>>,
    /// Runs `copy_requests`, so that a caller who is slow to read can still send.
    request_copier: JoinSet<Status>,
    engine: Handle,
    /// The agent's name and the tunnel's id, while requests may be queued on their way there.
    to_close: Option<(String, String)>,
    /// Set if the agent is not the one that ran the attempt. It may still have the old one's files,
    /// and otherwise would take them for expired.
    if_not_found: Option<Status>,
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        if let Some((agent, id)) = self.to_close.take() {
            self.engine.post_work(move |core| core.cluster.close_tunnel(&agent, id));
        }
    }
}

/// Serves `ClientService.Tunnel`.
pub async fn serve(
    master: &Master,
    request: Request<Streaming<pb::TunnelRequest>>,
) -> Answer<Replies<pb::TunnelReply>> {
    let caller = Caller::of(&request)?;
    let mut requests = request.into_inner();
    let first = requests.message().await?.unwrap_or_default();
    let call =
        authorize(master, &caller, first.target.ok_or(WireError::Missing("target"))?).await?;
    let rest = requests.map(|request| Ok(request?.frame.unwrap_or_default()));
    let opening = call.open(master.clone(), first.frame.unwrap_or_default(), rest);
    master.stream(caller.identity.uid(), |client| async move {
        let mut tunnel = opening.await?;
        while let Some(message) = tunnel.next_reply_for(&client).await? {
            client.send(Ok(pb::TunnelReply { message })).await.ok();
        }
        Ok(())
    })
}

/// A job's owner and root may read its output, and call any method of `TaskService`.
pub async fn authorize(
    master: &Master,
    caller: &Caller,
    target: pb::TunnelTarget,
) -> Result<AuthorizedCall, Status> {
    if target.method != READ_OUTPUT && task_method_name(&target.method).is_none() {
        return Err(Status::permission_denied(
            "a tunnel reaches only the methods of berth.v1.TaskService and berth.v1.OutputService",
        ));
    }
    let id: TaskId = target.task.ok_or(WireError::Missing("task"))?.into();
    let found = master.read(move |store| Ok(store.job(id.job)?.zip(store.task(id)?))).await?;
    let (job, task) =
        found.ok_or_else(|| no_such(Target { job: id.job, index: Some(id.index) }))?;
    caller.must_own(&job)?;
    let attempt = find_attempt(&task, &target)?;
    Ok(AuthorizedCall {
        agent: attempt.agent.clone(),
        agent_id: attempt.agent_id.clone(),
        attempt: Some(attempt.id),
        method: target.method,
        caller_uid: caller.identity.uid(),
    })
}

fn find_attempt<'a>(task: &'a Task, target: &pb::TunnelTarget) -> Result<&'a Attempt, Status> {
    let Task { id, state, attempt: latest, .. } = task;
    let number = if target.attempt == 0 { *latest } else { target.attempt };
    if number > *latest {
        let message = format!("task {id} has no attempt {number}; its latest is {latest}");
        return Err(Status::not_found(message));
    }
    let attempt = task.attempt_numbered(number);
    let (attempt, problem) = if !target.must_be_running {
        (attempt.filter(|attempt| attempt.started), "the task has not started".to_owned())
    } else if number < *latest {
        (None, format!("attempt {number} of task {id} has ended"))
    } else {
        let is_running = matches!(state, TaskState::Running | TaskState::Killing);
        (attempt.filter(|_| is_running), format!("task {id} is not running: it is {state}"))
    };
    attempt.ok_or_else(|| Status::new(WRONG_TASK_STATE, problem))
}

impl AuthorizedCall {
    /// Asks the agent to dial back, and waits until it has.
    pub async fn open(
        self,
        master: Master,
        mut first: pb::TunnelFrame,
        rest: impl Stream<Item = Result<pb::TunnelFrame, Status>> + Send + Unpin + 'static,
    ) -> Result<Tunnel, Status> {
        let Self { agent, agent_id, attempt, method, caller_uid } = self;
        let only_request = first
            .message
            .take_if(|message| first.is_last && message.len() <= MAX_INLINE_REQUEST_BYTES)
            .map(Vec::from);
        let first = only_request.is_none().then_some(first);
        let mut pending = master.tunnels.add();
        let to_close = first.is_some().then(|| (agent.clone(), pending.id.clone()));
        let is_for_task = task_method_name(&method).is_some();
        let no_agent = move |error| no_agent(error, is_for_task);
        let open = OpenTunnel { id: pending.id.clone(), attempt, method, caller_uid, only_request };
        let ask = move |Core { cluster, .. }: &mut Core| {
            cluster.open_tunnel(&agent, open).map_err(no_agent)?;
            let ids =
                cluster.agent(&agent).map(|current| &current.record.info.id).zip(agent_id.as_ref());
            let is_replaced = ids.is_some_and(|(current, former)| current != former);
            Ok(is_replaced.then(|| no_agent(AgentError::Unknown(agent))))
        };
        let if_not_found = master.engine.call(ask).await?;
        let accepted = timeout(DIAL_BACK_TIMEOUT, &mut pending.accepted).await;
        let Ok(Ok(AgentCall { requests, replies })) = accepted else { return Err(no_answer()) };
        let mut request_copier = JoinSet::new();
        request_copier
            .spawn(copy_requests(tokio_stream::iter(first.map(Ok)).chain(rest), requests));
        Ok(Tunnel {
            replies,
            request_copier,
            engine: master.engine.clone(),
            to_close,
            if_not_found,
        })
    }
}

/// Returns only with an error of `frames`, since the agent's call ends when `agent` is dropped.
async fn copy_requests(
    mut frames: impl Stream<Item = Result<pb::TunnelFrame, Status>> + Unpin,
    agent: mpsc::Sender<pb::TunnelFrame>,
) -> Status {
    while let Some(frame) = frames.next().await {
        match frame {
            // If the agent has gone, the end of its replies tells the caller.
            Ok(frame) => drop(agent.send(frame).await),
            Err(status) => return status,
        }
    }
    std::future::pending().await
}

impl Tunnel {
    /// `None` once the call has ended with OK.
    pub async fn next_reply(&mut self) -> Result<Option<Bytes>, Status> {
        let reply = tokio::select! {
            biased;
            Some(Ok(status)) = self.request_copier.join_next() => return Err(status),
            reply = self.replies.next() => reply,
        };
        match reply {
            Some(Reply::Message(message)) => Ok(Some(message)),
            Some(Reply::End(result)) => {
                self.to_close = None;
                result.map(|()| None).map_err(|status| {
                    self.if_not_found
                        .take()
                        .filter(|_| status.code() == Code::NotFound)
                        .unwrap_or(status)
                })
            }
            None => Err(Status::unavailable("the connection to the task's agent broke")),
        }
    }

    /// Like `next_reply`, but also `None` once `client` has left.
    pub async fn next_reply_for<T>(&mut self, client: &Sender<T>) -> Result<Option<Bytes>, Status> {
        tokio::select! {
            biased;
            () = client.closed() => Ok(None),
            reply = self.next_reply() => reply,
        }
    }
}

pub fn no_answer() -> Status {
    Status::unavailable("the agent does not answer")
}

fn no_agent(error: AgentError, is_for_task: bool) -> Status {
    match error {
        AgentError::Away(_) => Status::unavailable(error.to_string()),
        AgentError::Unknown(name) if is_for_task => Status::new(
            TASK_ENDED,
            format!("the task was on agent {name}, which has been removed or set up anew"),
        ),
        AgentError::Unknown(name) => Status::not_found(format!(
            "the output was on agent {name}, which has been removed or set up anew"
        )),
    }
}
