//! gRPC over any stream of bytes: its settings, its connections, and what its errors mean.

use std::{
    error::Error,
    io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::UnixStream,
};
use tokio_stream::{Stream, StreamExt};
use tonic::{
    Code, Request, Status,
    service::{InterceptorLayer, Routes},
    transport::{Channel, Endpoint, Server, server::Connected},
};

use super::{Backoff, CodedError};

/// How many bytes a stream's sender may be ahead of its reader.
const STREAM_WINDOW: u32 = 1 << 20;
/// The most that HTTP/2 allows, so that a stalled stream does not stall its whole connection.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const MAX_FRAME: u32 = 1 << 18;

const PING_INTERVAL: Duration = Duration::from_secs(5);
/// With [`PING_INTERVAL`], a caller gives up on a frozen master within 15 seconds.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a caller on a socket is kept waiting for a leader. It must be less than those 15 seconds.
pub const LEADER_WAIT_TIMEOUT: Duration = Duration::from_secs(12);
/// How long a refused connection stays open, for the caller to make a call and read the error.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// The responses of a streaming call.
pub type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
/// A stream of bytes that gRPC can run over: a Unix socket, TCP or TLS.
pub type Io = Box<dyn Duplex>;

/// A client's HTTP/2 settings. The URL is a placeholder, since [`connect`] supplies the stream.
pub fn endpoint() -> Endpoint {
    Endpoint::from_static("http://localhost")
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
}

/// The same as [`endpoint`], and a call fails if the server stops answering pings.
pub fn endpoint_with_pings() -> Endpoint {
    endpoint().http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT)
}

/// Connects with `open`. The channel calls it again whenever a call finds the connection broken.
pub async fn connect<F>(
    endpoint: Endpoint,
    open: impl Fn() -> F + Send + 'static,
) -> io::Result<Channel>
where
    F: Future<Output = io::Result<Io>> + Send + 'static,
{
    let connector = tower::service_fn(move |_| {
        let opening = open();
        async { opening.await.map(TokioIo::new) }
    });
    endpoint.connect_with_connector(connector).await.map_err(|error| {
        if let Some(coded) = CodedError::in_sources(&error) {
            return coded.clone().into();
        }
        let cause = root_cause(&error);
        let kind = cause.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind);
        io::Error::new(kind, cause.to_string())
    })
}

/// Connects to a Unix socket.
pub async fn dial(socket: PathBuf) -> io::Result<Channel> {
    connect(endpoint(), move || {
        let socket = socket.clone();
        async { Ok(Box::new(UnixStream::connect(socket).await?) as Io) }
    })
    .await
}

/// Shuts a connection down when dropped. Dropping a call is not enough: one whose requests the peer
/// does not read stays open, and keeps its connection open too.
#[derive(Default)]
pub struct ShutdownGuard(Arc<OnceLock<OwnedFd>>);

impl ShutdownGuard {
    /// Like [`dial`], for a connection that ends with this guard.
    pub async fn dial(socket: PathBuf) -> io::Result<(Channel, Self)> {
        let guard = Self::default();
        let guarded = guard.0.clone();
        let open = move || {
            let socket = socket.clone();
            let guarded = guarded.clone();
            async move {
                let stream = UnixStream::connect(socket).await?;
                guarded.set(stream.as_fd().try_clone_to_owned()?).ok();
                Ok(Box::new(stream) as Io)
            }
        };
        Ok((connect(endpoint(), open).await?, guard))
    }
}

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        if let Some(socket) = self.0.get() {
            // This fails only if the peer has closed it already.
            rustix::net::shutdown(socket, rustix::net::Shutdown::Both).ok();
        }
    }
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
    match status.source() {
        Some(transport_error) => root_cause(transport_error).to_string(),
        None => status.message().to_owned(),
    }
}

pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .max_concurrent_streams(1 << 16)
}

/// Fails every call on the connection with `status`, and holds `permit` until it has closed.
pub async fn refuse(stream: UnixStream, status: Status, permit: Arc<()>) {
    let shutdown = async move {
        tokio::time::sleep(REFUSAL_TIMEOUT).await;
        drop(permit);
    };
    let connection = Connection::new(Box::new(stream), (), shutdown);
    let fail = move |_: Request<()>| Err(status.clone());
    let incoming = tokio_stream::once(io::Result::Ok(connection));
    let server = server().layer(InterceptorLayer::new(fail));
    server.serve_with_incoming(Routes::default(), incoming).await.ok();
}

/// Yields a listener's connections. A failed `accept` is only logged, and never ends a server.
pub fn accepted<T>(listener: impl Stream<Item = io::Result<T>>) -> impl Stream<Item = T> {
    let pause_on_error = |accepted: io::Result<T>| async {
        if let Err(error) = &accepted {
            tracing::warn!("cannot accept a connection: {error}");
            // The usual cause is a lack of file descriptors, and trying again at once would spin.
            Backoff::default().pause().await;
        }
        accepted.ok()
    };
    listener.then(pause_on_error).filter_map(|accepted| accepted)
}

/// A server's end of a connection. Each of its requests has `info` among its extensions.
pub struct Connection<I> {
    io: Io,
    info: I,
    /// `None` once it has completed.
    shutdown: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl<I> Connection<I> {
    /// All I/O fails once `shutdown` completes. Whatever `shutdown` owns, such as a place in a
    /// quota, is held until then or until the connection is dropped.
    pub fn new(io: Io, info: I, shutdown: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { io, info, shutdown: Some(Box::pin(shutdown)) }
    }

    fn io_unless_shut_down(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut Io>> {
        if let Some(shutdown) = &mut self.shutdown
            && shutdown.as_mut().poll(context).is_pending()
        {
            return Ok(Pin::new(&mut self.io));
        }
        self.shutdown = None;
        Err(io::ErrorKind::ConnectionAborted.into())
    }
}

impl<I: Clone + Send + Sync + 'static> Connected for Connection<I> {
    type ConnectInfo = I;

    fn connect_info(&self) -> I {
        self.info.clone()
    }
}

impl<I: Unpin> AsyncRead for Connection<I> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.io_unless_shut_down(context)?.poll_read(context, buffer)
    }
}

impl<I: Unpin> AsyncWrite for Connection<I> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.io_unless_shut_down(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io_unless_shut_down(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io_unless_shut_down(context)?.poll_shutdown(context)
    }
}
