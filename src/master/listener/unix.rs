//! Connections to the Unix socket, whose callers the kernel identifies. A standby forwards each to
//! the leader, with a certificate that it makes for that caller.

use std::{io, os::fd::AsFd, pin::pin, sync::Arc, time::Duration};

use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
    time::{Instant, timeout},
};
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};

use crate::{
    master::{
        access::{Caller, Identity, LocalUser},
        certificate_authority::Authority,
        leader_state::{LeaderState, Role, Standby},
    },
    os::accounts,
    rpc::{
        CodedError, ErrorCode,
        caller_limits::CallerLimit,
        tls,
        transport::{self, Connection, Io},
    },
    sys,
};

const FORWARD_RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub async fn serve(
    socket: UnixListener,
    state: watch::Receiver<LeaderState>,
    user_connections: Arc<CallerLimit<u32>>,
) {
    let mut streams = pin!(transport::accepted(UnixListenerStream::new(socket)));
    while let Some(stream) = streams.next().await {
        tokio::spawn(on_connection(stream, state.clone(), user_connections.clone()));
    }
}

async fn on_connection(
    mut stream: UnixStream,
    mut state: watch::Receiver<LeaderState>,
    user_connections: Arc<CallerLimit<u32>>,
) {
    let user = match identify(&stream) {
        Ok(user) => user,
        Err(error) => return tracing::warn!("cannot identify a caller: {error}"),
    };
    let Some(permit) = user_connections.take(user.uid) else { return };
    let deadline = Instant::now() + transport::LEADER_WAIT_TIMEOUT;
    let refusal = loop {
        let LeaderState { role, authority } = state.borrow_and_update().clone();
        let standby = match role {
            Role::Standby(standby) => standby,
            Role::Leading(leader) => {
                let shutdown = async move {
                    state.changed().await.ok();
                    drop(permit);
                };
                let caller = Caller { identity: Identity::Local(user), addresses: None };
                let connection = Connection::new(Box::new(stream), caller, shutdown);
                leader.connections.send(Ok(connection)).ok();
                return;
            }
        };
        if let Standby::Following { leader_address: Some(address) } = &standby
            && let Some(authority) = authority
        {
            let connected = tokio::select! {
                connected = connect_as(&user, address, &authority) => connected,
                Ok(()) = state.changed() => continue,
            };
            match connected {
                Ok(mut leader) => {
                    tokio::select! {
                        _ = tokio::io::copy_bidirectional(&mut stream, &mut leader) => {}
                        _ = state.changed() => {}
                    }
                    return;
                }
                Err(error) if Instant::now() >= deadline => {
                    break forwarding_failure(&standby, &error);
                }
                Err(_) => {}
            }
        } else if matches!(standby, Standby::EtcdUnavailable(_)) || Instant::now() >= deadline {
            break standby.to_error();
        }
        if let Ok(Err(_master_has_stopped)) = timeout(FORWARD_RETRY_INTERVAL, state.changed()).await
        {
            return;
        }
    };
    let refusal = refusal.with_context("this master does not lead");
    transport::refuse(stream, refusal.into(), permit).await;
}

fn identify(stream: &UnixStream) -> io::Result<LocalUser> {
    let peer = stream.peer_cred()?;
    let groups = sys::peer_groups(stream.as_fd())?;
    let is_operator = [0, rustix::process::geteuid().as_raw()].contains(&peer.uid());
    Ok(LocalUser { name: None, uid: peer.uid(), gid: peer.gid(), groups, is_operator })
}

/// Connects to the leader on behalf of `user`.
async fn connect_as(user: &LocalUser, leader: &str, authority: &Authority) -> io::Result<Io> {
    let name = accounts::resolver().name_of(user.uid).await;
    let name = Some(name.map_err(|error| io::Error::other(format!("this host {error}")))?);
    let config = authority.forwarding_config(&LocalUser { name, ..user.clone() })?;
    tls::connect(leader, config, || ()).await
}

fn forwarding_failure(standby: &Standby, error: &io::Error) -> CodedError {
    let code = match CodedError::in_sources(error) {
        Some(CodedError { code: ErrorCode::EtcdUnavailable, .. }) => ErrorCode::EtcdUnavailable,
        _ => standby.to_error().code,
    };
    CodedError { code, message: format!("{standby}, which does not answer: {error}") }
}
