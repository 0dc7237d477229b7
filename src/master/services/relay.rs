//! Joins a client's call to the call that the agent makes in answer.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tokio_stream::{Stream, StreamExt};
use tonic::{Status, Streaming};
use uuid::Uuid;

use super::{Master, Sender};
use crate::{
    master::{access::Caller, cluster::AgentError, engine::Core},
    model::{OutputRange, Relay, RelayKind, Run},
    rpc::pb::{self, relay_exec_request, relay_input_request, relay_output_request},
};

const AGENT_PATIENCE: Duration = Duration::from_secs(10);

/// The agent's call lasts until the second part is dropped.
pub type OutputCall = (Streaming<pb::RelayOutputRequest>, oneshot::Sender<()>);
pub type InputCall =
    (Streaming<pb::RelayInputRequest>, mpsc::Sender<Result<pb::InputChunk, Status>>);

pub type ExecCall = (Streaming<pb::RelayExecRequest>, Sender<pb::ExecInput>);

#[derive(Default)]
pub struct Relays {
    pub outputs: Rendezvous<OutputCall>,
    pub inputs: Rendezvous<InputCall>,
    pub execs: Rendezvous<ExecCall>,
    pub images: Rendezvous<pb::ImageCache>,
}

pub struct Rendezvous<T>(Mutex<HashMap<String, oneshot::Sender<T>>>);

impl<T> Default for Rendezvous<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Rendezvous<T> {
    fn waiting(&self) -> MutexGuard<'_, HashMap<String, oneshot::Sender<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn deliver(&self, id: &str, call: T) -> Result<(), Status> {
        let delivered = self.waiting().remove(id).and_then(|waiter| waiter.send(call).ok());
        delivered.ok_or_else(|| Status::not_found("nobody waits for that relay"))
    }

    /// Must run to its end, which is what removes the entry.
    async fn request(&self, master: &Master, agent: String, kind: RelayKind) -> Result<T, Status> {
        let (id, (waiter, call)) = (Uuid::new_v4().to_string(), oneshot::channel());
        self.waiting().insert(id.clone(), waiter);
        let relay = Relay { id: id.clone(), kind };
        let asked = master.engine.call(move |core| {
            core.cluster.open_relay(&agent, relay).map_err(|error| match error {
                AgentError::Away(_) => Status::unavailable(error.to_string()),
                AgentError::Unknown(name) => Status::not_found(format!(
                    "the output was on agent {name}, which has been removed"
                )),
            })
        });
        let answered = async {
            asked.await?;
            let call = tokio::time::timeout(AGENT_PATIENCE, call).await.ok().and_then(Result::ok);
            call.ok_or_else(|| Status::unavailable("the agent does not answer"))
        };
        let result = answered.await;
        self.waiting().remove(&id);
        result
    }
}

fn broken() -> Status {
    Status::unavailable("the connection to the task's agent broke")
}

pub async fn output(
    master: &Master,
    run: Run,
    range: OutputRange,
    client: &Sender<pb::OutputPiece>,
) -> Result<(), Status> {
    use relay_output_request::Kind;
    let (mut agent, _call) =
        master.relays.outputs.request(master, run.agent, RelayKind::Output(run.id, range)).await?;
    loop {
        let message = tokio::select! {
            message = agent.message() => message.ok().flatten().ok_or_else(broken)?,
            () = client.closed() => return Ok(()),
        };
        match message.kind {
            Some(Kind::Piece(piece)) => client.send(Ok(piece)).await.map_err(|_| broken())?,
            Some(Kind::End(end)) if end.error.is_empty() => return Ok(()),
            Some(Kind::End(end)) => {
                return Err(Status::not_found(format!("the output cannot be read: {}", end.error)));
            }
            Some(Kind::RelayId(_)) | None => {}
        }
    }
}

pub async fn input(
    master: &Master,
    run: Run,
    mut chunks: impl Stream<Item = pb::InputChunk> + Unpin,
    client: &Sender<pb::InputReceipt>,
) -> Result<(), Status> {
    let (mut receipts, agent) =
        master.relays.inputs.request(master, run.agent, RelayKind::Input(run.id)).await?;
    let send = async {
        while let Some(chunk) = chunks.next().await
            && agent.send(Ok(chunk)).await.is_ok()
        {}
        client.closed().await;
    };
    let receive = async {
        while let Ok(Some(message)) = receipts.message().await {
            if let Some(relay_input_request::Kind::Receipt(receipt)) = message.kind {
                client.send(Ok(receipt)).await.map_err(|_| broken())?;
                if receipt.closed {
                    return Ok(());
                }
            }
        }
        Err(broken())
    };
    tokio::select! {
        () = send => Ok(()),
        result = receive => result,
    }
}

pub async fn exec(
    master: &Master,
    run: Run,
    mut inputs: impl Stream<Item = pb::ExecInput> + Unpin,
    client: &Sender<pb::ExecOutput>,
) -> Result<(), Status> {
    let (mut outputs, agent) =
        master.relays.execs.request(master, run.agent, RelayKind::Exec(run.id)).await?;
    let send = async {
        while let Some(input) = inputs.next().await
            && agent.send(Ok(input)).await.is_ok()
        {}
        std::future::pending().await
    };
    let receive = async {
        while let Ok(Some(message)) = outputs.message().await {
            if let Some(relay_exec_request::Kind::Output(output)) = message.kind {
                let is_last = output.end.is_some();
                if client.send(Ok(output)).await.is_err() || is_last {
                    return Ok(());
                }
            }
        }
        Err(broken())
    };
    tokio::select! {
        never = send => never,
        () = client.closed() => Ok(()),
        result = receive => result,
    }
}

/// Asks the agent of that name, or all agents.
pub async fn images(
    master: &Master,
    caller: &Caller,
    only: Option<String>,
    prunes: bool,
    client: &Sender<pb::ImageCache>,
) -> Result<(), Status> {
    const AT_ONCE: usize = 64;
    let list = |core: &mut Core| {
        Ok(core.cluster.agents().map(|agent| agent.record.info.name.clone()).collect())
    };
    let mut names: Vec<String> = master.engine.call(list).await?;
    if let Some(only) = only {
        names.retain(|name| *name == only);
        names.first().ok_or_else(|| Status::not_found(AgentError::Unknown(only).to_string()))?;
    }
    let ask = |master: Master, agent: String| async move {
        let cache = master
            .relays
            .images
            .request(&master, agent.clone(), RelayKind::Images { prunes })
            .await;
        let failed = |status: Status| pb::ImageCache {
            error: status.message().to_owned(),
            ..Default::default()
        };
        pb::ImageCache { agent, ..cache.unwrap_or_else(failed) }
    };
    for batch in names.chunks(AT_ONCE) {
        let asked: JoinSet<_> =
            batch.iter().map(|name| ask(master.clone(), name.clone())).collect();
        for mut cache in asked.join_all().await {
            cache.images.retain(|image| {
                caller.is_privy_to(image.user.as_ref().and_then(|user| user.uid).unwrap_or(0))
            });
            if client.send(Ok(cache)).await.is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}
