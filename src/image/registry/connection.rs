//! HTTP for a pull from one registry. Every request, and every redirect, is checked against the
//! operator's policy here.

use std::{error::Error, io, path::PathBuf, time::Duration};

use reqwest::{
    StatusCode, Url,
    blocking::{Client, Request, RequestBuilder, Response},
    header, redirect,
};
use tokio_rustls::rustls::{self, CertificateError};

use super::{
    policy::{DOCKER_HUB_API, Mirror, Policy, is_loopback, with_port},
    tls,
};
use crate::{
    image::{
        error::invalid,
        retry::{Fault, Transient},
    },
    model::DOCKER_HUB,
};

/// How long to wait for a connection, a response, or the next bytes of a body. `--pull-timeout`
/// limits the pull as a whole.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;

pub struct Connection<'a> {
    pub client: Client,
    /// The base URL of the registry's API, which ends with `/v2/`.
    pub api: Url,
    policy: &'a Policy,
    is_mirror: bool,
}

impl<'a> Connection<'a> {
    /// Connects by HTTPS, and falls back to HTTP for a loopback or insecure registry. Also returns
    /// the response to `GET /v2/`, which says how to log in.
    pub fn open(
        registry: &str,
        mirror: Option<&Mirror>,
        policy: &'a Policy,
    ) -> io::Result<(Self, Response)> {
        let name = mirror.map_or(registry, |mirror| &mirror.host);
        let host = if name == DOCKER_HUB { DOCKER_HUB_API } else { name };
        let api = |scheme: &str| {
            Url::parse(&format!("{scheme}://{host}/v2/"))
                .map_err(|error| invalid(format!("{host} is no registry's address: {error}")))
        };
        let is_plain_http = mirror.is_some_and(|mirror| mirror.is_plain_http);
        let preferred = api(if is_plain_http { "http" } else { "https" })?;
        let is_local = is_loopback(&preferred);
        let is_insecure = policy.is_insecure(&preferred);
        let cert_dirs: Vec<PathBuf> = policy.cert_dirs.iter().map(|dir| dir.join(name)).collect();
        let builder = Client::builder()
            .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
            .timeout(IO_TIMEOUT)
            .redirect(redirect::Policy::none())
            .tls_backend_preconfigured(tls::client_config(&cert_dirs, is_insecure)?);
        let builder = if is_local { builder.no_proxy() } else { builder };
        let client = builder.build().map_err(io::Error::other)?;
        let mut connection = Self { client, api: preferred, policy, is_mirror: mirror.is_some() };

        connection.check(&connection.api, "it is at")?;
        let error = match connection.ping() {
            Ok(response) => return Ok((connection, response)),
            Err(error) => error,
        };
        let may_fall_back = !is_plain_http && (is_local || is_insecure);
        if !may_fall_back || !Transient::is(&error) {
            return Err(error);
        }
        connection.api = api("http")?;
        connection.check(&connection.api, "it is at")?;
        match connection.ping()? {
            // A TLS server answers plain HTTP with 400, so the first error is the one that matters.
            response if response.status() == StatusCode::BAD_REQUEST => Err(error),
            response => Ok((connection, response)),
        }
    }

    fn ping(&self) -> io::Result<Response> {
        let sent = self.client.get(self.api.clone()).send();
        sent.map_err(|error| request_failed(error, &self.api, Fault::Unreachable))
    }

    /// Fails unless the policy lets us request `url`. `role` begins the error, before the host's
    /// name.
    pub fn check(&self, url: &Url, role: &str) -> io::Result<()> {
        let host = address(url);
        let is_own_mirror = self.is_mirror && url.origin() == self.api.origin();
        if !is_own_mirror && !self.policy.allows(url) {
            return Err(invalid(format!(
                "{role} {host}, which this agent may not reach\n  \
                 help: its operator can add --allow-registry {host}"
            )));
        }
        if url.scheme() != "https" && url.scheme() != self.api.scheme() {
            return Err(invalid(format!(
                "{role} {host} without TLS, though the registry itself has TLS\n  \
                 help: configure the registry to give https addresses"
            )));
        }
        Ok(())
    }

    /// Follows redirects. Credentials go only to the host that the request was made for.
    pub fn send(&self, request: RequestBuilder) -> io::Result<Response> {
        let unsendable = || invalid("the registry gave an address or a token that cannot be sent");
        let mut request: Request = request.build().map_err(|_| unsendable())?;
        for _ in 0..=MAX_REDIRECTS {
            let sent = self.client.execute(request.try_clone().ok_or_else(unsendable)?);
            let response =
                sent.map_err(|error| request_failed(error, request.url(), Fault::Broken))?;
            let Some(next) = redirect_target(&response) else { return Ok(response) };
            self.check(&next, "the registry redirects to")?;
            if next.origin() != request.url().origin() {
                request.headers_mut().remove(header::AUTHORIZATION);
                // The only request body that we ever send contains a refresh token.
                *request.body_mut() = None;
            }
            *request.url_mut() = next;
        }
        Err(invalid(format!("the registry redirects more than {MAX_REDIRECTS} times")))
    }
}

