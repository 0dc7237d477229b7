//! One repository of a registry, as one user may see it.

use std::{
    io::{self, Read},
    net::IpAddr,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use reqwest::{
    Method, StatusCode, Url,
    blocking::{Client, RequestBuilder, Response},
    header,
};
use serde::Deserialize;

use super::{
    invalid,
    manifest::parse,
    source::{Source, checked, read_document},
};
use crate::model::{DOCKER_HUB, Digest, Login, Version};

/// For a connection, an answer, or the next bytes of one.
const PATIENCE: Duration = Duration::from_secs(30);
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
     application/vnd.docker.distribution.manifest.list.v2+json, \
     application/vnd.docker.distribution.manifest.v2+json";

pub struct Registry<'a> {
    client: Client,
    /// Ends with the repository's name.
    base: String,
    repository: &'a str,
    version: &'a Version,
    login: Option<&'a Login>,
    pass: Mutex<Pass>,
}

#[derive(Clone)]
enum Pass {
    None,
    Password,
    Token(String),
}

impl<'a> Registry<'a> {
    pub fn connect(
        host: &str,
        repository: &'a str,
        version: &'a Version,
        login: Option<&'a Login>,
        insecure: &[String],
    ) -> io::Result<Self> {
        let host = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
        let is_local = is_loopback(host);
        let client = |has_tls: bool| {
            let builder = Client::builder()
                .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
                .timeout(PATIENCE);
            let builder = if is_local { builder.no_proxy() } else { builder };
            // Not even a redirect may then lead away from TLS.
            builder.https_only(has_tls).build().or_else(|error| match has_tls {
                true => Err(error),
                // A host without any root certificates.
                false => Client::builder().timeout(PATIENCE).no_proxy().tls_certs_only([]).build(),
            })
        };
        let may_be_plain = is_local || insecure.iter().any(|name| name.eq_ignore_ascii_case(host));
        let answers = |client: Client, scheme: &str| {
            client.get(format!("{scheme}://{host}/v2/")).send().map(|answer| (client, answer))
        };
        let (client, scheme) = match may_be_plain {
            false => (client(true).map_err(lost)?, "https"),
            true => match client(true).and_then(|client| answers(client, "https")) {
                Ok((client, _)) => (client, "https"),
                Err(error) => {
                    match client(false).and_then(|client| answers(client, "http")).map_err(lost)? {
                        // It does want TLS, so the first error is the one that matters.
                        (_, answer) if answer.status() == StatusCode::BAD_REQUEST => {
                            return Err(lost(error));
                        }
                        (client, _) => (client, "http"),
                    }
                }
            },
        };
        let base = format!("{scheme}://{host}/v2/{repository}");
        Ok(Self { client, base, repository, version, login, pass: Mutex::new(Pass::None) })
    }

    /// Logs in whenever it is asked to, since a token may expire in the middle of a pull.
    fn ask(
        &self,
        method: Method,
        path: &str,
        header: (header::HeaderName, &str),
    ) -> io::Result<Response> {
        let pass = || self.pass.lock().unwrap_or_else(PoisonError::into_inner);
        let send = |pass: Pass| {
            let request = self.client.request(method.clone(), format!("{}/{path}", self.base));
            let request = if header.1.is_empty() {
                request
            } else {
                request.header(header.0.clone(), header.1)
            };
            match pass {
                Pass::None => request,
                Pass::Password => self.with_password(request),
                Pass::Token(token) => request.bearer_auth(token),
            }
            .send()
            .map_err(lost)
        };
        let held = pass().clone();
        let mut answer = send(held)?;
        // A challenge from wherever a redirect has led gets nothing of the user's.
        if answer.status() == StatusCode::UNAUTHORIZED
            && answer.url().as_str().ends_with(path)
            && Url::parse(&self.base).is_ok_and(|base| base.origin() == answer.url().origin())
        {
            let fresh = self.log_in(&answer)?;
            *pass() = fresh.clone();
            answer = send(fresh)?;
        }
        self.accepted(answer)
    }

    fn with_password(&self, request: RequestBuilder) -> RequestBuilder {
        match self.login {
            Some(Login { username: Some(name), secret }) => request.basic_auth(name, Some(secret)),
            _ => request,
        }
    }

