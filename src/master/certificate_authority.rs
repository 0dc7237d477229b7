//! The cluster's certificate authority, which signs the certificates of masters, agents and users.

use std::{io, sync::Arc, time::Duration};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    date_time_ymd,
};
use serde::{Deserialize, Serialize};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, ClientConfig, RootCertStore, ServerConfig,
        pki_types::{CertificateDer, pem::PemObject},
        server::{NoServerSessionStorage, WebPkiClientVerifier},
    },
};

use super::access::LocalUser;
use crate::{
    model::Time,
    rpc::{Fingerprint, standby_notice, tls},
};

/// The lifetime of the certificate with which a standby forwards a caller. It is used at once, and
/// lasts this long only because the masters' clocks may differ.
const FORWARDING_LIFETIME: Duration = Duration::from_secs(86_400);

/// The authority's key and certificate, in PEM, as the store holds them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct AuthorityRecord {
    key: String,
    certificate: String,
}

pub struct Authority {
    pub record: AuthorityRecord,
    /// The fingerprint of the authority's certificate, which tokens carry.
    pub pin: Fingerprint,
    /// The two differ only in the protocols (ALPN) that they agree to.
    pub leader_acceptor: TlsAcceptor,
    pub standby_acceptor: TlsAcceptor,
    issuer: Issuer<'static, KeyPair>,
}

/// Whom a client certificate was issued to.
pub enum CertificateSubject {
    /// The fingerprint of its public key. The store says which agent or user holds that key.
    Key(String),
    /// A caller on a standby's socket, whom that standby forwards.
    Forwarded(LocalUser),
}

/// The public key of a signing request, whose signature shows that the sender has the private key.
pub struct SigningRequest(rcgen::PublicKey);

impl SigningRequest {
    pub fn parse(der: Vec<u8>) -> Result<Self, rcgen::Error> {
        Ok(Self(CertificateSigningRequestParams::from_der(&der.into())?.public_key))
    }

    pub fn key_id(&self) -> String {
        Fingerprint::of(self.0.der_bytes()).to_string()
    }
}

/// The parameters of a certificate that in effect never expires.
fn base_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = date_time_ymd(2000, 1, 1);
    params.not_after = date_time_ymd(2999, 1, 1);
    params
}

impl AuthorityRecord {
    pub fn generate() -> io::Result<Self> {
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let mut params = base_params("Berth cluster authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = params.self_signed(&key).map_err(io::Error::other)?.pem();
        Ok(Self { key: key.serialize_pem(), certificate })
    }
}

impl Authority {
    /// Also issues this master's server certificate, whose key is never stored.
    pub fn new(record: AuthorityRecord) -> io::Result<Arc<Self>> {
        Self::build(record).map(Arc::new).map_err(|error| {
            io::Error::other(format!("the stored certificate authority is damaged: {error}"))
        })
    }

    fn build(record: AuthorityRecord) -> Result<Self, Box<dyn std::error::Error>> {
        let root = CertificateDer::from_pem_slice(record.certificate.as_bytes())?;
        let issuer = Issuer::from_ca_cert_der(&root, KeyPair::from_pem(&record.key)?)?;
        let key = KeyPair::generate()?;
        let mut params = base_params(tls::MASTER_NAME);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(tls::MASTER_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &issuer)?.into(), root.clone()];

        let mut roots = RootCertStore::empty();
        roots.add(root.clone())?;
        let client_verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider())
                .allow_unauthenticated()
                .build()?;
        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(client_verifier)
            .with_single_cert(chain, key.into())?;
        // Without session resumption, each connection has to show its certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let acceptor = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            TlsAcceptor::from(Arc::new(config))
        };
        Ok(Self {
            record,
            pin: Fingerprint::of(&root),
            leader_acceptor: acceptor(&[tls::VOUCH_PROTOCOL, tls::LEADER_PROTOCOL]),
            standby_acceptor: acceptor(&standby_notice::PROTOCOLS),
            issuer,
        })
    }

    fn client_params(name: &str, lifetime: Duration) -> CertificateParams {
        let now = date_time_ymd(1970, 1, 1) + Time::now().since(Time(0));
        let mut params = base_params(name);
        // Another master's clock may be behind ours.
        params.not_before = now - lifetime / 100;
        params.not_after = now + lifetime;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params
    }

    /// Returns a client certificate and then the authority's, in PEM. `name` is only for people to
    /// read: the holder is identified by the key.
    pub fn certify(
        &self,
        request: &SigningRequest,
        name: &str,
        lifetime: Duration,
    ) -> io::Result<String> {
        let certificate = Self::client_params(name, lifetime).signed_by(&request.0, &self.issuer);
        Ok(certificate.map_err(io::Error::other)?.pem() + &self.record.certificate)
    }

    /// The TLS settings with which a standby connects to the leader on behalf of `user`.
    pub fn forwarding_config(&self, user: &LocalUser) -> io::Result<Arc<ClientConfig>> {
        let mut params = Self::client_params("a caller on a master's socket", FORWARDING_LIFETIME);
        params
            .distinguished_name
            .push(DnType::OrganizationalUnitName, serde_json::to_string(user)?);
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(io::Error::other)?;
        tls::client_config(self.pin, Some((vec![certificate.into()], key.into())))
    }
}

impl CertificateSubject {
    /// This verifies nothing, so `certificate` must come from a completed handshake.
    pub fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        Some(match parsed.subject().iter_organizational_unit().next() {
            Some(user) => Self::Forwarded(serde_json::from_str(user.as_str().ok()?).ok()?),
            None => {
                Self::Key(Fingerprint::of(&parsed.public_key().subject_public_key.data).to_string())
            }
        })
    }
}