fn redirect_target(response: &Response) -> Option<Url> {
    let location = response.headers().get(header::LOCATION)?.to_str().ok()?;
    response.url().join(location).ok().filter(|_| response.status().is_redirection())
}

/// The URL's host and port. The rest must not be shown, since it may contain a signature.
pub fn address(url: &Url) -> String {
    with_port(url.host_str().unwrap_or_default(), url.port())
}

/// A rejected certificate is final. Every other failure is [`Transient`].
fn request_failed(error: reqwest::Error, url: &Url, fault: Fault) -> io::Error {
    let error = error.without_url();
    let host = address(url);
    let failure = format!("the connection to {host} failed: {}", root_cause(&error));
    let insecure = format!("give the agent --insecure-registry {host}");
    match tls_error(&error) {
        Some(rustls::Error::InvalidCertificate(problem)) => {
            let remedy = match problem {
                CertificateError::NotValidForNameContext { .. }
                | CertificateError::ExpiredContext { .. } => {
                    "use the name on its certificate, have that renewed".to_owned()
                }
                _ => format!(
                    "on the agent's host, put its authority's certificate in {host}/ca.crt beneath \
                     /etc/docker/certs.d (or beneath --registry-certs, if that is given)"
                ),
            };
            invalid(format!("{failure}\n  help: {remedy}, or {insecure}"))
        }
        // This is what a plain HTTP response looks like to TLS.
        Some(rustls::Error::InvalidMessage(_)) => {
            let message = format!("{failure}\n  help: if it has no TLS, {insecure}");
            Transient { fault, message }.into()
        }
        _ => Transient { fault, message: failure }.into(),
    }
}

/// Finds the TLS error among the causes of `error`.
fn tls_error<'a>(mut error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    loop {
        if let Some(tls_error) = error.downcast_ref() {
            return Some(tls_error);
        }
        // `io::Error::source` skips the error that it wraps, which only `get_ref` returns.
        error = match error.downcast_ref::<io::Error>() {
            Some(io_error) => io_error.get_ref()?,
            None => error.source()?,
        };
    }
}

/// The message of the innermost cause.
fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// A response's body. Its read errors are [`Transient`].
pub struct Body(pub Response);

impl io::Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            let message = format!("the connection to the registry broke: {}", root_cause(&error));
            Transient { fault: Fault::Broken, message }.into()
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        net::{TcpListener, TcpStream},
        sync::Arc,
        thread,
    };

    use rcgen::{CertificateParams, KeyPair, date_time_ymd};
    use rustls::{ServerConfig, ServerConnection, pki_types::PrivatePkcs8KeyDer};

    use super::*;

    /// The error of an HTTPS request to a loopback server, whose one connection goes to `serve`.
    fn error_from(trusted_pem: Option<&str>, serve: impl FnOnce(TcpStream) + Send) -> io::Error {
        let cert_dir = tempfile::tempdir().unwrap();
        if let Some(pem) = trusted_pem {
            std::fs::write(cert_dir.path().join("ca.crt"), pem).unwrap();
        }
        let tls = tls::client_config(&[cert_dir.path().to_owned()], false).unwrap();
        let client = Client::builder().no_proxy().tls_backend_preconfigured(tls).build().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = Url::parse(&format!("https://{}/", listener.local_addr().unwrap())).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| serve(listener.accept().unwrap().0));
            let error = client.get(url.clone()).send().unwrap_err();
            request_failed(error, &url, Fault::Unreachable)
        })
    }

    fn certificate_error(name: &str, expiry_year: i32, is_trusted: bool) -> io::Error {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.not_after = date_time_ymd(expiry_year, 1, 1);
        let certificate = params.self_signed(&key).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.der().clone()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )
            .unwrap();
        let pem = certificate.pem();
        error_from(is_trusted.then_some(&pem), |mut stream| {
            let mut server = ServerConnection::new(Arc::new(config)).unwrap();
            server.complete_io(&mut stream).ok();
        })
    }

    #[test]
    fn a_rejected_certificate_is_final_and_gets_the_right_remedy() {
        for (error, remedy) in [
            (certificate_error("127.0.0.1", 3000, false), "put its authority's certificate"),
            (certificate_error("other.example", 3000, true), "use the name on its certificate"),
            (certificate_error("127.0.0.1", 2000, true), "have that renewed"),
        ] {
            assert!(!Transient::is(&error), "{error}");
            assert!(error.to_string().contains(remedy), "{error}");
        }
    }

    #[test]
    fn a_server_without_tls_is_a_transient_error_with_a_hint() {
        let error = error_from(None, |mut stream| {
            stream.read_exact(&mut [0]).unwrap();
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
            // Closing with unread input would reset the connection.
            io::copy(&mut stream, &mut io::sink()).ok();
        });
        assert!(Transient::is(&error), "{error}");
        assert!(error.to_string().contains("help: if it has no TLS"), "{error}");
    }

    #[test]
    fn a_closed_connection_is_a_transient_error_without_a_hint() {
        let error = error_from(None, drop);
        assert!(Transient::is(&error), "{error}");
        assert!(!error.to_string().contains("help:"), "{error}");
    }
}
