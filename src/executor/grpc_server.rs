//! Serves both of the executor's gRPC services on its socket.

use std::io;

use tokio::net::UnixListener;
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};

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
pub async fn spawn(
    listener: std::os::unix::net::UnixListener,
    for_agent: ExecutorHandlers,
    for_clients: TaskHandlers,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = UnixListenerStream::new(UnixListener::from_std(listener)?);
    let connections = transport::accepted(listener).map(io::Result::Ok);
    let routes = introspection_routes(&SERVICES)
        .await
        .add_service(ExecutorServiceServer::new(for_agent))
        .add_service(TaskServiceServer::new(for_clients));
    tokio::spawn(transport::server().serve_with_incoming(routes, connections));
    Ok(())
}
