//! The master: keeps jobs, schedules them, and serves clients and agents.

mod access;
mod authority;
pub mod cluster;
mod election;
mod engine;
mod http;
mod leader_session;
mod listener;
mod quota;
mod reload;
mod services;
mod store;

use std::{
    io,
    net::TcpListener,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
    task::JoinSet,
};

pub use self::store::etcd::Config as EtcdConfig;
use self::{
    election::Election,
    leader_session::LeaderSession,
    listener::{
        LeaderState, Role, Standby,
        socket::{self, SocketError, SocketFile},
    },
    store::{Store, StoreError, etcd::Etcd},
};
use crate::{
    files::{self, yaml::FileError},
    model::Queues,
    os::state_dir::{self, StateDir, StateDirError},
};

#[derive(Clone)]
pub struct Config {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    /// `HOST:PORT`.
    pub listen: Option<String>,
    pub http: Option<String>,
    pub idle_after: Duration,
    pub certificate_lifetime: Duration,
    pub etcd: Option<EtcdConfig>,
    pub agent_timeout: Duration,
    pub gang_patience: Duration,
    pub keep_jobs: Duration,
    pub queue_file: Option<PathBuf>,
    /// Not under `run --local`, where a hang-up ends the job.
    pub reloads_on_hangup: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum MasterError {
    #[error(transparent)]
    StateDir(#[from] StateDirError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Queues(#[from] FileError),
    #[error(transparent)]
    Socket(#[from] SocketError),
    #[error("cannot listen on {0}: {1}\n  help: give an address of this host, and a free port")]
    Port(String, io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A master that has its store and its listeners, and does not answer yet.
pub struct Server {
    config: Config,
    queues: Arc<Queues>,
    backing: Backing,
    socket: UnixListener,
    /// With the address at which other masters reach it.
    port: Option<(TcpListener, String)>,
    page: Option<TcpListener>,
    hangups: Option<Signal>,
    _socket: SocketFile,
    _state_dir: StateDir,
}

enum Backing {
    Own(Box<LeaderSession>),
    /// With the path of the index.
    Etcd(Box<Etcd>, PathBuf),
}

impl Server {
    pub fn start(config: &Config) -> Result<Self, MasterError> {
        let queues = config.queue_file.as_deref().map(files::queues::load).transpose()?;
        let queues = Arc::new(queues.unwrap_or_default());
        let etcd = config.etcd.clone().map(Etcd::new).transpose().map_err(StoreError::Etcd)?;
        let state_dir = StateDir::open(&config.state_dir, state_dir::MASTER)?;
        let path = store::store_path(&state_dir.path, etcd.is_some())?;
        let backing = match etcd {
            Some(etcd) => Backing::Etcd(etcd.into(), path),
            None => Backing::Own(
                LeaderSession::begin(Store::open(&path)?, config, queues.clone())?.into(),
            ),
        };
        let hangups = config.reloads_on_hangup.then(|| signal(SignalKind::hangup())).transpose()?;
        let bind =
            |address: &String| listen(address).map_err(|e| MasterError::Port(address.clone(), e));
        let port = config.listen.as_ref().map(bind).transpose()?;
        let (page, shown) = config.http.as_ref().map(bind).transpose()?.unzip();
        shown.into_iter().for_each(|address| tracing::info!("the page is at http://{address}/"));
        let (socket, socket_file) = socket::listen(&config.socket)?;
        let also = port.as_ref().map(|(_, address)| format!(" and {address}")).unwrap_or_default();
        tracing::info!("master listening on {}{also}", config.socket.display());
        let config = config.clone();
        Ok(Self {
            config,
            queues,
            backing,
            socket,
            port,
            page,
            hangups,
            _socket: socket_file,
            _state_dir: state_dir,
        })
    }

    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), MasterError> {
        let post = watch::Sender::new(LeaderState {
            role: Role::Standby(Standby::Electing),
            authority: None,
        });
        let (reloaded, queues) = watch::channel(self.queues);
        let (port, address) = self.port.unzip();
        let port = port.map(tokio::net::TcpListener::from_std).transpose()?;
        let mut background = JoinSet::new();
        background.spawn(listener::run(
            tokio::net::UnixListener::from_std(self.socket)?,
            port,
            post.subscribe(),
        ));
        if let Some(page) = self.page {
            background.spawn(http::run(tokio::net::TcpListener::from_std(page)?, post.subscribe()));
        }
        if let Some(hangups) = self.hangups {
            background.spawn(reload::run(
                hangups,
                self.config.queue_file.clone(),
                reloaded,
                post.subscribe(),
            ));
        }
        match self.backing {
            Backing::Own(term) => term.serve(&post, &queues, stop).await,
            Backing::Etcd(etcd, index) => {
                let succession = Election {
                    config: &self.config,
                    etcd: *etcd,
                    index: &index,
                    address,
                    post: &post,
                    queues: &queues,
                };
                succession.run(pin!(stop)).await
            }
        }
    }
}

/// Also gives the address for others to use, which for all of this host's addresses is its name.
fn listen(address: &str) -> io::Result<(TcpListener, String)> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let (bound, name) = (listener.local_addr()?, nix::unistd::gethostname()?);
    let given =
        address.rsplit_once(':').map(|(host, _)| host).filter(|_| !bound.ip().is_unspecified());
    Ok((listener, format!("{}:{}", given.unwrap_or(&name.to_string_lossy()), bound.port())))
}

/// Says how many records it moved, which is none if that was done before. The master must be stopped.
pub async fn migrate(state_dir: &Path, etcd: EtcdConfig) -> Result<usize, MasterError> {
    store::check_movable(&state_dir.join(state_dir::MASTER))?;
    let state_dir = StateDir::open(state_dir, state_dir::MASTER)?;
    let moved = async { store::move_to_etcd(&state_dir.path, &Etcd::new(etcd)?).await };
    Ok(moved.await.map_err(StoreError::Etcd)?)
}
