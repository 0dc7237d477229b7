//! A raw gRPC client, for tests that speak the protocol without the `berth` command.

use std::{
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
};

use hyper_util::rt::TokioIo;
use rustix::{process::Uid, thread::set_thread_uid};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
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

/// Connects over TLS with the key and the certificates that an agent or a login has stored.
pub async fn connect_with(address: &'static str, credentials: PathBuf) -> Channel {
    let certificates: Vec<_> =
        CertificateDer::pem_file_iter(&credentials).unwrap().flatten().collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates[1..].iter().cloned());
    let key = PrivateKeyDer::from_pem_file(&credentials).unwrap();
    let mut config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_client_auth_cert(certificates[..1].to_vec(), key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".into()];
    let tls = TlsConnector::from(Arc::new(config));
    let connector = tower::service_fn(move |_| {
        let tls = tls.clone();
        async move {
            let stream = tokio::net::TcpStream::connect(address).await?;
            tls.connect("master.berth".try_into().unwrap(), stream).await.map(TokioIo::new)
        }
    });
    Endpoint::from_static("http://localhost").connect_with_connector(connector).await.unwrap()
}
