//! Authenticates to a registry: with a password (Basic), or with a token that it renews (Bearer).

use std::{
    io,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use reqwest::{
    StatusCode, Url,
    blocking::{RequestBuilder, Response},
    header,
};
use serde_json::Value;

use super::{
    connection::{Body, Connection},
    status::{self, Server},
};
use crate::{
    image::{error::invalid, source::read_document},
    model::Login,
};

/// The lifetime of a token without `expires_in`, as the token specification sets it.
const DEFAULT_TOKEN_LIFETIME: Duration = Duration::from_secs(60);
/// The most new tokens for one request. Parallel downloads share each token, and may use it up.
const MAX_RENEWALS: usize = 3;

#[derive(Clone, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: String },
}

impl Challenge {
    /// Parses the `WWW-Authenticate` header of a 401 response.
    pub fn of(response: &Response) -> Option<Self> {
        if response.status() != StatusCode::UNAUTHORIZED {
            return None;
        }
        let headers = response.headers().get_all(header::WWW_AUTHENTICATE);
        let texts = headers.iter().filter_map(|value| value.to_str().ok());
        let all: Vec<_> =
            texts.flat_map(|text| http_auth::parse_challenges(text).unwrap_or_default()).collect();
        let Some(bearer) = all.iter().find(|one| one.scheme.eq_ignore_ascii_case("bearer")) else {
            return (!all.is_empty()).then_some(Self::Basic);
        };
        let parameter = |name: &str| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let service = parameter("service").unwrap_or_default();
        Some(Self::Bearer { realm: parameter("realm")?, service })
    }
}

#[derive(Clone, PartialEq, Eq)]
struct Token {
    text: String,
    requested_at: Instant,
    lifetime: Duration,
}

impl Token {
    /// False in the last quarter of its lifetime, so that it does not expire while a request is
    /// sent.
    fn is_fresh(&self) -> bool {
        self.requested_at.elapsed() < self.lifetime / 4 * 3
    }
}

#[derive(Clone)]
struct State {
    challenge: Option<Challenge>,
    token: Option<Token>,
    /// Whether a request has succeeded under this challenge.
    has_been_accepted: bool,
}

/// Pull access to one repository, with one login or with none.
pub struct Authenticator<'a> {
    login: Option<&'a Login>,
    scope: String,
    state: Mutex<State>,
}

impl<'a> Authenticator<'a> {
    pub fn new(repository: &str, login: Option<&'a Login>, challenge: Option<Challenge>) -> Self {
        let state = Mutex::new(State { challenge, token: None, has_been_accepted: false });
        Self { login, scope: format!("repository:{repository}:pull"), state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends the request that `request` builds for `url`, and repeats it with new credentials if
    /// necessary. Any status but a success is an error.
    pub fn send(
        &self,
        connection: &Connection<'_>,
        url: &Url,
        request: impl Fn() -> RequestBuilder,
    ) -> io::Result<Response> {
        let mut renewals = 0;
        let mut has_followed_challenge = false;
        loop {
            let started = Instant::now();
            let used = self.credentials(connection)?;
            let response = connection.send(match (&used.token, &used.challenge) {
                (Some(token), _) => request().bearer_auth(&token.text),
                (None, Some(Challenge::Basic)) => self.with_password(request()),
                (None, _) => request(),
            })?;
            if response.status().is_success() {
                self.state().has_been_accepted = true;
                return Ok(response);
            }
            // Never answer a challenge from a redirect's target: it would get the user's
            // credentials.
            if response.url().origin() != url.origin() || response.url().path() != url.path() {
                return Err(status::error(response, Server::RedirectTarget, None, None));
            }

            // Registries refuse an expired token with 400, 401 or 403, and with no challenge or
            // even a wrong one. So first get a new token from the service that has worked before.
            let is_refusal = matches!(response.status().as_u16(), 400 | 401 | 403);
            let is_old = |token: &Token| used.has_been_accepted || token.requested_at < started;
            let may_have_expired = is_refusal && used.token.as_ref().is_some_and(is_old);
            if may_have_expired && renewals < MAX_RENEWALS {
                renewals += 1;
                // Another download may have replaced the token already.
                let mut state = self.state();
                if state.token == used.token {
                    state.token = None;
                }
                continue;
            }

            let is_first_refusal =
                used.challenge.is_none() && response.status() == StatusCode::UNAUTHORIZED;
            let challenge =
                Challenge::of(&response).or(is_first_refusal.then_some(Challenge::Basic));
            if challenge.is_some() && challenge != used.challenge && !has_followed_challenge {
                has_followed_challenge = true;
                *self.state() = State { challenge, token: None, has_been_accepted: false };
                continue;
            }
            let token = used.token.as_ref().map(|token| token.text.as_str());
            return Err(status::error(response, Server::Registry, self.login, token));
        }
    }

    /// Fetches a token if one is needed. Other downloads wait meanwhile, and then share it.
    fn credentials(&self, connection: &Connection<'_>) -> io::Result<State> {
        let mut state = self.state();
        if let Some(Challenge::Bearer { realm, service }) = &state.challenge
            && !state.token.as_ref().is_some_and(Token::is_fresh)
        {
            state.token = Some(self.fetch_token(connection, realm, service)?);
        }
        Ok(state.clone())
    }

    fn with_password(&self, request: RequestBuilder) -> RequestBuilder {
        match self.login {
            Some(Login { username: Some(name), secret }) => request.basic_auth(name, Some(secret)),
            _ => request,
        }
    }

    fn fetch_token(
        &self,
        connection: &Connection<'_>,
        realm: &str,
        service: &str,
    ) -> io::Result<Token> {
        let realm = Url::parse(realm).map_err(|error| {
            invalid(format!("the registry names a token service that is no URL: {error}"))
        })?;
        connection.check(&realm, "the registry's token service is at")?;
        let mut fields = vec![("service", service), ("scope", &self.scope)];
        fields.retain(|(_, value)| !value.is_empty());
        let request = match self.login {
            Some(Login { username: None, secret }) => {
                fields.push(("grant_type", "refresh_token"));
                fields.push(("client_id", "berth"));
                fields.push(("refresh_token", secret));
                connection.client.post(realm).form(&fields)
            }
            _ => self.with_password(connection.client.get(realm).query(&fields)),
        };
        let requested_at = Instant::now();
        let response = connection.send(request)?;
        if !response.status().is_success() {
            return Err(status::error(response, Server::TokenService, self.login, None));
        }

        // A parse error is discarded, because its message could quote the token.
        let grant: Value =
            serde_json::from_slice(&read_document(Body(response))?).unwrap_or_default();
        let text = ["token", "access_token"]
            .into_iter()
            .find_map(|key| grant[key].as_str().filter(|text| !text.is_empty()))
            .ok_or_else(|| invalid("the registry's token service gave no token"))?;
        let expires_in = &grant["expires_in"];
        let seconds = expires_in.as_u64().or_else(|| expires_in.as_str()?.parse().ok());
        let lifetime = seconds
            .filter(|&seconds| seconds > 0)
            .map_or(DEFAULT_TOKEN_LIFETIME, Duration::from_secs);
        Ok(Token { text: text.to_owned(), requested_at, lifetime })
    }
}
