//! An agent's or a user's key, its certificate and the authority's, in one PEM file.

use std::{io, path::Path, sync::Arc, time::Duration};

use rcgen::{CertificateParams, KeyPair};
use tokio_rustls::rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::{Fingerprint, tls};
use crate::{model::Time, os::disk};

pub struct Credentials {
    pub key: KeyPair,
    /// The fingerprint of the cluster's certificate authority.
    pub pin: Fingerprint,
    certificate: CertificateDer<'static>,
    not_before: Time,
    not_after: Time,
}

/// Makes a certificate signing request for `key`, in DER.
pub fn signing_request(key: &KeyPair) -> io::Result<Vec<u8>> {
    let request = CertificateParams::default().serialize_request(key).map_err(io::Error::other)?;
    Ok(request.der().to_vec())
}

impl Credentials {
    pub fn load(path: &Path) -> io::Result<Self> {
        let parsed = Self::parse(&fs_err::read_to_string(path)?);
        let damaged = format!("{} is damaged; delete it, and use a new token", path.display());
        parsed.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, damaged))
    }

    fn parse(text: &str) -> Option<Self> {
        let key = KeyPair::try_from(&PrivateKeyDer::from_pem_slice(text.as_bytes()).ok()?).ok()?;
        let mut certificates = CertificateDer::pem_slice_iter(text.as_bytes());
        let certificate = certificates.next()?.ok()?;
        let authority = certificates.next()?.ok()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&certificate).ok()?;
        let not_before = Time(parsed.validity().not_before.timestamp() * 1000);
        let not_after = Time(parsed.validity().not_after.timestamp() * 1000);
        Some(Self { key, pin: Fingerprint::of(&authority), certificate, not_before, not_after })
    }

    /// Replaces the file atomically. `pem` is the key, its certificate, and then the authority's.
    pub fn store(path: &Path, pem: &str) -> io::Result<()> {
        Self::parse(pem).ok_or_else(|| io::Error::other("the master sent no certificate"))?;
        disk::replace(path, pem.as_bytes())
    }

    pub fn has_expired(&self) -> bool {
        Time::now() > self.not_after
    }

    /// A certificate is renewed after a third of its lifetime, so its holder may be offline for the
    /// other two thirds.
    pub fn until_renewal(&self) -> Duration {
        let lifetime = self.not_after.since(self.not_before);
        self.not_before.plus(lifetime / 3).since(Time::now())
    }

    pub fn tls_config(self) -> io::Result<Arc<ClientConfig>> {
        if self.has_expired() {
            let why = "our certificate has expired; get a new token with `berth token create`";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        tls::client_config(self.pin, Some((vec![self.certificate], self.key.into())))
    }
}
