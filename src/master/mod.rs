//! The master: keeps jobs, schedules them, and serves clients and agents.

mod access;
mod agent_service;
mod client_service;
pub mod cluster;
mod engine;
mod history;
mod quota;
mod relay;
mod reload;
mod socket;
mod store;
mod submission;
mod views;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::spawn_blocking,
};
use tonic::{Status, service::InterceptorLayer};
use tower::util::MapRequestLayer;

use self::{
    cluster::Settings,
    engine::{Engine, Handle},
    quota::Quota,
    relay::{InputCall, OutputCall, Rendezvous},
    socket::{SocketError, SocketFile},
    store::{Store, StoreError},
};
use crate::{
    files::{self, yaml::FileError},
    model::{Job, JobId, Target},
    rpc::{
        introspection_routes,
        pb::{agent_service_server, client_service_server},
        transport,
    },
    state_dir::{self, StateDir, StateDirError},
};

pub struct Config {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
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
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A master that has its store and its socket, and does not answer yet.
pub struct Server {
    master: Master,
    engine: Engine,
    listener: std::os::unix::net::UnixListener,
    _socket: SocketFile,
    _state_dir: StateDir,
}

/// What the services share.
#[derive(Clone)]
struct Master {
    engine: Handle,
    /// Queries have a connection of their own, so that they never hold up the engine.
    reader: Arc<Mutex<Store>>,
    streams: Arc<Quota>,
    outputs: Arc<Rendezvous<OutputCall>>,
    inputs: Arc<Rendezvous<InputCall>>,
}

type Sender<T> = mpsc::Sender<Result<T, Status>>;

impl Server {
    pub fn start(config: &Config) -> Result<Self, MasterError> {
        let queues = config.queue_file.as_deref().map(files::queues::load).transpose()?;
        let &Config { agent_timeout, gang_patience, keep_jobs, .. } = config;
        let settings =
            Settings { agent_timeout, gang_patience, queues: queues.unwrap_or_default().into() };
        let state_dir = StateDir::open(&config.state_dir, state_dir::MASTER)?;
        let (engine, handle) = Engine::new(Store::open(&state_dir.path)?, settings, keep_jobs)?;
        if config.reloads_on_hangup {
            let hangups = signal(SignalKind::hangup())?;
            tokio::spawn(reload::run(hangups, config.queue_file.clone(), handle.clone()));
        }
        let reader = Arc::new(Mutex::new(Store::open(&state_dir.path)?));
        let master = Master {
            engine: handle,
            reader,
            streams: Arc::default(),
            outputs: Arc::default(),
            inputs: Arc::default(),
        };
        let (listener, socket) = socket::listen(&config.socket)?;
        tracing::info!("master listening on {}", config.socket.display());
        Ok(Self { master, engine, listener, _socket: socket, _state_dir: state_dir })
    }

    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), MasterError> {
        const SERVICES: [&str; 2] =
            [client_service_server::SERVICE_NAME, agent_service_server::SERVICE_NAME];
        let routes = introspection_routes(&SERVICES)
            .await
            .add_service(client_service_server::ClientServiceServer::new(self.master.clone()))
            .add_service(agent_service_server::AgentServiceServer::new(self.master.clone()));
        let quota = Quota::default();
        let connections = transport::accept(UnixListener::from_std(self.listener)?, move |peer| {
            quota.take(peer.uid)
        });
        let serve = transport::server()
            .layer(MapRequestLayer::new(access::attach_rule))
            .layer(InterceptorLayer::new(access::enforce))
            .serve_with_incoming(routes, connections);
        let mut engine = spawn_blocking(move || self.engine.run());
        tokio::select! {
            failed = &mut engine => return Ok(failed.map_err(io::Error::from)??),
            served = serve => served.map_err(io::Error::other)?,
            () = stop => {}
        }
        self.master.engine.stop();
        Ok(engine.await.map_err(io::Error::from)??)
    }
}

impl Master {
    async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Status> {
        let reader = self.reader.clone();
        let answer = spawn_blocking(move || {
            query(&mut reader.lock().unwrap_or_else(PoisonError::into_inner))
        });
        Ok(answer.await.map_err(|error| Status::unavailable(error.to_string()))??)
    }

    async fn job(&self, id: JobId) -> Result<Job, Status> {
        self.read(move |store| store.job(id))
            .await?
            .ok_or_else(|| no_such(Target { job: id, index: None }))
    }
}

fn no_such(target: Target) -> Status {
    Status::not_found(format!("there is no {target}"))
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Full(_) => Self::resource_exhausted(error.to_string()),
            _ => Self::internal(error.to_string()),
        }
    }
}
