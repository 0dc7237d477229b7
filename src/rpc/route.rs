//! The way to the master: its socket, or whichever of several hosts leads.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rcgen::KeyPair;
use tokio::{net::UnixStream, task::JoinSet};
use tokio_rustls::rustls::ClientConfig;
use tonic::{Status, transport::Channel};

use super::{
    Credentials, Token,
    credentials::request_for,
    pb,
    pb::identity_service_client::IdentityServiceClient,
    tls,
    transport::{self, Io},
};
use crate::model::{AgentInfo, printable, units::MAX_DURATION};

/// Begins what a master says that cannot lead, and knows of none that could.
pub const NO_ETCD: &str = "it cannot use etcd";
/// Begins what a master says that knows who leads. The address follows.
pub const STANDS_BY_FOR: &str = "it stands by for the master at ";
pub const UNKNOWN_CERTIFICATE: &str = "this certificate has been revoked, or is newer than the \
                                       backup that the master was restored from\n  help: get a new token";

const LEADER_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Socket(PathBuf),
    /// Each is `HOST:PORT`.
    Hosts(Vec<String>),
}

#[derive(Debug, thiserror::Error)]
#[error("`{}` is not HOST:PORT; write an IPv6 address in [], and a socket's path with a /", printable(.0))]
pub struct AddressError(String);

pub fn split_host_port(text: &str) -> Result<(&str, u16), AddressError> {
    let parts = text.rsplit_once(':').and_then(|(host, port)| {
        let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let host = bare.or(Some(host).filter(|host| !host.contains(':')))?;
        Some((Some(host).filter(|host| AgentInfo::is_valid_address(host))?, port.parse().ok()?))
    });
    parts.ok_or_else(|| AddressError(text.to_owned()))
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if !text.contains("://") && (text.contains('/') || !text.contains(':')) {
            return Ok(Self::Socket(text.into()));
        }
        let hosts = text.split([',', '\n']).map(str::trim).filter(|host| !host.is_empty());
        hosts
            .map(|host| split_host_port(host).map(|_| host.to_owned()))
            .collect::<Result<_, _>>()
            .map(Self::Hosts)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => path.display().fmt(f),
            Self::Hosts(hosts) => hosts.join(",").fmt(f),
        }
    }
}

#[derive(Clone)]
pub struct Route {
    pub address: Address,
    /// For hosts. It is read for each connection, and so is always the latest.
    pub credentials: PathBuf,
    /// If set, a socket is refused unless this user or root listens on it.
    pub master_uid: Option<u32>,
}

impl Route {
    pub fn is_remote(&self) -> bool {
        matches!(self.address, Address::Hosts(_))
    }

    pub async fn dial(&self) -> io::Result<Channel> {
        // An agent on a socket has its heartbeats, and no other master to turn to.
        let has_pings = self.is_remote() || self.master_uid.is_none();
        let endpoint =
            if has_pings { transport::endpoint_with_pings() } else { transport::endpoint() };
        let route = self.clone();
        transport::connect(endpoint, move || route.clone().open()).await
    }

    async fn open(self) -> io::Result<Io> {
        match self.address {
            Address::Socket(path) => open_socket(&path, self.master_uid).await,
            Address::Hosts(hosts) => {
                find_leader(hosts, Credentials::load(&self.credentials)?.tls_config()?).await
            }
        }
    }

