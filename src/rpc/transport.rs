//! gRPC over any stream of bytes: its settings, its connections, and what its errors mean.

use std::{
    error::Error,
    io,
    path::PathBuf,
    pin::Pin,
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
    Code, Status,
    transport::{Channel, Endpoint, Server, server::Connected},
};

use super::Backoff;

/// How far a stream may run ahead of its reader.
const STREAM_WINDOW: u32 = 1 << 20;
/// The most that HTTP/2 allows, so that stalled streams do not stall their neighbours.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const MAX_FRAME: u32 = 1 << 18;

const PING_AFTER: Duration = Duration::from_secs(5);
const PING_PATIENCE: Duration = Duration::from_secs(10);

pub type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub type Io = Box<dyn Duplex>;

/// Its address is not used: the stream comes from a connector.
pub fn endpoint() -> Endpoint {
    Endpoint::from_static("http://localhost")
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
}

/// A call fails if the server stops answering pings.
pub fn endpoint_with_pings() -> Endpoint {
    endpoint().http2_keep_alive_interval(PING_AFTER).keep_alive_timeout(PING_PATIENCE)
}

/// Connects now, and again by itself whenever a call finds the connection broken.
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
        let cause = root_cause(&error);
        let kind = cause.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind);
        io::Error::new(kind, in_words(cause))
    })
}

pub async fn dial(socket: PathBuf) -> io::Result<Channel> {
    connect(endpoint(), move || {
        let socket = socket.clone();
        async { Ok(Box::new(UnixStream::connect(socket).await?) as Io) }
    })
    .await
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}

/// rustls words a plain hang-up as a lecture with a link.
fn in_words(cause: &dyn Error) -> String {
    let text = cause.to_string();
    if text.contains("close_notify") { "it has hung up".into() } else { text }
}

/// Whether the same call may succeed later: the peer said so, or the connection broke.
pub fn is_transient(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Cancelled) || status.source().is_some()
}

/// What went wrong, without the layers that a transport error is wrapped in.
pub fn describe(status: &Status) -> String {
    status.source().map_or_else(|| status.message().to_owned(), |e| in_words(root_cause(e)))
}

pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .max_concurrent_streams(1 << 16)
}

/// A failed `accept` never ends a server.
pub fn accepted<T>(listener: impl Stream<Item = io::Result<T>>) -> impl Stream<Item = T> {
    let pause_on_error = |accepted: io::Result<T>| async {
        if let Err(error) = &accepted {
            tracing::warn!("cannot accept a connection: {error}");
            // Out of descriptors, most likely: trying again at once would spin.
            Backoff::default().pause().await;
        }
        accepted.ok()
    };
    listener.then(pause_on_error).filter_map(|accepted| accepted)
}

/// A server's end of a connection. Each of its requests carries `info`.
pub struct Connection<I> {
    io: Io,
    info: I,
    /// `None` once it is over.
    end: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl<I> Connection<I> {
    /// It breaks when `end` comes. What `end` owns is dropped with it at the latest.
    pub fn new(io: Io, info: I, end: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { io, info, end: Some(Box::pin(end)) }
    }

    fn unless_over(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut Io>> {
        self.end.take_if(|end| end.as_mut().poll(context).is_ready());
        self.end
            .is_some()
            .then(|| Pin::new(&mut self.io))
            .ok_or(io::ErrorKind::ConnectionAborted.into())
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
        self.unless_over(context)?.poll_read(context, buffer)
    }
}

impl<I: Unpin> AsyncWrite for Connection<I> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.unless_over(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.unless_over(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.unless_over(context)?.poll_shutdown(context)
    }
}
