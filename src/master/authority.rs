//! The cluster's certificate authority.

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
    rpc::{Fingerprint, tls},
};

/// A certificate for a caller on a standby's socket is used at once, and must bear clocks that differ.
const FORWARDING_LIFETIME: Duration = Duration::from_secs(86_400);

/// As it is stored, in PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct AuthorityRecord {
    key: String,
    certificate: String,
}

pub struct Authority {
    pub record: AuthorityRecord,
    pub pin: Fingerprint,
    pub leader: TlsAcceptor,
    pub standby: TlsAcceptor,
    issuer: Issuer<'static, KeyPair>,
}

/// What a certificate of ours says of its bearer.
pub enum Bearer {
    /// The fingerprint of its key, which the credentials knows the holder of.
    Key(String),
    /// Another master vouches for a caller on its own socket.
    Forwarded(LocalUser),
}

/// A key whose holder has proved to have it.
pub struct Applicant(rcgen::PublicKey);

impl Applicant {
    pub fn new(request: Vec<u8>) -> Result<Self, rcgen::Error> {
        Ok(Self(CertificateSigningRequestParams::from_der(&request.into())?.public_key))
    }

    pub fn key_id(&self) -> String {
        Fingerprint::of(self.0.der_bytes()).to_string()
    }
}

fn params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (date_time_ymd(2000, 1, 1), date_time_ymd(2999, 1, 1));
    params
}

impl AuthorityRecord {
    pub fn generate() -> io::Result<Self> {
        let (key, mut params) =
            (KeyPair::generate().map_err(io::Error::other)?, params("Berth cluster authority"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = params.self_signed(&key).map_err(io::Error::other)?.pem();
        Ok(Self { key: key.serialize_pem(), certificate })
    }
}

impl Authority {
    /// Makes this master a certificate of its own, whose key is never stored.
    pub fn new(record: AuthorityRecord) -> io::Result<Arc<Self>> {
        Self::build(record).map(Arc::new).map_err(|error| {
            io::Error::other(format!("the stored certificate authority is damaged: {error}"))
        })
    }

    fn build(record: AuthorityRecord) -> Result<Self, Box<dyn std::error::Error>> {
        let root = CertificateDer::from_pem_slice(record.certificate.as_bytes())?;
        let issuer = Issuer::from_ca_cert_der(&root, KeyPair::from_pem(&record.key)?)?;
        let (key, mut params) = (KeyPair::generate()?, params(tls::MASTER_NAME));
        params.subject_alt_names = vec![rcgen::SanType::DnsName(tls::MASTER_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &issuer)?.into(), root.clone()];

        let mut roots = RootCertStore::empty();
        roots.add(root.clone())?;
        let callers = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider())
            .allow_unauthenticated()
            .build()?;
        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(callers)
            .with_single_cert(chain, key.into())?;
        // Each connection shows its certificate anew.
        (config.session_storage, config.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        let [leader, standby] = [tls::LEADER_PROTOCOL, tls::STANDBY_PROTOCOL].map(|protocol| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.into()];
            TlsAcceptor::from(Arc::new(config))
        });
        Ok(Self { pin: Fingerprint::of(&root), record, leader, standby, issuer })
    }

    fn client_params(name: &str, lifetime: Duration) -> CertificateParams {
        let (mut params, now) =
            (params(name), date_time_ymd(1970, 1, 1) + Time::now().since(Time(0)));
        // Another master's clock may be behind ours.
        (params.not_before, params.not_after) = (now - lifetime / 100, now + lifetime);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params
    }

    /// The certificate and then our own, in PEM. The name in it is for people alone.
    pub fn certify(
        &self,
        applicant: &Applicant,
        name: &str,
        lifetime: Duration,
    ) -> io::Result<String> {
        let certificate = Self::client_params(name, lifetime).signed_by(&applicant.0, &self.issuer);
        Ok(certificate.map_err(io::Error::other)?.pem() + &self.record.certificate)
    }

    /// For a connection to the leader on that user's behalf.
    pub fn vouch_for(&self, user: &LocalUser) -> io::Result<Arc<ClientConfig>> {
        let mut params = Self::client_params("a caller on a master's socket", FORWARDING_LIFETIME);
        params
            .distinguished_name
            .push(DnType::OrganizationalUnitName, serde_json::to_string(user)?);
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(io::Error::other)?;
        tls::client_config(self.pin, Some((vec![certificate.into()], key.into())))
    }
}

impl Bearer {
    /// For a certificate that TLS has checked.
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
