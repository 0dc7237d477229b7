//! The gRPC service that agents call.

use tokio::sync::{mpsc, oneshot};
use tokio_stream::{
    StreamExt,
    wrappers::{ReceiverStream, UnboundedReceiverStream},
};
use tonic::{Request, Response, Status, Streaming};

use super::Master;
use crate::{
    master::{
        access::{Caller, Identity},
        cluster::{Holder, SessionId},
        engine::Handle,
    },
    model::{AgentMessage, Registration},
    rpc::{
        pb::{
            self, agent_service_server::AgentService, relay_exec_request, relay_input_request,
            relay_output_request,
        },
        transport::{self, Replies},
    },
};

#[tonic::async_trait]
impl AgentService for Master {
    type SessionStream = Replies<pb::MasterMessage>;
    type RelayInputStream = Replies<pb::InputChunk>;
    type RelayExecStream = Replies<pb::ExecInput>;

    async fn session(
        &self,
        request: Request<Streaming<pb::AgentMessage>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let (outbox, messages) = mpsc::unbounded_channel();
        let (engine, caller) = (self.engine.clone(), Caller::of(&request)?);
        tokio::spawn(async move {
            if let Ok(session) = engine.open_session(outbox).await {
                match caller.identity {
                    Identity::RemovedAgent => {
                        engine.in_session(session, move |c| c.refuse_removed(session))
                    }
                    _ => listen(&engine, session, &caller, request.into_inner()).await,
                }
                engine.in_session(session, move |cluster| cluster.disconnect(session));
            }
        });
        Ok(Response::new(Box::pin(UnboundedReceiverStream::new(messages).map(|m| Ok(m.into())))))
    }

    async fn relay_output(
        &self,
        request: Request<Streaming<pb::RelayOutputRequest>>,
    ) -> Result<Response<pb::RelayOutputResponse>, Status> {
        let mut messages = request.into_inner();
        let first = messages.message().await?.and_then(|message| message.kind);
        let Some(relay_output_request::Kind::RelayId(id)) = first else {
            return Err(no_relay_id());
        };
        let (in_use, done) = oneshot::channel();
        self.relays.outputs.deliver(&id, (messages, in_use))?;
        done.await.ok();
        Ok(Response::new(pb::RelayOutputResponse {}))
    }

    async fn relay_input(
        &self,
        request: Request<Streaming<pb::RelayInputRequest>>,
    ) -> Result<Response<Self::RelayInputStream>, Status> {
        let mut messages = request.into_inner();
        let first = messages.message().await?.and_then(|message| message.kind);
        let Some(relay_input_request::Kind::RelayId(id)) = first else { return Err(no_relay_id()) };
        let (sender, chunks) = mpsc::channel(1);
        self.relays.inputs.deliver(&id, (messages, sender))?;
        Ok(Response::new(Box::pin(ReceiverStream::new(chunks))))
    }

    async fn relay_exec(
        &self,
        request: Request<Streaming<pb::RelayExecRequest>>,
    ) -> Result<Response<Self::RelayExecStream>, Status> {
        let mut messages = request.into_inner();
        let first = messages.message().await?.and_then(|message| message.kind);
        let Some(relay_exec_request::Kind::RelayId(id)) = first else { return Err(no_relay_id()) };
        let (sender, inputs) = mpsc::channel(1);
        self.relays.execs.deliver(&id, (messages, sender))?;
        Ok(Response::new(Box::pin(ReceiverStream::new(inputs))))
    }

    async fn relay_images(
        &self,
        request: Request<pb::RelayImagesRequest>,
    ) -> Result<Response<pb::RelayImagesResponse>, Status> {
        let pb::RelayImagesRequest { relay_id, cache } = request.into_inner();
        self.relays.images.deliver(&relay_id, cache.unwrap_or_default())?;
        Ok(Response::new(pb::RelayImagesResponse {}))
    }
}

/// A message that makes no sense is refused alone, and the session goes on.
async fn listen(
    engine: &Handle,
    session: SessionId,
    caller: &Caller,
    mut messages: Streaming<pb::AgentMessage>,
) {
    let broke = |status: &Status| {
        tracing::info!("an agent's session broke: {}", transport::describe(status))
    };
    while let Ok(Some(message)) = messages.message().await.inspect_err(broke) {
        let is_registration = matches!(message.kind, Some(pb::agent_message::Kind::Register(_)));
        let vetted = AgentMessage::try_from(message).map_err(|error| error.to_string()).and_then(
            |mut message| {
                if let AgentMessage::Register(registration) = &mut message {
                    vet(registration, caller)?;
                }
                Ok(message)
            },
        );
        match vetted {
            Ok(message) => engine.hear(session, message),
            Err(error) if is_registration => {
                engine.in_session(session, move |c| c.refuse(session, error, false));
            }
            Err(error) => tracing::warn!("ignoring a message from an agent: {error}"),
        }
    }
}

/// An agent registers only as the one that joined.
fn vet(registration: &mut Registration, caller: &Caller) -> Result<(), String> {
    let info = &mut registration.info;
    if let Identity::Certified { holder: Holder::Agent { name, id }, .. } = &caller.identity
        && (name, id) != (&info.name, &info.id)
    {
        return Err(format!(
            "its certificate is that of agent {name}; start it with `--name {name}` and its own state \
             directory, or run `berth agents remove {name}` and join again"
        ));
    }
    if let Some([its, ours]) = caller.addresses {
        info.address.get_or_insert_with(|| its.to_string());
        registration.master_address = Some(ours.to_string());
    }
    Ok(())
}

fn no_relay_id() -> Status {
    Status::invalid_argument("the first message must be the relay's id")
}
