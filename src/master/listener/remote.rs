//! A connection to the TCP port: TLS, who it is, and what strangers may cost.

use std::{
    io,
    net::IpAddr,
    sync::atomic::{AtomicI64, Ordering},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep_until, timeout_at},
};

use super::{Front, LeaderHandle, LeaderState, Role};
use crate::{
    master::{
        access::{Caller, Identity},
        authority::Bearer,
        quota::Quota,
    },
    model::Time,
    rpc::transport::{Connection, Io},
};

/// A connection counts as a stranger's until it has shown a certificate that is in force.
const MOST_STRANGERS: usize = 1024;
const MOST_STRANGERS_AT_ADDRESS: usize = 64;
const STRANGER_TIME: Duration = Duration::from_secs(10);
const STRANGER_BYTES: u64 = 64 << 10;

const TLS_HANDSHAKE: u8 = 0x16;
const TLS_ONLY: &str = "HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n\
                        This is a Berth master, and it speaks only TLS on this port.\n";

pub(super) struct Strangers {
    all: Quota<()>,
    by_address: Quota<IpAddr>,
    /// Anyone can cause a refusal, so one a second is logged.
    last_logged: AtomicI64,
}

impl Default for Strangers {
    fn default() -> Self {
        let (all, by_address) = (Quota::new(MOST_STRANGERS), Quota::new(MOST_STRANGERS_AT_ADDRESS));
        Self { all, by_address, last_logged: AtomicI64::new(0) }
    }
}

impl Front {
    pub(super) async fn receive_remote(self, stream: TcpStream) {
        let (strangers, from) = (self.strangers.clone(), stream.peer_addr());
        let deadline = Instant::now() + STRANGER_TIME;
        let admitted = timeout_at(deadline, self.admit(stream, deadline)).await.map_err(Into::into);
        let second = Time::now().0 / 1000;
        if let (Err(error), Ok(from)) = (admitted.flatten(), from)
            && error.kind() != io::ErrorKind::UnexpectedEof
            && strangers.last_logged.swap(second, Ordering::Relaxed) != second
        {
            tracing::warn!("refused a connection from {from}: {error}");
        }
    }

    async fn admit(mut self, mut stream: TcpStream, deadline: Instant) -> io::Result<()> {
        let addresses =
            [stream.peer_addr()?, stream.local_addr()?].map(|end| end.ip().to_canonical());
        let shares = self.strangers.all.take(()).zip(self.strangers.by_address.take(addresses[0]));
        let shares = shares.ok_or_else(|| io::Error::other("too many have no certificate yet"))?;
        prepare(&stream)?;
        let mut first = [0];
        if stream.peek(&mut first).await? == 0 {
            return Ok(());
        } else if first != [TLS_HANDSHAKE] {
            stream.write_all(TLS_ONLY.as_bytes()).await?;
            stream.shutdown().await?;
            // Closing with bytes unread would reset the connection, and lose the answer.
            let mut rest = stream.take(STRANGER_BYTES);
            tokio::time::timeout(
                Duration::from_secs(1),
                tokio::io::copy(&mut rest, &mut tokio::io::sink()),
            )
            .await
            .ok();
            return Err(io::Error::other("it sent plain text, and this port takes only TLS"));
        }
        let LeaderState { role, authority: Some(authority) } = self.current() else {
            return Ok(());
        };
        let door = match role {
            Role::Leading(door) => door,
            Role::Standby(standby) => {
                // A caller that has found the leader hangs up on the others.
                if let Ok(mut stream) = authority.standby.accept(stream).await {
                    stream
                        .write_all(standby.to_string().as_bytes())
                        .await
                        .and(stream.shutdown().await)
                        .ok();
                }
                return Ok(());
            }
        };
        let stream = authority.leader.accept(stream).await?;
        let bearer =
            stream.get_ref().1.peer_certificates().and_then(|chain| Bearer::of(chain.first()?));
        let (identity, mut standing) = match bearer {
            Some(Bearer::Key(key)) => {
                door.master.engine.identify(key).await.map_err(io::Error::other)?
            }
            Some(Bearer::Forwarded(user)) => (Identity::Local(user), None),
            None => (Identity::Stranger, None),
        };
        let identity = identity.checked_against_accounts().await?;
        let caller =
            Caller { identity, addresses: Some(addresses).filter(|[from, _]| !from.is_loopback()) };
        if !matches!(caller.identity, Identity::Local(_) | Identity::Certified { .. }) {
            let (reader, writer) = tokio::io::split(stream);
            let io = Box::new(tokio::io::join(reader.take(STRANGER_BYTES), writer));
            return self.hand_over(&door, io, caller, sleep_until(deadline), shares);
        }
        let share = caller
            .identity
            .uid()
            .map(|uid| self.users.take(uid).ok_or(io::ErrorKind::QuotaExceeded));
        let revoked = async move {
            match &mut standing {
                Some(standing) => drop(standing.changed().await),
                None => std::future::pending().await,
            }
        };
        self.hand_over(&door, Box::new(stream), caller, revoked, share.transpose()?)
    }

    /// The connection lasts until `end` or the end of the term, and keeps `shares` so long.
    fn hand_over(
        mut self,
        door: &LeaderHandle,
        io: Io,
        caller: Caller,
        end: impl Future<Output = ()> + Send + 'static,
        shares: impl Send + 'static,
    ) -> io::Result<()> {
        let end = async move {
            tokio::select! {
                () = end => {}
                () = self.until_change() => {}
            }
            drop(shares);
        };
        door.connections.send(Ok(Connection::new(io, caller, end))).ok();
        Ok(())
    }
}

/// A peer whose host has vanished is given up within two minutes, with the output that it held back.
fn prepare(stream: &TcpStream) -> io::Result<()> {
    use rustix::net::sockopt;
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(30))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(10))?;
    Ok(sockopt::set_tcp_user_timeout(stream, 90_000)?)
}
