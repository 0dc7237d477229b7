//! A connection to the socket. A standby carries it to the leader, and vouches for its user there.

use std::{io, os::fd::AsFd, time::Duration};

use tokio::{
    net::UnixStream,
    time::{Instant, timeout_at},
};
use tonic::{
    Request, Status,
    service::{InterceptorLayer, Routes},
};

use super::{Front, LeaderState, Role, Standby};
use crate::{
    master::access::{Caller, Identity, LocalUser},
    os::accounts,
    rpc::{
        tls,
        transport::{self, Connection, Io},
    },
    sys,
};

/// How long a caller is kept waiting for a leader. Its pings would give up soon after.
const LEADER_PATIENCE: Duration = Duration::from_secs(12);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// For the caller to hear why it is turned away.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

impl Front {
    pub(super) async fn receive_local(mut self, mut stream: UnixStream) -> Option<()> {
        let user = identify(&stream)
            .inspect_err(|e| tracing::warn!("cannot identify a caller: {e}"))
            .ok()?;
        let (share, deadline) = (self.users.take(user.uid)?, Instant::now() + LEADER_PATIENCE);
        let why = loop {
            let LeaderState { role, authority } = self.current();
            let standby = match role {
                Role::Standby(standby) => standby,
                Role::Leading(door) => {
                    let end = async move {
                        self.until_change().await;
                        drop(share);
                    };
                    let caller = Caller { identity: Identity::Local(user), addresses: None };
                    return door
                        .connections
                        .send(Ok(Connection::new(Box::new(stream), caller, end)))
                        .ok();
                }
            };
            if let (Standby::Following(Some(leader)), Some(authority)) = (&standby, authority) {
                let carry = async {
                    let uid = user.uid;
                    let name =
                        Some(tokio::task::spawn_blocking(move || accounts::name_of(uid)).await?);
                    let config = authority.vouch_for(&LocalUser { name, ..user.clone() })?;
                    tls::connect(leader, config, || ()).await
                };
                let carried: Option<io::Result<Io>> = tokio::select! {
                    carried = carry => Some(carried),
                    () = self.until_change() => None,
                };
                match carried {
                    Some(Ok(mut onward)) => {
                        return tokio::select! {
                            _ = tokio::io::copy_bidirectional(&mut stream, &mut onward) => None,
                            () = self.until_change() => None,
                        };
                    }
                    Some(Err(error)) if Instant::now() >= deadline => {
                        break format!("{standby}, which does not answer: {error}");
                    }
                    _ => {}
                }
            } else if matches!(standby, Standby::CutOff(_)) || Instant::now() >= deadline {
                break standby.to_string();
            }
            timeout_at(Instant::now() + RETRY_PAUSE, self.until_change()).await.ok();
        };
        turn_away(stream, format!("this master does not lead: {why}")).await;
        None
    }
}

fn identify(stream: &UnixStream) -> io::Result<LocalUser> {
    let (peer, groups) = (stream.peer_cred()?, sys::peer_groups(stream.as_fd())?);
    let is_operator = [0, rustix::process::geteuid().as_raw()].contains(&peer.uid());
    Ok(LocalUser { name: None, uid: peer.uid(), gid: peer.gid(), groups, is_operator })
}

async fn turn_away(stream: UnixStream, why: String) {
    let connection = Connection::new(Box::new(stream), (), tokio::time::sleep(REFUSAL_TIME));
    let refuse = move |_: Request<()>| Err(Status::unavailable(why.clone()));
    let server = transport::server().layer(InterceptorLayer::new(refuse));
    let served = server
        .serve_with_incoming(Routes::default(), tokio_stream::once(io::Result::Ok(connection)));
    served.await.ok();
}
