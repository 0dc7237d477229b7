//! Connects a client or an agent to the master, and obtains the certificate that it needs over TCP.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rcgen::KeyPair;
use tokio::{net::UnixStream, task::spawn_blocking};
use tonic::{Status, transport::Channel};

use super::{
    Address, Credentials, Token,
    credentials::signing_request,
    leader_discovery::connect_to_leader,
    pb::{self, identity_service_client::IdentityServiceClient},
    tls,
    transport::{self, Io},
};
use crate::model::AgentInfo;

/// The master's address, and how each end proves who it is.
#[derive(Clone)]
pub struct Route {
    pub address: Address,
    /// The file of [`Credentials`] for TCP. Each connection reads it anew, and so sees a renewal.
    pub credentials: PathBuf,
    /// If set, a socket is refused unless this user or root listens on it. Only agents set it.
    pub master_uid: Option<u32>,
}

impl Route {
    pub fn is_remote(&self) -> bool {
        matches!(self.address, Address::Hosts(_))
    }

    pub async fn dial(&self) -> io::Result<Channel> {
        // An agent on a socket needs no pings: it sends heartbeats, and has no other master to try.
        let is_local_agent = !self.is_remote() && self.master_uid.is_some();
        let endpoint =
            if is_local_agent { transport::endpoint() } else { transport::endpoint_with_pings() };
        let route = self.clone();
        transport::connect(endpoint, move || route.clone().open()).await
    }

    async fn open(self) -> io::Result<Io> {
        match self.address {
            Address::Socket(path) => open_socket(&path, self.master_uid).await,
            Address::Hosts(hosts) => {
                let load = move || Credentials::load(&self.credentials)?.tls_config();
                connect_to_leader(hosts, spawn_blocking(load).await??).await
            }
        }
    }

    /// Connects to the leader with an agent's certificate, in order to forward a caller.
    pub async fn open_to_vouch(self) -> io::Result<Io> {
        let Address::Hosts(hosts) = self.address else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let load = move || Credentials::load(&self.credentials)?.tls_config();
        let mut config = Arc::unwrap_or_clone(spawn_blocking(load).await??);
        config.alpn_protocols.insert(0, tls::VOUCH_PROTOCOL.into());
        connect_to_leader(hosts, Arc::new(config)).await
    }

    /// Trades the token for a certificate, stores that, and returns its holder's name. A second
    /// call with the same key does not count as a second use of the token.
    pub async fn join(
        &self,
        token: &Token,
        key: &KeyPair,
        agent: Option<&AgentInfo>,
    ) -> Result<String, Status> {
        let channel = self.dial_without_certificate(token).await?;
        let request = pb::JoinRequest {
            token: token.to_string(),
            request: signing_request(key)?,
            agent_name: agent.map(|agent| agent.name.clone()).unwrap_or_default(),
            agent_id: agent.map(|agent| agent.id.clone()).unwrap_or_default(),
        };
        let certificate = IdentityServiceClient::new(channel).join(request).await?.into_inner();
        self.store_certificate(key, &certificate).await?;
        Ok(certificate.holder)
    }

    async fn dial_without_certificate(&self, token: &Token) -> Result<Channel, Status> {
        let address = &self.address;
        let Address::Hosts(hosts) = address.clone() else {
            return Err(Status::invalid_argument(format!(
                "a token is for a master at HOST:PORT, and `{address}` has no port"
            )));
        };
        let config = tls::client_config(token.pin, None)?;
        let open = move || connect_to_leader(hosts.clone(), config.clone());
        let connected = transport::connect(transport::endpoint_with_pings(), open).await;
        connected.map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => {
                Status::permission_denied(format!("the token is not for this master: {error}"))
            }
            _ => Status::unavailable(format!("no master serves at {address}: {error}")),
        })
    }

    /// Obtains and stores a fresh certificate for the key that `channel` has connected with.
    pub async fn renew(&self, channel: Channel, key: &KeyPair) -> Result<(), Status> {
        let request = pb::RenewRequest { request: signing_request(key)? };
        let certificate = IdentityServiceClient::new(channel).renew(request).await?.into_inner();
        self.store_certificate(key, &certificate).await
    }

    async fn store_certificate(
        &self,
        key: &KeyPair,
        certificate: &pb::Certificate,
    ) -> Result<(), Status> {
        let path = self.credentials.clone();
        let pem = key.serialize_pem() + &certificate.pem;
        let stored = spawn_blocking(move || Credentials::store(&path, &pem)).await;
        stored.map_err(io::Error::from).flatten().map_err(|error| {
            let path = self.credentials.display();
            Status::failed_precondition(format!("cannot write {path}: {error}"))
        })
    }
}

async fn open_socket(path: &Path, master_uid: Option<u32>) -> io::Result<Io> {
    let stream = UnixStream::connect(path).await?;
    let uid = stream.peer_cred()?.uid();
    if uid != 0 && master_uid.is_some_and(|expected| expected != uid) {
        let problem = format!("it runs as uid {uid}, which --master-user does not name");
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
    }
    Ok(Box::new(stream))
}
