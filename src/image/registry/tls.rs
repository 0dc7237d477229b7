//! Decides which certificates to trust during a pull from one registry.

use std::{io, path::PathBuf, sync::Arc};

use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use crate::{image::error::invalid, os::if_present};

/// Trusts the host's root certificates, and each `*.crt` in `dirs`, which need not exist. With
/// `trusts_any`, no certificate is verified.
pub fn client_config(dirs: &[PathBuf], trusts_any: bool) -> io::Result<ClientConfig> {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let mut verifier = Verifier {
        roots: RootCertStore::empty(),
        pinned: Vec::new(),
        trusts_any,
        algorithms: provider.signature_verification_algorithms,
    };
    if !trusts_any {
        verifier.roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        for dir in dirs {
            for entry in if_present(fs_err::read_dir(dir))?.into_iter().flatten() {
                verifier.add_if_certificate(entry?.path())?;
            }
        }
    }
    let builder = ClientConfig::builder_with_provider(provider);
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    Ok(builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

#[derive(Debug)]
struct Verifier {
    roots: RootCertStore,
    /// The certificates from `*.crt` files, which a server may also present as its own. `openssl
    /// req -x509` marks a self-signed certificate as a CA, and rustls would refuse that in a
    /// server.
    pinned: Vec<CertificateDer<'static>>,
    trusts_any: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn add_if_certificate(&mut self, path: PathBuf) -> io::Result<()> {
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("crt")) {
            return Ok(());
        }
        let bytes = fs_err::read(&path)?;
        let pem = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
        let (added, _) = self.roots.add_parsable_certificates(certificates.clone());
        if added == 0 {
            return Err(invalid(format!(
                "{} has no certificate in it\n  help: save it in PEM format, or remove it",
                path.display()
            )));
        }
        self.pinned.extend(certificates);
        Ok(())
    }

    fn is_pinned_and_current(&self, certificate: &CertificateDer<'_>) -> bool {
        self.pinned.contains(certificate)
            && x509_parser::parse_x509_certificate(certificate)
                .is_ok_and(|(_, parsed)| parsed.validity().is_valid())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.trusts_any {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(certificate)?;
        if !self.is_pinned_and_current(certificate) {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // Skip this too, since it refuses X.509 version 1, which old self-signed certificates have.
        if self.trusts_any {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.trusts_any {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
