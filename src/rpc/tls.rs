//! The caller's side of TLS: it trusts one authority, and knows it by its fingerprint.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
        client::{
            WebPkiServerVerifier,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        },
        crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime},
    },
};

use super::{Fingerprint, transport::Io};

/// Every master has this name, so that no certificate depends on an address.
pub const MASTER_NAME: &str = "master.berth";
pub const LEADER_PROTOCOL: &[u8] = b"h2";
pub const STANDBY_PROTOCOL: &[u8] = b"berth-standby";

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
const FOREIGN: &str = "its certificate is from another cluster's authority";

pub type OwnCertificate = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::aws_lc_rs::default_provider())
}

pub fn client_config(
    pin: Fingerprint,
    own: Option<OwnCertificate>,
) -> io::Result<Arc<ClientConfig>> {
    let algorithms = provider().signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pinned { pin, algorithms }));
    let mut config = match own {
        Some((chain, key)) => {
            builder.with_client_auth_cert(chain, key).map_err(io::Error::other)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![LEADER_PROTOCOL.into(), STANDBY_PROTOCOL.into()];
    Ok(Arc::new(config))
}

/// The error's kind is `ResourceBusy` from a master that does not lead, and `PermissionDenied`
/// from one of another cluster. `on_leader` is called before a leader has let us in.
pub async fn connect(
    host: &str,
    config: Arc<ClientConfig>,
    on_leader: impl FnOnce(),
) -> io::Result<Io> {
    let connect = async {
        let stream = TcpStream::connect(host).await?;
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(MASTER_NAME).map_err(io::Error::other)?;
        let mut stream = TlsConnector::from(config).connect(name, stream).await.map_err(explain)?;
        let is_standby = stream.get_ref().1.alpn_protocol() == Some(STANDBY_PROTOCOL);
        (!is_standby).then(on_leader);
        // Only its first words show that it has accepted our certificate.
        if stream.fill_buf().await.map_err(explain)?.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        } else if is_standby {
            let mut why = String::new();
            stream.take(1024).read_to_string(&mut why).await?;
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, why));
        }
        Ok(Box::new(stream) as Io)
    };
    let silence = |_| io::Error::new(io::ErrorKind::TimedOut, "it is silent");
    tokio::time::timeout(CONNECT_PATIENCE, connect).await.map_err(silence)?
}

fn explain(error: io::Error) -> io::Error {
    let denied = |why: String| io::Error::new(io::ErrorKind::PermissionDenied, why);
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::General(why)) if why == FOREIGN => denied(FOREIGN.into()),
        Some(rustls::Error::AlertReceived(alert)) => {
            denied(format!("it does not accept our certificate ({alert:?})"))
        }
        _ => error,
    }
}

/// Finds the authority among what the server sends, and then checks all as usual.
#[derive(Debug)]
struct Pinned {
    pin: Fingerprint,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let authority = others.iter().find(|other| Fingerprint::of(other) == self.pin);
        let mut roots = RootCertStore::empty();
        roots.add(authority.ok_or_else(|| rustls::Error::General(FOREIGN.into()))?.clone())?;
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        usual.map_err(|e| rustls::Error::General(e.to_string()))?.verify_server_cert(
            own,
            &[],
            name,
            ocsp,
            now,
        )
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
