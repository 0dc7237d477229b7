//! `berth forward`: connects to a port on this host's loopback, and carries the connection's bytes.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsFd,
};

use tokio::{
    io::Interest,
    net::{TcpSocket, TcpStream},
    sync::{Semaphore, mpsc},
};
use tonic::{Status, Streaming};

use super::exec_process::{Init, not_running};
use crate::{
    containerizer::{Channel, Order},
    os::{self, tcp_relay},
    rpc::pb,
    sys,
};

const MAX_CONNECTIONS: usize = 256;

type Client = mpsc::Sender<Result<pb::ForwardReply, Status>>;

pub struct PortForwards {
    /// One for each connection that may still be made.
    permits: Semaphore,
}

impl PortForwards {
    pub fn new() -> Self {
        Self { permits: Semaphore::new(MAX_CONNECTIONS) }
    }

    pub async fn serve(
        &self,
        init: &Init,
        mut requests: Streaming<pb::ForwardRequest>,
        client: &Client,
    ) -> Result<(), Status> {
        let first = requests.message().await?.unwrap_or_default();
        let port = u16::try_from(first.port).ok().filter(|&port| port > 0);
        let port = port.ok_or_else(|| Status::invalid_argument("a port is from 1 to 65535"))?;
        if first.listener_port == first.port && first.listener_network == os::network_id()? {
            return Err(Status::already_exists(format!(
                "the task runs on this host, so port {port} would be forwarded to itself\n  \
                 help: end `berth forward`, and use that port directly"
            )));
        }
        if first.dry_run {
            return Ok(());
        }
        let _permit = self.permits.try_acquire().map_err(|_| {
            let problem = format!("the task has {MAX_CONNECTIONS} forwarded connections already");
            Status::resource_exhausted(problem)
        })?;
        let connection = connect(init, port).await.map_err(|error| {
            Status::failed_precondition(format!(
                "cannot connect to port {port} on the task's host: {error}\n  \
                 help: see that the server has started, and listens on localhost or on all addresses"
            ))
        })?;
        let (mut reader, mut writer) = tcp_relay::split(connection)?;
        let receive = async {
            loop {
                let request = requests.message().await?;
                let request = request.ok_or_else(|| Status::unavailable("the client has left"))?;
                writer.write(&request.data, request.last).await;
                if request.last {
                    return Ok(());
                }
            }
        };
        let send = async {
            loop {
                let data = reader.read().await.map_err(|error| {
                    Status::data_loss(format!("the connection to port {port} broke: {error}"))
                })?;
                let last = data.is_empty();
                client.send(Ok(pb::ForwardReply { data, last })).await.ok();
                if last {
                    return Ok::<(), Status>(());
                }
            }
        };
        tokio::try_join!(receive, send).map(drop)
    }
}

/// A server that listens on `localhost` may have taken either address.
async fn connect(init: &Init, port: u16) -> io::Result<TcpStream> {
    match connect_to(init, Ipv4Addr::LOCALHOST.into(), port).await {
        Err(error) => connect_to(init, Ipv6Addr::LOCALHOST.into(), port).await.map_err(|_| error),
        connected => connected,
    }
}

/// Init makes the socket. To the server and to a firewall, the connection is then the task's, with
/// its user and its cgroup, and never root's.
async fn connect_to(init: &Init, address: IpAddr, port: u16) -> io::Result<TcpStream> {
    let (ours, theirs) = Channel::pair()?;
    let order = Order::OpenSocket { is_ipv6: address.is_ipv6() };
    init.get().ok_or_else(not_running)?.send(&order, Some(theirs.as_fd()))?;
    drop(theirs);
    let reply =
        sys::async_fd(&ours)?.async_io(Interest::READABLE, |_| ours.receive::<()>()).await?;
    let socket = reply.and_then(|((), socket)| socket);
    let socket = socket.ok_or_else(|| io::Error::other("the task cannot make a socket"))?;
    TcpSocket::from_std_stream(socket.into()).connect((address, port).into()).await
}
