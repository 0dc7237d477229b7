//! The gRPC service that agents call.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::UnboundedReceiverStream};
use tonic::{Request, Response, Status, Streaming};

use super::{Answer, Master, legacy_agents};
use crate::{
    master::{
        access::{Caller, Identity},
        cluster::{Holder, SessionId},
        engine::Handle,
    },
    model::{AgentMessage, MasterMessage, Registration},
    rpc::{
        pb::{self, accept_tunnel_request, agent_message, agent_service_server::AgentService},
        transport::{self, Replies},
        tunnel::Reply,
    },
};

#[tonic::async_trait]
impl AgentService for Master {
    type SessionStream = Replies<pb::MasterMessage>;
    type AcceptTunnelStream = Replies<pb::TunnelFrame>;
    type RelayInputStream = Replies<pb::InputChunk>;
    type RelayExecStream = Replies<pb::ExecInput>;

    async fn session(
        &self,
        request: Request<Streaming<pb::AgentMessage>>,
    ) -> Answer<Self::SessionStream> {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let accepts_tunnels = Arc::new(AtomicBool::new(false));
        let session = Session {
            engine: self.engine.clone(),
            caller: Caller::of(&request)?,
            accepts_tunnels: accepts_tunnels.clone(),
        };
        tokio::spawn(session.run(request.into_inner(), outbox));
        let tunnels = self.tunnels.clone();
        let to_wire = move |message| match message {
            MasterMessage::OpenTunnel(open) if !accepts_tunnels.load(Relaxed) => {
                legacy_agents::request_relay(&tunnels, open)
            }
            MasterMessage::CloseTunnel(_) if !accepts_tunnels.load(Relaxed) => None,
            message => Some(message.into()),
        };
        Ok(Response::new(Box::pin(
            UnboundedReceiverStream::new(outgoing).filter_map(to_wire).map(Ok),
        )))
    }

    async fn accept_tunnel(
        &self,
        request: Request<Streaming<pb::AcceptTunnelRequest>>,
    ) -> Answer<Self::AcceptTunnelStream> {
        let mut messages = request.into_inner();
        let first = messages.message().await?.and_then(|message| message.kind);
        let Some(accept_tunnel_request::Kind::TunnelId(id)) = first else {
            return Err(Status::invalid_argument("the first message must be the tunnel's id"));
        };
        let replies = messages.map_while(Result::ok).filter_map(Reply::from_wire);
        Ok(Response::new(Box::pin(self.tunnels.accept(&id, replies)?.map(Ok))))
    }

    async fn relay_output(
        &self,
        request: Request<Streaming<pb::RelayOutputRequest>>,
    ) -> Answer<pb::RelayOutputResponse> {
        legacy_agents::relay_output(&self.tunnels, request.into_inner()).await?;
        Ok(Response::new(pb::RelayOutputResponse {}))
    }

    async fn relay_input(
        &self,
        request: Request<Streaming<pb::RelayInputRequest>>,
    ) -> Answer<Self::RelayInputStream> {
        legacy_agents::relay_input(&self.tunnels, request.into_inner()).await.map(Response::new)
    }

    async fn relay_exec(
        &self,
        request: Request<Streaming<pb::RelayExecRequest>>,
    ) -> Answer<Self::RelayExecStream> {
        legacy_agents::relay_exec(&self.tunnels, request.into_inner()).await.map(Response::new)
    }

    async fn relay_images(
        &self,
        request: Request<pb::RelayImagesRequest>,
    ) -> Answer<pb::RelayImagesResponse> {
        legacy_agents::relay_images(&self.tunnels, request.into_inner())?;
        Ok(Response::new(pb::RelayImagesResponse {}))
    }
}

/// The receiving side of one agent's control stream.
struct Session {
    engine: Handle,
    caller: Caller,
    /// As the agent says when it registers.
    accepts_tunnels: Arc<AtomicBool>,
}

impl Session {
    async fn run(
        self,
        mut messages: Streaming<pb::AgentMessage>,
        outbox: mpsc::UnboundedSender<MasterMessage>,
    ) {
        let Ok(id) = self.engine.open_session(outbox).await else { return };
        if matches!(self.caller.identity, Identity::RemovedAgent) {
            self.engine.in_session(id, move |cluster| cluster.refuse_removed(id));
        } else if let Err(status) = self.receive(id, &mut messages).await {
            tracing::info!("an agent's session broke: {}", transport::describe(&status));
        }
        self.engine.in_session(id, move |cluster| cluster.disconnect(id));
    }

    /// An invalid registration ends the session. Any other invalid message is only ignored.
    async fn receive(
        &self,
        id: SessionId,
        messages: &mut Streaming<pb::AgentMessage>,
    ) -> Result<(), Status> {
        while let Some(message) = messages.message().await? {
            let mut is_registration = false;
            if let Some(agent_message::Kind::Register(register)) = &message.kind {
                is_registration = true;
                self.accepts_tunnels.store(register.accepts_tunnels, Relaxed);
            }
            match self.validate(message) {
                Ok(message) => self.engine.on_agent_message(id, message),
                Err(error) if is_registration => {
                    self.engine.in_session(id, move |cluster| cluster.refuse(id, error, false));
                }
                Err(error) => tracing::warn!("ignoring a message from an agent: {error}"),
            }
        }
        Ok(())
    }

    fn validate(&self, message: pb::AgentMessage) -> Result<AgentMessage, String> {
        let mut message = AgentMessage::try_from(message).map_err(|error| error.to_string())?;
        if let AgentMessage::Register(registration) = &mut message {
            check_certificate(registration, &self.caller)?;
            if let Some([agent_address, master_address]) = self.caller.addresses {
                registration.info.address.get_or_insert_with(|| agent_address.to_string());
                registration.master_address = Some(master_address.to_string());
            }
        }
        Ok(message)
    }
}

/// An agent with a certificate may register only under the name and the id with which it joined.
fn check_certificate(registration: &Registration, caller: &Caller) -> Result<(), String> {
    let info = &registration.info;
    if let Identity::Certified { holder: Holder::Agent { name, id }, .. } = &caller.identity
        && (name, id) != (&info.name, &info.id)
    {
        return Err(format!(
            "its certificate is that of agent {name}; start it with `--name {name}` and its own state \
             directory, or run `berth agents remove {name}` and join again"
        ));
    }
    Ok(())
}
