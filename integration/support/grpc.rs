//! A raw gRPC client, for tests that speak the protocol without the `berth` command.

use std::{os::unix::net::UnixStream, path::PathBuf, sync::Mutex, thread};

use hyper_util::rt::TokioIo;
use rustix::{process::Uid, thread::set_thread_uid};
use tonic::transport::{Channel, Endpoint};

#[allow(clippy::all, dead_code)]
pub mod pb {
    tonic::include_proto!("berth.v1");
}

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// Connects to a Unix socket as that user. The server reads the uid from the socket, so a
/// short-lived thread takes on the uid and connects.
pub async fn connect(socket: PathBuf, user: u32) -> Channel {
    let connecting = thread::spawn(move || {
        set_thread_uid(Uid::from_raw(user)).unwrap();
        UnixStream::connect(socket).unwrap()
    });
    let stream = connecting.join().unwrap();
    stream.set_nonblocking(true).unwrap();
    let stream = Mutex::new(Some(TokioIo::new(tokio::net::UnixStream::from_std(stream).unwrap())));
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.lock().unwrap().take().ok_or("used up"))
    });
    Endpoint::from_static("http://localhost").connect_with_connector(connector).await.unwrap()
}
