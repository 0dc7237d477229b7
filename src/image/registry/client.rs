//! Fetches manifests and blobs from one repository of a registry or its mirror, as one user.

use std::{
    io::{self, Read},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use reqwest::{
    Method, StatusCode,
    blocking::{RequestBuilder, Response},
    header,
};

use super::{
    auth::{Authenticator, Challenge},
    connection::{Body, Connection},
    policy::{DOCKER_HUB_API, Mirror, Policy},
    status::{self, Server},
};
use crate::{
    image::{
        error::invalid,
        source::{Source, read_document, verified},
    },
    model::{DOCKER_HUB, Digest, Login, Version},
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
     application/vnd.docker.distribution.manifest.list.v2+json, \
     application/vnd.docker.distribution.manifest.v2+json";

pub struct Registry<'a> {
    host: &'a str,
    mirror: Option<&'a Mirror>,
    /// The repository's name, after the mirror's prefix if there is one.
    repository: String,
    version: &'a Version,
    login: Option<&'a Login>,
    policy: &'a Policy,
    /// Opened at the first request. A task that shares another's pull may never make one.
    session: OnceLock<Session<'a>>,
}

struct Session<'a> {
    connection: Connection<'a>,
    logged_in: Authenticator<'a>,
    anonymous: Authenticator<'a>,
    uses_login: AtomicBool,
}

impl<'a> Registry<'a> {
    pub fn new(
        host: &'a str,
        repository: &str,
        version: &'a Version,
        login: Option<&'a Login>,
        mirror: Option<&'a Mirror>,
        policy: &'a Policy,
    ) -> Self {
        let repository = format!("{}{repository}", mirror.map_or("", |mirror| &mirror.prefix));
        // A login belongs to its registry, and is never sent to a mirror.
        let login = login.filter(|_| mirror.is_none());
        Self { host, mirror, repository, version, login, policy, session: OnceLock::new() }
    }

    fn session(&self) -> io::Result<&Session<'a>> {
        if let Some(session) = self.session.get() {
            return Ok(session);
        }
        let (connection, response) = Connection::open(self.host, self.mirror, self.policy)?;
        if matches!(
            response.status(),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
        ) {
            return Err(status::error(response, Server::Registry, None, None));
        }
        let challenge = Challenge::of(&response);
        Ok(self.session.get_or_init(|| Session {
            connection,
            logged_in: Authenticator::new(&self.repository, self.login, challenge.clone()),
            anonymous: Authenticator::new(&self.repository, None, challenge),
            uses_login: AtomicBool::new(self.login.is_some()),
        }))
    }

    fn request(
        &self,
        method: Method,
        path: &str,
        add_headers: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> io::Result<Response> {
        let Session { connection, logged_in, anonymous, uses_login } = self.session()?;
        let url = connection.api.join(&format!("{}/{path}", self.repository));
        let url = url.map_err(|error| invalid(format!("its name makes no URL: {error}")))?;
        let request = || add_headers(connection.client.request(method.clone(), url.clone()));
        if !uses_login.load(Relaxed) {
            return anonymous.send(connection, &url, request);
        }
        match logged_in.send(connection, &url, request) {
            // The image may be public, in which case an expired login should not fail the pull.
            Err(refusal) if refusal.kind() == io::ErrorKind::PermissionDenied => {
                let response = anonymous.send(connection, &url, request).map_err(|_| refusal)?;
                uses_login.store(false, Relaxed);
                Ok(response)
            }
            result => result,
        }
    }

    fn manifest_named(&self, name: &str) -> io::Result<Vec<u8>> {
        let accept = |request: RequestBuilder| request.header(header::ACCEPT, MANIFEST_TYPES);
        read_document(Body(self.request(Method::GET, &format!("manifests/{name}"), accept)?))
    }
}

impl Source for Registry<'_> {
    fn root_manifest(&self) -> io::Result<Vec<u8>> {
        match self.version {
            Version::Tag(tag) => self.manifest_named(tag),
            Version::Digest(digest) => verified(digest, self.manifest(digest)?),
        }
    }

    fn manifest(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        self.manifest_named(&digest.to_string())
    }

    fn blob(&self, digest: &Digest, offset: u64) -> io::Result<(Box<dyn Read>, u64)> {
        let range = |request: RequestBuilder| match offset {
            0 => request,
            _ => request.header(header::RANGE, format!("bytes={offset}-")),
        };
        let response = self.request(Method::GET, &format!("blobs/{digest}"), range)?;
        let begins_at = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((Box::new(Body(response)), begins_at))
    }

    fn name(&self) -> Option<String> {
        let host = self.mirror.map_or(self.host, |mirror| &mirror.host);
        let host = if host == DOCKER_HUB { DOCKER_HUB_API } else { host };
        Some(format!("https://{host}/v2/{}", self.repository))
    }

    fn check_access(&self, digest: &Digest) -> io::Result<()> {
        self.request(Method::HEAD, &format!("blobs/{digest}"), |request| request).map(drop)
    }
}
