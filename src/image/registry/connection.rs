//! HTTP for a pull from one registry. Every request, and every redirect, is checked against the
//! operator's policy here.

use std::{error::Error, io, path::PathBuf, time::Duration};

use reqwest::{
    StatusCode, Url,
    blocking::{Client, Request, RequestBuilder, Response},
    header, redirect,
};

use super::{
    policy::{DOCKER_HUB_API, Mirror, Policy, is_loopback, with_port},
    tls,
};
use crate::{
    image::{
        invalid,
        retry::{Fault, Transient},
    },
    model::DOCKER_HUB,
};

/// For a connection, an answer, or the next bytes of one.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;

pub struct Connection<'a> {
    pub client: Client,
    /// Ends with `/v2/`.
    pub api: Url,
    policy: &'a Policy,
    is_mirror: bool,
}

impl<'a> Connection<'a> {
    /// Finds out whether the registry has TLS. Also gives its answer to `GET /v2/`, which says how
    /// to log in.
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
            .timeout(TIMEOUT)
            .redirect(redirect::Policy::none())
            .tls_backend_preconfigured(tls::client_config(&cert_dirs, is_insecure)?);
        let builder = if is_local { builder.no_proxy() } else { builder };
        let client = builder.build().map_err(io::Error::other)?;
        let mut connection = Self { client, api: preferred, policy, is_mirror: mirror.is_some() };

        connection.check(&connection.api, "it is at")?;
        let error = match connection.ping() {
            Ok(answer) => return Ok((connection, answer)),
            Err(error) => error,
        };
        if is_plain_http || !(is_local || is_insecure) || !Transient::is(&error) {
            return Err(error);
        }
        connection.api = api("http")?;
        connection.check(&connection.api, "it is at")?;
        match connection.ping()? {
            // It does want TLS, so the first error is the one that matters.
            answer if answer.status() == StatusCode::BAD_REQUEST => Err(error),
            answer => Ok((connection, answer)),
        }
    }

    fn ping(&self) -> io::Result<Response> {
        let sent = self.client.get(self.api.clone()).send();
        sent.map_err(|error| request_failed(error, &self.api, Fault::Unreachable))
    }

    /// `role` leads up to the host's name in an error.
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
            let answer =
                sent.map_err(|error| request_failed(error, request.url(), Fault::Broken))?;
            let Some(next) = redirect_target(&answer) else { return Ok(answer) };
            self.check(&next, "the registry redirects to")?;
            if next.origin() != request.url().origin() {
                request.headers_mut().remove(header::AUTHORIZATION);
                // The only body that we send has a refresh token in it.
                *request.body_mut() = None;
            }
            *request.url_mut() = next;
        }
        Err(invalid(format!("the registry redirects more than {MAX_REDIRECTS} times")))
    }
}

fn redirect_target(answer: &Response) -> Option<Url> {
    let location = answer.headers().get(header::LOCATION)?.to_str().ok()?;
    answer.url().join(location).ok().filter(|_| answer.status().is_redirection())
}

/// All of a URL that may be shown. The rest may be signed.
pub fn address(url: &Url) -> String {
    with_port(url.host_str().unwrap_or_default(), url.port())
}

fn request_failed(error: reqwest::Error, url: &Url, fault: Fault) -> io::Error {
    let cause = root_cause(&error.without_url());
    let host = address(url);
    let failure = format!("the connection to {host} failed: {cause}");
    let insecure = format!("give the agent --insecure-registry {host}");
    // By its text, since the TLS error is hidden beneath several layers of `io::Error`.
    if cause.contains("invalid peer certificate") {
        let remedy = match cause.contains("not valid for name") || cause.contains("expired") {
            true => "use the name on its certificate, have that renewed".to_owned(),
            false => format!(
                "on the agent's host, put its authority's certificate in {host}/ca.crt beneath \
                 /etc/docker/certs.d (or beneath --registry-certs, if that is given)"
            ),
        };
        return invalid(format!("{failure}\n  help: {remedy}, or {insecure}"));
    }
    let help = match cause.contains("corrupt message") {
        true => format!("\n  help: if it has no TLS, {insecure}"),
        false => String::new(),
    };
    Transient { fault, message: format!("{failure}{help}") }.into()
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .last()
        .unwrap_or(error)
        .to_string()
}

/// An answer's body, whose errors are [`Transient`].
pub struct Body(pub Response);

impl io::Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            let message = format!("the connection to the registry broke: {}", root_cause(&error));
            Transient { fault: Fault::Broken, message }.into()
        })
    }
}
