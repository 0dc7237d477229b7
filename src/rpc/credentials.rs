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
    pub pin: Fingerprint,
    certificate: CertificateDer<'static>,
    valid: [Time; 2],
}

/// For the master to certify `key`.
pub fn request_for(key: &KeyPair) -> io::Result<Vec<u8>> {
    Ok(CertificateParams::default()
        .serialize_request(key)
        .map_err(io::Error::other)?
        .der()
        .to_vec())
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
        let (certificate, authority) = (certificates.next()?.ok()?, certificates.next()?.ok()?);
        let validity = x509_parser::parse_x509_certificate(&certificate).ok()?.1.validity().clone();
        let valid = [validity.not_before, validity.not_after].map(|at| Time(at.timestamp() * 1000));
        Some(Self { key, pin: Fingerprint::of(&authority), certificate, valid })
    }

    pub fn store(path: &Path, key: &KeyPair, certificates: &str) -> io::Result<()> {
        let text = key.serialize_pem() + certificates;
        Self::parse(&text).ok_or_else(|| io::Error::other("the master sent no certificate"))?;
        disk::replace(path, text.as_bytes())
    }

    pub fn has_expired(&self) -> bool {
        Time::now() > self.valid[1]
    }

    /// It is renewed after a third of its life, so a holder may be away for the other two.
    pub fn until_renewal(&self) -> Duration {
        let [from, until] = self.valid;
        from.plus(until.since(from) / 3).since(Time::now())
    }

    pub fn tls_config(self) -> io::Result<Arc<ClientConfig>> {
        if self.has_expired() {
            let why = "our certificate has expired; get a new token with `berth token create`";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        tls::client_config(self.pin, Some((vec![self.certificate], self.key.into())))
    }
}
