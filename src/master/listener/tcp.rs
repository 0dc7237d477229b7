//! Connections to the TCP port, whose callers a TLS client certificate identifies. A standby tells
//! each caller where the leader is.
//!
//! Anyone can connect, so a connection is limited in time, in bytes and in number until it has
//! shown a valid certificate.

use std::{
    io,
    net::IpAddr,
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tokio_stream::{StreamExt, wrappers::TcpListenerStream};

use super::vouched;
use crate::{
    master::{
        access::{Caller, Identity},
        certificate_authority::{Authority, CertificateSubject},
        leader_state::{LeaderHandle, LeaderState, Role, Standby},
    },
    rpc::{
        TlsStream,
        caller_limits::CallerLimit,
        standby_notice, tls,
        transport::{self, Connection, Io},
    },
};

const MAX_UNAUTHENTICATED: usize = 1024;
const MAX_UNAUTHENTICATED_PER_ADDRESS: usize = 64;
/// Long enough for a handshake and a call to `Join`. Callers give up on a handshake sooner.
const UNAUTHENTICATED_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_UNAUTHENTICATED_BYTES: u64 = 64 << 10;

/// Anyone can cause a refusal, so they must not be able to flood the log.
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(1);

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE_RECORD: u8 = 0x16;
const PLAINTEXT_RESPONSE: &str = "HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n\
                                  This is a Berth master, and it speaks only TLS on this port.\n";
const PLAINTEXT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// What all connections to the port share.
struct Limits {
    unauthenticated: CallerLimit<()>,
    unauthenticated_by_address: CallerLimit<IpAddr>,
    user_connections: Arc<CallerLimit<u32>>,
    next_refusal_log: Mutex<Instant>,
}

impl Limits {
    fn may_log_refusal(&self) -> bool {
        let mut next = self.next_refusal_log.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        if now < *next {
            return false;
        }
        *next = now + REFUSAL_LOG_INTERVAL;
        true
    }
}

pub async fn serve(
    port: TcpListener,
    state: watch::Receiver<LeaderState>,
    user_connections: Arc<CallerLimit<u32>>,
) {
    let limits = Arc::new(Limits {
        unauthenticated: CallerLimit::new(MAX_UNAUTHENTICATED),
        unauthenticated_by_address: CallerLimit::new(MAX_UNAUTHENTICATED_PER_ADDRESS),
        user_connections,
        next_refusal_log: Mutex::new(Instant::now()),
    });
    let mut streams = pin!(transport::accepted(TcpListenerStream::new(port)));
    while let Some(stream) = streams.next().await {
        tokio::spawn(on_connection(stream, state.clone(), limits.clone()));
    }
}

async fn on_connection(
    stream: TcpStream,
    state: watch::Receiver<LeaderState>,
    limits: Arc<Limits>,
) {
    let Ok(peer) = stream.peer_addr() else { return };
    let deadline = Instant::now() + UNAUTHENTICATED_TIMEOUT;
    let admitted = timeout_at(deadline, admit(stream, state, &limits, deadline)).await;
    if let Err(error) = admitted.map_err(io::Error::from).flatten()
        && error.kind() != io::ErrorKind::UnexpectedEof
        && limits.may_log_refusal()
    {
        tracing::warn!("refused a connection from {peer}: {error}");
    }
}

async fn admit(
    stream: TcpStream,
    mut state: watch::Receiver<LeaderState>,
    limits: &Limits,
    deadline: Instant,
) -> io::Result<()> {
    let peer_ip = stream.peer_addr()?.ip().to_canonical();
    let own_ip = stream.local_addr()?.ip().to_canonical();
    let unauthenticated_permits =
        limits.unauthenticated.take(()).zip(limits.unauthenticated_by_address.take(peer_ip));
    if unauthenticated_permits.is_none() {
        return Err(io::Error::other("too many have no certificate yet"));
    }
    set_socket_options(&stream)?;
    let mut first_byte = [0];
    if stream.peek(&mut first_byte).await? == 0 {
        return Ok(());
    } else if first_byte != [TLS_HANDSHAKE_RECORD] {
        answer_plaintext(stream).await?;
        return Err(io::Error::other("it sent plain text, and this port takes only TLS"));
    }

    let LeaderState { role, authority } = state.borrow_and_update().clone();
    let Some(authority) = authority else { return Ok(()) };
    let leader = match role {
        Role::Leading(leader) => leader,
        Role::Standby(standby) => {
            // A failure is normal: a caller that has found the leader hangs up on the standbys.
            send_standby_notice(stream, &authority, &standby).await.ok();
            return Ok(());
        }
    };

    let mut stream = authority.leader_acceptor.accept(stream).await?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first());
    let (identity, revocation) = match certificate.and_then(CertificateSubject::of) {
        Some(CertificateSubject::Key(key)) => {
            leader.master.engine.identify(key).await.map_err(io::Error::other)?
        }
        Some(CertificateSubject::Forwarded(user)) => (Identity::Local(user), None),
        None => (Identity::Anonymous, None),
    };
    let identity = if stream.get_ref().1.alpn_protocol() == Some(tls::VOUCH_PROTOCOL) {
        // The connection keeps the agent's `revocation`, and so ends when the agent is removed.
        match vouched::identify(&mut stream, identity, leader.master.trusts_agents).await? {
            Some(user) => user,
            None => return Ok(()),
        }
    } else {
        identity.checked_against_accounts().await?
    };
    let addresses = if peer_ip.is_loopback() { None } else { Some([peer_ip, own_ip]) };
    let caller = Caller { identity, addresses };
    let stream = TlsStream(stream);

    if matches!(
        caller.identity,
        Identity::Local(_) | Identity::Certified { .. } | Identity::Vouched(_)
    ) {
        let user_permit = match caller.identity.uid() {
            Some(uid) => {
                Some(limits.user_connections.take(uid).ok_or(io::ErrorKind::QuotaExceeded)?)
            }
            None => None,
        };
        let shutdown = until_revoked(revocation);
        hand_to_services(&leader, state, Box::new(stream), caller, shutdown, user_permit);
    } else {
        let (reader, writer) = tokio::io::split(stream);
        let limited = Box::new(tokio::io::join(reader.take(MAX_UNAUTHENTICATED_BYTES), writer));
        let shutdown = sleep_until(deadline);
        hand_to_services(&leader, state, limited, caller, shutdown, unauthenticated_permits);
    }
    Ok(())
}

