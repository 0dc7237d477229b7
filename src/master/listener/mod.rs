//! Accepts gRPC connections and identifies their callers. While this master leads, a connection
//! goes to its services. While it does not, a connection is forwarded, redirected or refused.

mod tcp;
mod unix;
mod vouched;

use std::sync::Arc;

use tokio::{
    net::{TcpListener, UnixListener},
    sync::watch,
};

use super::leader_state::LeaderState;
use crate::rpc::caller_limits::CallerLimit;

/// Never returns.
pub async fn run(
    socket: UnixListener,
    port: Option<TcpListener>,
    state: watch::Receiver<LeaderState>,
) {
    let user_connections = Arc::new(CallerLimit::per_user());
    let unix = unix::serve(socket, state.clone(), user_connections.clone());
    match port {
        Some(port) => {
            tokio::join!(unix, tcp::serve(port, state, user_connections));
        }
        None => unix.await,
    }
}

#[cfg(test)]
mod tests;
