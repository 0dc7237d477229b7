//! The caller's side of TLS. It trusts one certificate authority, pinned by its fingerprint.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, ClientConfig, DigitallySignedStruct, OtherError, RootCertStore, SignatureScheme,
        client::{
            WebPkiServerVerifier,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        },
        crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime},
    },
};

use super::{
    CodedError, ErrorCode, Fingerprint, TlsStream, standby_notice, tls_stream::reword_eof,
    transport::Io,
};

/// Every master's certificate has this name, so that no certificate depends on an address.
pub const MASTER_NAME: &str = "master.berth";
/// The ALPN that only the leader agrees to.
pub const LEADER_PROTOCOL: &[u8] = b"h2";
/// The ALPN with which an agent forwards a caller. Only the leader agrees to this either.
pub const VOUCH_PROTOCOL: &[u8] = b"berth-vouch";

/// Covers TCP, the handshake and the master's first bytes. The master allows a caller longer.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("its certificate is from another cluster's authority")]
struct ForeignAuthority;

/// A certificate chain, and its private key.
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
        .with_custom_certificate_verifier(Arc::new(PinnedVerifier { pin, algorithms }));
    let mut config = match own {
        Some((chain, key)) => {
            builder.with_client_auth_cert(chain, key).map_err(io::Error::other)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![LEADER_PROTOCOL.into()];
    config.alpn_protocols.extend(standby_notice::PROTOCOLS.map(Vec::from));
    Ok(Arc::new(config))
}

/// Connects to the master at `host`, if it leads. `on_leader` is called once the handshake shows
/// that it does, which is before it has admitted this caller.
///
/// The error wraps a [`CodedError`] if the master is a standby. Its kind is
/// `PermissionDenied` if either end refuses the other's certificate.
pub async fn connect(
    host: &str,
    config: Arc<ClientConfig>,
    on_leader: impl FnOnce(),
) -> io::Result<Io> {
    let connect = async {
        let stream = TcpStream::connect(host).await?;
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(MASTER_NAME).map_err(io::Error::other)?;
        let is_vouching = config.alpn_protocols.iter().any(|offered| offered == VOUCH_PROTOCOL);
        let handshake = TlsConnector::from(config).connect(name, stream);
        let mut stream = handshake.await.map_err(classify_refusal)?;
        let protocol = stream.get_ref().1.alpn_protocol();
        if is_vouching && protocol == Some(LEADER_PROTOCOL) {
            let message = "the master is too old to take an agent's word for who you are".into();
            return Err(CodedError { code: ErrorCode::LoginRequired, message }.into());
        }
        let standby_protocol =
            standby_notice::PROTOCOLS.into_iter().find(|&known| protocol == Some(known));
        if standby_protocol.is_none() {
            on_leader();
        }
        // In TLS 1.3, only the server's first bytes show that it has accepted our certificate.
        if stream.fill_buf().await.map_err(reword_eof).map_err(classify_refusal)?.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let stream = TlsStream(stream);
        if let Some(protocol) = standby_protocol {
            let mut notice = Vec::new();
            stream.take(standby_notice::MAX_BYTES).read_to_end(&mut notice).await?;
            return Err(standby_notice::decode(protocol, &notice)?.into());
        }
        Ok(Box::new(stream) as Io)
    };
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, "it is silent");
    tokio::time::timeout(CONNECT_TIMEOUT, connect).await.map_err(timed_out)?
}

/// Turns either end's refusal of a certificate into `PermissionDenied`, and passes on other errors.
fn classify_refusal(error: io::Error) -> io::Error {
    let denied = |why: String| io::Error::new(io::ErrorKind::PermissionDenied, why);
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::Other(OtherError(cause))) if cause.is::<ForeignAuthority>() => {
            denied(cause.to_string())
        }
        Some(rustls::Error::AlertReceived(alert)) => {
            denied(format!("it does not accept our certificate ({alert:?})"))
        }
        _ => error,
    }
}

/// Finds the pinned authority in the chain that the server sends, and verifies the server's
/// certificate against that authority alone.
#[derive(Debug)]
struct PinnedVerifier {
    pin: Fingerprint,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let is_pinned = |certificate: &&CertificateDer| Fingerprint::of(certificate) == self.pin;
        let Some(authority) = intermediates.iter().find(is_pinned) else {
            return Err(rustls::Error::Other(OtherError(Arc::new(ForeignAuthority))));
        };
        let mut roots = RootCertStore::empty();
        roots.add(authority.clone())?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider())
            .build()
            .map_err(|error| rustls::Error::General(error.to_string()))?;
        verifier.verify_server_cert(end_entity, &[], name, ocsp, now)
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
