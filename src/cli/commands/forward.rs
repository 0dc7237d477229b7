//! `berth forward`: listens on this host's loopback, and carries each connection to a port on a
//! task's host.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
    pin::pin,
    str::FromStr,
};

use anyhow::{Context, Result, anyhow, bail};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::spawn_blocking,
};
use tokio_stream::{
    StreamExt, StreamMap,
    wrappers::{ReceiverStream, TcpListenerStream},
};
use tonic::{Code, Status};

use super::wait;
use crate::{
    cli::{
        attach::{follow::ends, tunnel::Tunnel},
        client::{Client, EventFeed, MasterFlag, Waiting, failure},
        output::print::{print_line, say},
    },
    model::{Target, TaskId},
    os::{self, tcp_peer, tcp_relay},
    rpc::{
        pb::{self, event::Change},
        transport,
        tunnel::{TASK_ENDED, WRONG_TASK_STATE},
    },
};

const FORWARD: &str = "/berth.v1.TaskService/Forward";

#[derive(clap::Args)]
pub struct Args {
    /// A task, such as 42.3; a job stands for its first task
    task: Target,
    /// The port here, if it differs, and the port on the task's host. A LOCAL of 0 takes a free one
    #[arg(value_name = "[LOCAL:]PORT")]
    ports: Ports,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(Clone, Copy)]
struct Ports {
    local: u16,
    remote: u16,
}

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        match (local.parse(), remote.parse()) {
            (Ok(local), Ok(remote @ 1..)) => Ok(Self { local, remote }),
            _ => Err("expected a port such as 8888, or two such as 9000:8888"),
        }
    }
}

pub async fn run(Args { task, ports, master }: Args) -> Result<u8> {
    let client = master.connect().await?;
    let task = task.first_task();
    let opening = pb::ForwardRequest {
        port: ports.remote.into(),
        listener_port: ports.local.into(),
        listener_network: os::network_id()?,
        ..Default::default()
    };
    let forwarder = Forwarder { client, task, opening };
    let is_needed = match forwarder.check().await {
        Ok(()) => true,
        Err(status) if status.code() == Code::AlreadyExists => {
            print_line(format_args!(
                "localhost:{} needs no forwarding: task {task} runs on this host",
                ports.local
            ))?;
            forwarder.until_task_moves().await?
        }
        Err(status) => return Err(failure(status)),
    };
    if is_needed {
        forwarder.until_task_ends(ports).await?;
    }
    say(format_args!("berth: task {task} has ended"));
    Ok(0)
}

/// Takes the port on both addresses of `localhost`. Another user who listened on one of them would
/// get what a browser sends there, such as a notebook's token.
async fn listen(Ports { local, remote }: Ports) -> Result<(u16, Vec<TcpListener>)> {
    let explain = |error| {
        anyhow!(
            "cannot listen on port {local}: {error}\n  help: name another, as in `9000:{remote}`, or `0:{remote}` for any"
        )
    };
    let ipv4 = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.map_err(explain)?;
    let port = ipv4.local_addr()?.port();
    match TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await {
        Ok(ipv6) => Ok((port, vec![ipv4, ipv6])),
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(explain(error)),
        // This host has no IPv6.
        Err(_) => Ok((port, vec![ipv4])),
    }
}

#[derive(Clone)]
struct Forwarder {
    client: Client,
    task: TaskId,
    /// The first request of each call.
    opening: pb::ForwardRequest,
}

impl Forwarder {
    fn tunnel(&self) -> Tunnel {
        Tunnel::to_running_task(self.client.clone(), self.task, FORWARD)
    }

    fn target(&self) -> Target {
        Target { job: self.task.job, index: Some(self.task.index) }
    }

    /// Waits for an attempt on another host. Returns false if the task ends first.
    async fn until_task_moves(&self) -> Result<bool> {
        let mut events = EventFeed::of_job(self.client.clone(), self.task.job);
        loop {
            let event = events.next_of_job().await?;
            if ends(&event, self.target()) {
                return Ok(false);
            } else if let Some(Change::Task(task)) = event.change
                && task.index == self.task.index
                && task.state() == pb::TaskState::TaskRunning
                && self.runs_elsewhere().await?
            {
                return Ok(true);
            }
        }
    }

    async fn runs_elsewhere(&self) -> Result<bool> {
        let mut waiting = Waiting::new();
        while let Err(status) = self.check().await {
            match status.code() {
                Code::AlreadyExists | TASK_ENDED | WRONG_TASK_STATE => return Ok(false),
                _ if transport::is_transient(&status) => waiting.pause(status).await,
                _ => return Err(failure(status)),
            }
        }
        Ok(true)
    }

    /// Listens, and serves each connection.
    async fn until_task_ends(&self, ports: Ports) -> Result<()> {
        let (port, bound) = listen(ports).await?;
        let task = self.task;
        print_line(format_args!("localhost:{port} reaches port {} of task {task}", ports.remote))?;
        let listeners: StreamMap<_, _> =
            bound.into_iter().map(TcpListenerStream::new).enumerate().collect();
        let mut connections = pin!(transport::accepted(listeners.map(|(_, accepted)| accepted)));
        let mut end = pin!(wait::until_end(self.client.clone(), self.target()));
        loop {
            tokio::select! {
                Some(connection) = connections.next() => {
                    tokio::spawn(self.clone().serve(connection));
                }
                ended = &mut end => return ended.map(drop),
            }
        }
    }

    /// Whether a connection would be let through. The server need not listen yet.
    async fn check(&self) -> Result<(), Status> {
        let request = pb::ForwardRequest { dry_run: true, ..self.opening.clone() };
        self.tunnel().call::<pb::ForwardReply>(request).await?.message().await.map(drop)
    }

    async fn serve(self, connection: TcpStream) {
        let forwarded = async {
            require_own_user(&connection).await?;
            self.relay(connection).await
        };
        match forwarded.await {
            // A browser resets connections all the time.
            Err(error) if error.is::<io::Error>() => {}
            Err(error) => say(format_args!("berth: {error}")),
            Ok(()) => {}
        }
    }

    async fn relay(&self, connection: TcpStream) -> Result<()> {
        let (mut reader, mut writer) = tcp_relay::split(connection)?;
        let (requests, rest) = mpsc::channel(1);
        let call = self.tunnel().call_streaming(self.opening.clone(), ReceiverStream::new(rest));
        let mut replies = call.await.map_err(failure)?;
        let send = async {
            loop {
                let data = reader.read().await?;
                let last = data.is_empty();
                requests.send(pb::ForwardRequest { data, last, ..Default::default() }).await.ok();
                if last {
                    // The call goes on until the executor has passed everything on.
                    return std::future::pending().await;
                }
            }
        };
        let receive = async {
            while let Some(pb::ForwardReply { data, last }) =
                replies.message().await.map_err(failure)?
                && writer.write(&data, last).await
            {}
            Ok(())
        };
        tokio::select! {
            result = send => result,
            result = receive => result,
        }
    }
}

/// Every user of this host can connect to its loopback, and would reach the task as its owner.
async fn require_own_user(connection: &TcpStream) -> Result<()> {
    let own = connection.local_addr()?;
    let peer = connection.peer_addr()?;
    let uid = spawn_blocking(move || tcp_peer::uid(own, peer)).await?;
    let uid = uid.context("refused a connection that was closed before its user was known")?;
    if uid != 0 && uid != nix::unistd::geteuid().as_raw() {
        bail!("refused a connection from uid {uid}; only you and root may use this port");
    }
    Ok(())
}