/// TCP keepalive closes the connection of a peer whose host has vanished within two minutes. That
/// also frees any task whose output the peer was holding back.
fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    use rustix::net::sockopt;
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(30))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(10))?;
    Ok(sockopt::set_tcp_user_timeout(stream, 90_000)?)
}

/// Explains the port to someone who has pointed a browser or curl at it.
async fn answer_plaintext(mut stream: TcpStream) -> io::Result<()> {
    stream.write_all(PLAINTEXT_RESPONSE.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with bytes unread would reset the connection, and lose the response.
    let mut request = stream.take(MAX_UNAUTHENTICATED_BYTES);
    let mut sink = tokio::io::sink();
    timeout(PLAINTEXT_DRAIN_TIMEOUT, tokio::io::copy(&mut request, &mut sink)).await.ok();
    Ok(())
}

async fn send_standby_notice(
    stream: TcpStream,
    authority: &Authority,
    standby: &Standby,
) -> io::Result<()> {
    let mut stream = authority.standby_acceptor.accept(stream).await?;
    let protocol = stream.get_ref().1.alpn_protocol().unwrap_or_default();
    let notice = standby_notice::encode(protocol, &standby.to_error());
    stream.write_all(&notice).await?;
    stream.shutdown().await
}

/// The engine closes `revocation` when it revokes the certificate. Without one, this never returns.
async fn until_revoked(revocation: Option<watch::Receiver<()>>) {
    match revocation {
        Some(mut revocation) => drop(revocation.changed().await),
        None => std::future::pending().await,
    }
}

/// The connection lasts, and holds `permits`, until `shutdown` completes or `state` changes.
fn hand_to_services(
    leader: &LeaderHandle,
    mut state: watch::Receiver<LeaderState>,
    io: Io,
    caller: Caller,
    shutdown: impl Future<Output = ()> + Send + 'static,
    permits: impl Send + 'static,
) {
    let shutdown = async move {
        tokio::select! {
            () = shutdown => {}
            _ = state.changed() => {}
        }
        drop(permits);
    };
    leader.connections.send(Ok(Connection::new(io, caller, shutdown))).ok();
}
