//! gRPC over Unix sockets, where the kernel says who is at the other end.

use std::{
    error::Error,
    io,
    os::fd::AsFd,
    path::PathBuf,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{UnixListener, UnixStream},
};
use tokio_stream::{Stream, StreamExt, wrappers::UnixListenerStream};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint, Server, server::Connected},
};

use super::Backoff;
use crate::sys;

/// How far a stream may run ahead of its reader.
const STREAM_WINDOW: u32 = 1 << 20;
/// The most that HTTP/2 allows, so that stalled streams do not stall their neighbours.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const MAX_FRAME: u32 = 1 << 18;

const ORIGIN: &str = "http://localhost";
const PING_AFTER: Duration = Duration::from_secs(5);
const PING_PATIENCE: Duration = Duration::from_secs(10);

pub type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// The credentials of the process that connected.
#[derive(Clone, Debug)]
pub struct Peer {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// Connects now, and again by itself whenever a call finds the connection broken.
/// With `server_uid`, refuses a socket that anyone else but root listens on.
pub async fn dial(socket: PathBuf, server_uid: Option<u32>) -> io::Result<Channel> {
    connect(Endpoint::from_static(ORIGIN), socket, server_uid).await
}

/// For clients, which have no heartbeats: a call fails if the server stops answering pings.
pub async fn dial_with_pings(socket: PathBuf) -> io::Result<Channel> {
    let endpoint = Endpoint::from_static(ORIGIN).http2_keep_alive_interval(PING_AFTER);
    connect(endpoint.keep_alive_timeout(PING_PATIENCE), socket, None).await
}

async fn connect(
    endpoint: Endpoint,
    socket: PathBuf,
    server_uid: Option<u32>,
) -> io::Result<Channel> {
    let connect = move |_| {
        let socket = socket.clone();
        async move {
            let stream = UnixStream::connect(socket).await?;
            let uid = stream.peer_cred()?.uid();
            if uid != 0 && server_uid.is_some_and(|expected| expected != uid) {
                let problem = format!("it runs as uid {uid}, which --master-user does not name");
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
            }
            Ok(TokioIo::new(stream))
        }
    };
    endpoint
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .connect_with_connector(tower::service_fn(connect))
        .await
        .map_err(|error| {
            let cause = root_cause(&error);
            let kind = cause.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind);
            io::Error::new(kind, cause.to_string())
        })
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}

/// Whether the same call may succeed later: the peer said so, or the connection broke.
pub fn is_transient(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Cancelled) || status.source().is_some()
}

/// What went wrong, without the layers that a transport error is wrapped in.
pub fn describe(status: &Status) -> String {
    status.source().map_or_else(|| status.message().to_owned(), |e| root_cause(e).to_string())
}

pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .max_concurrent_streams(1 << 16)
}

/// Connections whose requests carry a [`Peer`]. Each keeps what `admit` gave for it, and is closed
/// if that gave nothing. A failed `accept` never ends the server.
pub fn accept(
    listener: UnixListener,
    admit: impl Fn(&Peer) -> Option<Arc<()>>,
) -> impl Stream<Item = io::Result<Connection>> {
    let identify = |accepted: io::Result<UnixStream>| async {
        match accepted.and_then(Connection::new) {
            Ok(connection) => Some(connection),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                // Out of descriptors, most likely: trying again at once would spin.
                Backoff::default().pause().await;
                None
            }
        }
    };
    UnixListenerStream::new(listener).then(identify).filter_map(move |connection| {
        let connection: Connection = connection?;
        Some(Ok(Connection { _admission: Some(admit(&connection.peer)?), ..connection }))
    })
}

pub struct Connection {
    stream: UnixStream,
    peer: Peer,
    _admission: Option<Arc<()>>,
}

impl Connection {
    fn new(stream: UnixStream) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        let groups = sys::peer_groups(stream.as_fd())?;
        Ok(Self {
            stream,
            _admission: None,
            peer: Peer { uid: credentials.uid(), gid: credentials.gid(), groups },
        })
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
