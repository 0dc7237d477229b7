//! Serves both of the executor's gRPC services on its socket.

use std::{io, sync::Arc};

use tokio::{net::UnixListener, sync::OnceCell};
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{body::Body, codegen::http::Request};
use tower::{ServiceExt, service_fn};

use super::{executor_service::ExecutorHandlers, task_service::TaskHandlers};
use crate::rpc::{
    introspection_routes,
    pb::{
        executor_service_server::{self, ExecutorServiceServer},
        task_service_server::{self, TaskServiceServer},
    },
    transport,
};

const SERVICES: [&str; 2] =
    [executor_service_server::SERVICE_NAME, task_service_server::SERVICE_NAME];

/// Serves in the background for as long as the executor lives.
pub fn spawn(
    listener: std::os::unix::net::UnixListener,
    for_agent: ExecutorHandlers,
    for_clients: TaskHandlers,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = UnixListenerStream::new(UnixListener::from_std(listener)?);
    let connections = transport::accepted(listener).map(io::Result::Ok);
    let for_agent = ExecutorServiceServer::new(for_agent);
    let for_clients = TaskServiceServer::new(for_clients);
    let introspection = Arc::new(OnceCell::new());
    // Requests are routed by hand, because building a router would slow each launch.
    let routes = service_fn(move |request: Request<Body>| {
        let (for_agent, for_clients) = (for_agent.clone(), for_clients.clone());
        let introspection = introspection.clone();
        async move {
            match request.uri().path().split('/').nth(1) {
                Some(executor_service_server::SERVICE_NAME) => for_agent.oneshot(request).await,
                Some(task_service_server::SERVICE_NAME) => for_clients.oneshot(request).await,
                _ => {
                    let routes =
                        introspection.get_or_init(|| introspection_routes(&SERVICES)).await;
                    routes.clone().oneshot(request).await
                }
            }
        }
    });
    tokio::spawn(transport::server().serve_with_incoming(routes, connections));
    Ok(())
}
