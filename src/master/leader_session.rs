//! One term as leader: runs the engine, and the gRPC services in front of it.

use std::{
    io,
    sync::{Arc, Mutex},
};

use tokio::{
    sync::{mpsc, watch},
    task::spawn_blocking,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::service::InterceptorLayer;
use tower::util::MapRequestLayer;

use super::{
    access,
    certificate_authority::{Authority, AuthorityRecord},
    cluster::Settings,
    config::Config,
    engine::{Core, Engine},
    error::MasterError,
    leader_state::{LeaderHandle, LeaderState, Role},
    notifier::Notifier,
    queue_file::QueueFile,
    services::Master,
    store::Store,
};
use crate::rpc::{
    caller_limits::CallerLimit,
    introspection_routes,
    pb::{agent_service_server, client_service_server, identity_service_server},
    transport,
};

/// Callers without a certificate can reach the identity service, so its messages are kept small.
const MAX_IDENTITY_MESSAGE_BYTES: usize = 16 << 10;

/// A leader that has loaded the cluster's state, and does not answer yet.
pub struct LeaderSession {
    master: Master,
    engine: Engine,
}

impl LeaderSession {
    /// Loads the cluster's state from `store`. This blocks.
    pub fn begin(
        mut store: Store,
        config: &Config,
        queue_file: Arc<QueueFile>,
    ) -> Result<Self, MasterError> {
        let &Config {
            agent_timeout,
            gang_patience,
            idle_after,
            keep_jobs,
            certificate_lifetime,
            ..
        } = config;
        let snapshot = store.begin_epoch()?;
        let authority = match store.authority()? {
            _ if config.listen.is_none() => None,
            Some(record) => Some(record),
            None => {
                let record = AuthorityRecord::generate()?;
                store.set_authority(&record)?;
                Some(record)
            }
        };
        let reader = Arc::new(Mutex::new(Store::open(store.path())?));
        let settings = Settings {
            agent_timeout,
            gang_patience,
            idle_after,
            queues: queue_file.queues(),
            has_peers: config.etcd.is_some(),
            keep_environments: config.keep_environments.min(keep_jobs),
        };
        let (engine, handle) = Engine::new(store, snapshot, settings, keep_jobs);
        let master = Master {
            engine: handle,
            reader,
            streams: Arc::new(CallerLimit::per_user()),
            tunnels: Arc::default(),
            estimates: Arc::default(),
            authority: authority.map(Authority::new).transpose()?,
            certificate_lifetime,
            keep_jobs,
            trusts_agents: config.trusts_agents,
            queue_file,
            notify_hook: config.notify_hook.clone(),
        };
        Ok(Self { master, engine })
    }

    /// Publishes on `state` that this master leads, and serves until `stop` or until the store
    /// fails. The caller must then publish that it no longer leads, or exit.
    pub async fn serve(
        self,
        state: &watch::Sender<LeaderState>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), MasterError> {
        const SERVICES: [&str; 3] = [
            client_service_server::SERVICE_NAME,
            agent_service_server::SERVICE_NAME,
            identity_service_server::SERVICE_NAME,
        ];
        let Self { master, engine } = self;
        let identity = identity_service_server::IdentityServiceServer::new(master.clone());
        let routes = introspection_routes(&SERVICES)
            .await
            .add_service(client_service_server::ClientServiceServer::new(master.clone()))
            .add_service(agent_service_server::AgentServiceServer::new(master.clone()))
            .add_service(identity.max_decoding_message_size(MAX_IDENTITY_MESSAGE_BYTES));
        let (connections, incoming) = mpsc::unbounded_channel();
        let serve = transport::server()
            .layer(MapRequestLayer::new(access::attach_rule))
            .layer(InterceptorLayer::new(access::enforce))
            .serve_with_incoming(routes, UnboundedReceiverStream::new(incoming));
        let role = Role::Leading(LeaderHandle { master: master.clone(), connections });
        state.send_replace(LeaderState { role, authority: master.authority.clone() });
        // The queue file may have been reloaded since `begin`.
        let file = master.queue_file.clone();
        master.engine.post_work(move |core: &mut Core| core.cluster.set_queues(file.queues()));
        let notifier = master.notify_hook.as_ref().map(Notifier::start);
        let mut engine = spawn_blocking(move || engine.run(notifier.as_ref()));
        tokio::select! {
            failed = &mut engine => return Ok(failed.map_err(io::Error::from)??),
            served = serve => served.map_err(io::Error::other)?,
            () = stop => {}
        }
        master.engine.stop();
        Ok(engine.await.map_err(io::Error::from)??)
    }
}
