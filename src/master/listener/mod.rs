//! Where connections come in. They go on to this master's services while it leads, and are sent on
//! or turned away while it does not.

mod local;
mod remote;
pub mod socket;

use std::{io, sync::Arc};

use tokio::{
    net::{TcpListener, UnixListener},
    sync::{mpsc, watch},
};
use tokio_stream::{
    StreamExt,
    wrappers::{TcpListenerStream, UnixListenerStream},
};

use super::{access::Caller, authority::Authority, quota::Quota, services::Master};
use crate::rpc::{
    NO_ETCD, STANDS_BY_FOR,
    transport::{self, Connection},
};

/// What this master is at the moment. Every connection ends when that changes.
#[derive(Clone)]
pub struct LeaderState {
    pub role: Role,
    pub authority: Option<Arc<Authority>>,
}

#[derive(Clone)]
pub enum Role {
    Leading(LeaderHandle),
    Standby(Standby),
}

#[derive(Clone, PartialEq)]
pub enum Standby {
    Electing,
    /// With the leader's address, if it listens.
    Following(Option<String>),
    CutOff(String),
}

#[derive(Clone)]
pub struct LeaderHandle {
    pub(super) master: Master,
    pub connections: mpsc::UnboundedSender<io::Result<Connection<Caller>>>,
}

impl std::fmt::Display for Standby {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Electing => write!(f, "no master leads yet"),
            Self::Following(Some(leader)) => write!(f, "{STANDS_BY_FOR}{leader}"),
            Self::Following(None) => write!(f, "it stands by for a master that has no --listen"),
            Self::CutOff(why) => write!(f, "{NO_ETCD}: {why}"),
        }
    }
}

#[derive(Clone)]
struct Front {
    post: watch::Receiver<LeaderState>,
    users: Arc<Quota<u32>>,
    strangers: Arc<remote::Strangers>,
}

/// Never ends.
pub async fn run(
    socket: UnixListener,
    port: Option<TcpListener>,
    post: watch::Receiver<LeaderState>,
) {
    let front = Front { post, users: Arc::new(Quota::per_user()), strangers: Arc::default() };
    let local = async {
        let mut streams = Box::pin(transport::accepted(UnixListenerStream::new(socket)));
        while let Some(stream) = streams.next().await {
            tokio::spawn(front.clone().receive_local(stream));
        }
    };
    let remote = async {
        let Some(port) = port else { return };
        let mut streams = Box::pin(transport::accepted(TcpListenerStream::new(port)));
        while let Some(stream) = streams.next().await {
            tokio::spawn(front.clone().receive_remote(stream));
        }
    };
    tokio::join!(local, remote);
}

impl Front {
    /// From now on, `until_change` waits for the next.
    fn current(&mut self) -> LeaderState {
        self.post.borrow_and_update().clone()
    }

    async fn until_change(&mut self) {
        self.post.changed().await.ok();
    }
}