    fn log_in(&self, refusal: &Response) -> io::Result<Pass> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let headers = refusal
            .headers()
            .get_all(header::WWW_AUTHENTICATE)
            .into_iter()
            .filter_map(|value| value.to_str().ok());
        let mut challenges =
            headers.flat_map(|text| http_auth::parse_challenges(text).unwrap_or_default());
        let Some(bearer) =
            challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(Pass::Password);
        };
        let parameter = |name: &str| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped()).unwrap_or_default()
        };
        let (realm, service, scope) = (
            parameter("realm"),
            parameter("service"),
            format!("repository:{}:pull", self.repository),
        );
        let wish = [("service", service.as_str()), ("scope", &scope)];
        let request = match self.login {
            Some(Login { username: None, secret }) => {
                let proof = [
                    ("grant_type", "refresh_token"),
                    ("client_id", "berth"),
                    ("refresh_token", secret),
                ];
                self.client.post(realm).form(&[&wish[..], &proof].concat())
            }
            _ => self.with_password(self.client.get(realm).query(&wish)),
        };
        let answer = self.accepted(request.send().map_err(lost)?)?;
        // The parser's complaint could quote the token.
        let grant = parse::<Grant>("token", &read_document(answer)?).ok();
        let token = grant.and_then(|grant| grant.token.or(grant.access_token));
        token.map(Pass::Token).ok_or_else(|| invalid("the registry's login service gave no token"))
    }

    fn accepted(&self, answer: Response) -> io::Result<Response> {
        use io::ErrorKind::{ConnectionAborted, InvalidData, NotFound, PermissionDenied};
        let status = answer.status();
        let (kind, meaning) = match status.as_u16() {
            200..300 => return Ok(answer),
            401 | 403 if self.login.is_some() => (
                PermissionDenied,
                "refuses your credentials for it, or has no such image\n  help: check its name, and run `docker login` or `skopeo login` again",
            ),
            401 | 403 => (
                PermissionDenied,
                "wants a login for it, or has no such image\n  help: check its name; if it is private, run `docker login` or `skopeo login` first",
            ),
            404 => (NotFound, "does not have it\n  help: check its name and its tag"),
            429 => (
                ConnectionAborted,
                "limits how often you may pull\n  help: log in to it, or try later",
            ),
            408 | 500.. => (ConnectionAborted, "has a fault"),
            _ => (InvalidData, "refuses the request"),
        };
        Err(io::Error::new(kind, format!("{status}: the registry {meaning}")))
    }

    fn manifest_named(&self, name: &str) -> io::Result<Vec<u8>> {
        read_document(Body(self.ask(
            Method::GET,
            &format!("manifests/{name}"),
            (header::ACCEPT, MANIFEST_TYPES),
        )?))
    }
}

impl Source for Registry<'_> {
    fn top(&self) -> io::Result<Vec<u8>> {
        match self.version {
            Version::Tag(tag) => self.manifest_named(tag),
            Version::Digest(digest) => checked(digest, self.manifest(digest)?),
        }
    }

    fn manifest(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        self.manifest_named(&digest.to_string())
    }

    fn blob(&self, digest: &Digest, offset: u64) -> io::Result<(Box<dyn Read>, u64)> {
        let range = if offset == 0 { String::new() } else { format!("bytes={offset}-") };
        let answer = self.ask(Method::GET, &format!("blobs/{digest}"), (header::RANGE, &range))?;
        let begins_at = if answer.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((Box::new(Body(answer)), begins_at))
    }

    fn name(&self) -> Option<String> {
        Some(self.base.clone())
    }

    fn offers(&self, digest: &Digest) -> bool {
        self.ask(Method::HEAD, &format!("blobs/{digest}"), (header::RANGE, "")).is_ok()
    }
}

struct Body(Response);

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| broken(&error))
    }
}

fn lost(error: reqwest::Error) -> io::Error {
    // A URL that a redirect gave may be signed.
    broken(&error.without_url())
}

/// The kind is that of every fault that may pass.
fn broken(error: &(dyn std::error::Error + 'static)) -> io::Error {
    let cause = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string();
    let help = match cause.contains("corrupt message") {
        true => "\n  help: if it has no TLS, name it in the agent's --insecure-registry",
        false => "",
    };
    io::Error::new(
        io::ErrorKind::ConnectionAborted,
        format!("the connection to the registry failed: {cause}{help}"),
    )
}

fn is_loopback(host: &str) -> bool {
    let url = Url::parse(&format!("http://{host}")).ok();
    let name = url.as_ref().and_then(Url::host_str).unwrap_or_default();
    name == "localhost"
        || name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