    /// Trades the token for a certificate, and gives its holder's name. Calling it again with the
    /// same key does not use the token twice.
    pub async fn join(
        &self,
        token: &Token,
        key: &KeyPair,
        agent: Option<&AgentInfo>,
    ) -> Result<String, Status> {
        let Address::Hosts(hosts) = self.address.clone() else {
            return Err(Status::invalid_argument(format!(
                "a token is for a master at HOST:PORT, and `{}` has no port",
                self.address
            )));
        };
        let config = tls::client_config(token.pin, None)?;
        let open = move || find_leader(hosts.clone(), config.clone());
        let channel =
            transport::connect(transport::endpoint_with_pings(), open).await.map_err(|error| {
                match error.kind() {
                    io::ErrorKind::PermissionDenied => Status::permission_denied(format!(
                        "the token is not for this master: {error}"
                    )),
                    _ => Status::unavailable(format!(
                        "no master serves at {}: {error}",
                        self.address
                    )),
                }
            })?;
        let (agent_name, agent_id) =
            agent.map(|info| (info.name.clone(), info.id.clone())).unwrap_or_default();
        let request = pb::JoinRequest {
            token: token.to_string(),
            request: request_for(key)?,
            agent_name,
            agent_id,
        };
        let certificate = IdentityServiceClient::new(channel).join(request).await?.into_inner();
        self.keep(key, &certificate).map(|()| certificate.holder)
    }

    pub async fn renew(&self, channel: Channel, key: &KeyPair) -> Result<(), Status> {
        let request = pb::RenewRequest { request: request_for(key)? };
        self.keep(key, IdentityServiceClient::new(channel).renew(request).await?.get_ref())
    }

    fn keep(&self, key: &KeyPair, certificate: &pb::Certificate) -> Result<(), Status> {
        Credentials::store(&self.credentials, key, &certificate.pem).map_err(|error| {
            Status::failed_precondition(format!(
                "cannot write {}: {error}",
                self.credentials.display()
            ))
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

/// Tries all at once, so that one that is silent holds up no other. The error is `ResourceBusy`
/// if a leader may be about to be elected.
async fn find_leader(mut hosts: Vec<String>, config: Arc<ClientConfig>) -> io::Result<Io> {
    let (is_alone, given) = (hosts.len() == 1, hosts.len());
    let is_leader_there = Arc::new(AtomicBool::new(false));
    let try_host = |host: String| {
        let (config, is_there) = (config.clone(), is_leader_there.clone());
        let on_leader = move || is_there.store(true, Relaxed);
        async move { tls::connect(&host, config, on_leader).await.map_err(|error| (host, error)) }
    };
    let (mut tries, mut failures) =
        (hosts.iter().cloned().map(try_host).collect::<JoinSet<_>>(), Vec::new());
    loop {
        // Once a standby has answered, the leader has had time to, or is not there yet.
        let has_heard = failures.iter().any(|(_, e): &(_, io::Error)| is_electing(e));
        let patience = if has_heard { LEADER_PATIENCE } else { MAX_DURATION };
        let (host, error) = match tokio::time::timeout(patience, tries.join_next()).await {
            Ok(Some(tried)) => match tried? {
                Ok(stream) => return Ok(stream),
                Err(failure) => failure,
            },
            // It is busy, as when a whole fleet returns.
            Err(_) if is_leader_there.load(Relaxed) => continue,
            Ok(None) | Err(_) => break,
        };
        let named = error.to_string().strip_prefix(STANDS_BY_FOR).map(str::to_owned);
        if let Some(leader) = named.filter(|leader| !hosts.contains(leader) && hosts.len() == given)
        {
            hosts.push(leader.clone());
            tries.spawn(try_host(leader));
        }
        failures.push((host, error));
    }
    let telling = |error: &io::Error| match error.kind() {
        _ if is_electing(error) => 0,
        io::ErrorKind::ResourceBusy => 1,
        io::ErrorKind::PermissionDenied => 2,
        _ => 3,
    };
    let (host, error) = failures
        .into_iter()
        .min_by_key(|(host, e)| (telling(e), host.clone()))
        .ok_or(io::ErrorKind::NotFound)?;
    let kind = if error.to_string().starts_with(NO_ETCD) {
        io::ErrorKind::NetworkDown
    } else {
        error.kind()
    };
    Err(io::Error::new(kind, if is_alone { error.to_string() } else { format!("{host}: {error}") }))
}

fn is_electing(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ResourceBusy && !error.to_string().starts_with(NO_ETCD)
}
