//! Starts a master: opens its store and its listeners, and runs it until it is stopped.

use std::{io, net::TcpListener, os::unix::net::UnixListener, path::PathBuf, pin::pin, sync::Arc};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
    task::JoinSet,
};

use super::{
    config::Config,
    election::Election,
    error::MasterError,
    http,
    leader_session::LeaderSession,
    leader_state::{LeaderState, Role, Standby},
    listener,
    queue_file::QueueFile,
    services::backup,
    store::{self, Store, StoreError, etcd::Etcd},
};
use crate::{
    os::state_dir::{self, StateDir},
    rpc::socket_file::{self, SocketFile},
};

/// A master that has opened its store and bound its listeners, and does not answer yet.
pub struct Server {
    config: Config,
    queues: Arc<QueueFile>,
    backend: Backend,
    socket: UnixListener,
    grpc_port: Option<Port>,
    http_port: Option<Port>,
    hangups: Option<Signal>,
    _socket_file: SocketFile,
    _state_dir: StateDir,
}

enum Backend {
    /// The only master, which leads from the start.
    Sqlite(Box<LeaderSession>),
    /// One of several masters. `index` is its SQLite copy of what etcd holds.
    Etcd { etcd: Box<Etcd>, index: PathBuf },
}

struct Port {
    listener: TcpListener,
    /// The `HOST:PORT` at which other hosts reach it.
    address: String,
}

impl Server {
    pub fn start(config: &Config) -> Result<Self, MasterError> {
        let queues = Arc::new(QueueFile::load(config.queue_file.clone())?);
        let etcd = config.etcd.clone().map(Etcd::new).transpose().map_err(StoreError::Etcd)?;
        let state_dir = StateDir::open(&config.state_dir, state_dir::MASTER)?;
        backup::remove_unfinished_copies(&state_dir.path)?;
        let path = store::store_path(&state_dir.path, etcd.is_some())?;
        let backend = match etcd {
            Some(etcd) => Backend::Etcd { etcd: Box::new(etcd), index: path },
            None => {
                let session = LeaderSession::begin(Store::open(&path)?, config, queues.clone())?;
                Backend::Sqlite(Box::new(session))
            }
        };
        let hangups =
            if config.reloads_on_hangup { Some(signal(SignalKind::hangup())?) } else { None };
        let grpc_port = Port::bind_if_given(config.listen.as_deref())?;
        let http_port = Port::bind_if_given(config.http.as_deref())?;
        if let Some(Port { address, .. }) = &http_port {
            tracing::info!("the page is at http://{address}/");
        }
        let (socket, socket_file) = socket_file::listen(&config.socket)?;
        let socket_path = config.socket.display();
        match &grpc_port {
            Some(port) => tracing::info!("master listening on {socket_path} and {}", port.address),
            None => tracing::info!("master listening on {socket_path}"),
        }
        Ok(Self {
            config: config.clone(),
            queues,
            backend,
            socket,
            grpc_port,
            http_port,
            hangups,
            _socket_file: socket_file,
            _state_dir: state_dir,
        })
    }

    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), MasterError> {
        let role = Role::Standby(Standby::Electing);
        let state = watch::Sender::new(LeaderState { role, authority: None });
        let queues = self.queues;
        let address = self.grpc_port.as_ref().map(|port| port.address.clone());

        let mut background = JoinSet::new();
        let socket = tokio::net::UnixListener::from_std(self.socket)?;
        let grpc_port = self.grpc_port.map(Port::into_async).transpose()?;
        background.spawn(listener::run(socket, grpc_port, state.subscribe()));
        if let Some(port) = self.http_port {
            background.spawn(http::run(port.into_async()?, state.subscribe()));
        }
        if let Some(hangups) = self.hangups {
            background.spawn(reload_at_hangups(hangups, queues.clone(), state.subscribe()));
        }

        match self.backend {
            Backend::Sqlite(session) => session.serve(&state, stop).await,
            Backend::Etcd { etcd, index } => {
                let config = self.config;
                let election = Election { config, etcd: *etcd, index, address, state, queues };
                Arc::new(election).run(pin!(stop)).await
            }
        }
    }
}

async fn reload_at_hangups(
    mut hangups: Signal,
    file: Arc<QueueFile>,
    state: watch::Receiver<LeaderState>,
) {
    while hangups.recv().await.is_some() {
        if let Err(error) = file.reload().await {
            tracing::error!("keeping the queues as they were: {error}");
            continue;
        }
        if let Role::Leading(leader) = &state.borrow().role {
            let file = file.clone();
            leader
                .master
                .engine
                .post_work(move |core| core.cluster.reload_queues(file.queues(), "SIGHUP"));
        }
        tracing::info!("reloaded the queues");
    }
}

impl Port {
    fn bind_if_given(address: Option<&str>) -> Result<Option<Self>, MasterError> {
        let Some(address) = address else { return Ok(None) };
        Self::bind(address).map(Some).map_err(|error| MasterError::Port(address.to_owned(), error))
    }

    fn bind(address: &str) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let bound = listener.local_addr()?;
        let host = match address.rsplit_once(':') {
            Some((host, _)) if !bound.ip().is_unspecified() => host.to_owned(),
            // Another host cannot connect to 0.0.0.0.
            _ => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        };
        Ok(Self { listener, address: format!("{host}:{}", bound.port()) })
    }

    fn into_async(self) -> io::Result<tokio::net::TcpListener> {
        tokio::net::TcpListener::from_std(self.listener)
    }
}
