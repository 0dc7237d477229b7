//! The socket on which an agent forwards its host's users and tasks to a master on another host.
//!
//! The agent tells the master whom the kernel says is calling, and then only copies bytes.

use std::{
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
};

use tokio::{
    io::{BufReader, copy_buf, split},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    task::JoinSet,
    time::timeout,
};
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::Status;

use crate::{
    model::{Launch, OsText},
    os::accounts,
    rpc::{
        Backoff, CodedError, ErrorCode, Route,
        caller_limits::CallerLimit,
        pb::{Vouch, VouchReply},
        socket_file::{self, AGENT_SOCKET_VARIABLE},
        transport::{self, Io},
        vouching,
    },
};

/// Each takes two of the agent's descriptors. The master has its own limit, over all hosts.
const MAX_CONNECTIONS_PER_USER: usize = 512;
/// The master allows one address 64, and the agent's own session must still get through.
const MAX_HANDSHAKES: usize = 16;
const COPY_BUFFER_BYTES: usize = 64 << 10;

pub struct UserSocket {
    pub path: PathBuf,
    listener: UnixListener,
}

struct Forwarder {
    route: Route,
    connections: CallerLimit<u32>,
    handshakes: Semaphore,
}

/// Why a caller was not connected to the master.
enum Failure {
    Refused(Status),
    /// Another try may succeed.
    Unreachable(io::Error),
}

impl UserSocket {
    /// A failure is only logged, since the agent can run tasks without its socket.
    pub fn bind(path: &Path) -> Option<Self> {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        match socket_file::listen_as_agent(&path).map(UnixListener::from_std) {
            Ok(Ok(listener)) => {
                tracing::info!("forwarding this host's users from {}", path.display());
                return Some(Self { path, listener });
            }
            Ok(Err(error)) => tracing::warn!("not forwarding this host's users: {error}"),
            Err(error) if error.is_taken() => {
                tracing::info!("not forwarding this host's users: {error}")
            }
            Err(error) => tracing::warn!("not forwarding this host's users: {error}"),
        }
        None
    }

    /// Dropping this closes every connection.
    pub async fn serve(self, route: Route) {
        let forwarder = Arc::new(Forwarder {
            route,
            connections: CallerLimit::new(MAX_CONNECTIONS_PER_USER),
            handshakes: Semaphore::new(MAX_HANDSHAKES),
        });
        let mut streams = pin!(transport::accepted(UnixListenerStream::new(self.listener)));
        let mut connections = JoinSet::new();
        while let Some(stream) = streams.next().await {
            while connections.try_join_next().is_some() {}
            connections.spawn(forwarder.clone().on_connection(stream));
        }
    }
}

/// Tells a task's `berth` commands where the socket is.
pub fn announce(path: &Path, launch: &mut Launch) {
    let variable = [AGENT_SOCKET_VARIABLE.as_bytes(), path.as_os_str().as_bytes()].join(&b'=');
    Arc::make_mut(&mut launch.spec).environment.push(OsText(variable));
}

impl Forwarder {
    async fn on_connection(self: Arc<Self>, stream: UnixStream) {
        let Ok(uid) = stream.peer_cred().map(|peer| peer.uid()) else { return };
        let Some(permit) = self.connections.take(uid) else { return };
        match self.connect_in_time(uid).await {
            Ok(master) => copy_until_either_closes(stream, master).await,
            Err(status) => transport::refuse(stream, status, permit).await,
        }
    }

    /// Waits out a master's restart or an election. After that the status says to try again.
    async fn connect_in_time(&self, uid: u32) -> Result<Io, Status> {
        let mut last_problem = "it is silent".to_owned();
        let connect = async {
            let mut backoff = Backoff::default();
            loop {
                match self.connect(uid).await {
                    Ok(master) => return Ok(master),
                    Err(Failure::Refused(status)) => return Err(status),
                    Err(Failure::Unreachable(error)) => last_problem = error.to_string(),
                }
                backoff.pause().await;
            }
        };
        let connected = timeout(transport::LEADER_WAIT_TIMEOUT, connect).await;
        connected.unwrap_or_else(|_| {
            let address = &self.route.address;
            let problem = format!("this host's agent cannot reach the master at {address}");
            Err(Status::unavailable(format!("{problem}: {last_problem}")))
        })
    }

    async fn connect(&self, uid: u32) -> Result<Io, Failure> {
        let name = accounts::resolver().name_of(uid).await;
        let name = name.map_err(|error| io::Error::other(format!("this host {error}")))?;
        let _handshake = self.handshakes.acquire().await;
        let opened = self.route.clone().open_to_vouch().await;
        let mut master = opened.map_err(|error| match CodedError::in_sources(&error) {
            Some(CodedError { code: ErrorCode::LoginRequired, message }) => {
                self.login_required(message, &name)
            }
            Some(coded) if coded.code == ErrorCode::EtcdUnavailable => {
                Failure::Refused(coded.clone().into())
            }
            _ => Failure::Unreachable(error),
        })?;
        self.read_reply(&mut master, &name).await?;
        vouching::send(&mut master, Vouch { name: name.clone(), uid }).await?;
        self.read_reply(&mut master, &name).await?;
        Ok(master)
    }

    async fn read_reply(&self, master: &mut Io, user: &str) -> Result<(), Failure> {
        match vouching::receive(master).await? {
            VouchReply { refusal, .. } if refusal.is_empty() => Ok(()),
            VouchReply { refusal, needs_login: true } => Err(self.login_required(&refusal, user)),
            VouchReply { refusal, .. } => Err(Failure::Refused(Status::permission_denied(refusal))),
        }
    }

    fn login_required(&self, why: &str, user: &str) -> Failure {
        let message = format!(
            "you are not logged in, and {why}\n  help: run `berth login {} --token TOKEN`, with a \
             token from `berth token create --user {user}` on the master's host",
            self.route.address
        );
        Failure::Refused(CodedError { code: ErrorCode::LoginRequired, message }.into())
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

/// HTTP/2 has no use for half a connection, and a master whose host has vanished never closes its half.
async fn copy_until_either_closes(caller: UnixStream, master: Io) {
    let (from_caller, mut to_caller) = caller.into_split();
    let (from_master, mut to_master) = split(master);
    let mut from_caller = BufReader::with_capacity(COPY_BUFFER_BYTES, from_caller);
    let mut from_master = BufReader::with_capacity(COPY_BUFFER_BYTES, from_master);
    tokio::select! {
        _ = copy_buf(&mut from_caller, &mut to_master) => {}
        _ = copy_buf(&mut from_master, &mut to_caller) => {}
    }
}
