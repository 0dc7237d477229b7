//! Answers a registry's challenge, with a password or with a token that is kept fresh.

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
    image::{invalid, source::read_document},
    model::Login,
};

/// Of a token without `expires_in`, by the token specification.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(60);
/// For one request. Other downloads share each new token, and may use it up.
const MAX_RENEWALS: usize = 3;

#[derive(Clone, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: String },
}

impl Challenge {
    pub fn of(answer: &Response) -> Option<Self> {
        if answer.status() != StatusCode::UNAUTHORIZED {
            return None;
        }
        let headers = answer.headers().get_all(header::WWW_AUTHENTICATE);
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
    /// The last quarter of its life is left for the request's way to the registry.
    fn is_fresh(&self) -> bool {
        self.requested_at.elapsed() < self.lifetime / 4 * 3
    }
}

#[derive(Clone)]
struct State {
    challenge: Option<Challenge>,
    token: Option<Token>,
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

    /// Sends what `request` makes for `url`, again with new credentials if need be. Any answer but
    /// a success is an error.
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
            let answer = connection.send(match (&used.token, &used.challenge) {
                (Some(token), _) => request().bearer_auth(&token.text),
                (None, Some(Challenge::Basic)) => self.with_password(request()),
                (None, _) => request(),
            })?;
            if answer.status().is_success() {
                self.state().has_been_accepted = true;
                return Ok(answer);
            }
            // A challenge from wherever a redirect has led gets nothing of the user's.
            if answer.url().origin() != url.origin() || answer.url().path() != url.path() {
                return Err(status::error(answer, Server::RedirectTarget, None, None));
            }

            // Registries refuse an expired token with 400, 401 or 403, with no challenge or even
            // a wrong one. So the token service that has served before is asked first.
            let may_have_expired = matches!(answer.status().as_u16(), 400 | 401 | 403)
                && used
                    .token
                    .as_ref()
                    .is_some_and(|token| used.has_been_accepted || token.requested_at < started);
            if may_have_expired && renewals < MAX_RENEWALS {
                renewals += 1;
                self.state().token.take_if(|token| Some(&*token) == used.token.as_ref());
                continue;
            }

            let is_first_refusal =
                used.challenge.is_none() && answer.status() == StatusCode::UNAUTHORIZED;
            let challenge = Challenge::of(&answer).or(is_first_refusal.then_some(Challenge::Basic));
            if challenge.is_some() && challenge != used.challenge && !has_followed_challenge {
                has_followed_challenge = true;
                *self.state() = State { challenge, token: None, has_been_accepted: false };
                continue;
            }
            let token = used.token.as_ref().map(|token| token.text.as_str());
            return Err(status::error(answer, Server::Registry, self.login, token));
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
        let answer = connection.send(request)?;
        if !answer.status().is_success() {
            return Err(status::error(answer, Server::TokenService, self.login, None));
        }

        // The parser's complaint could quote the token, so it is dropped.
        let grant: Value =
            serde_json::from_slice(&read_document(Body(answer))?).unwrap_or_default();
        let text = ["token", "access_token"]
            .into_iter()
            .find_map(|key| grant[key].as_str().filter(|text| !text.is_empty()))
            .ok_or_else(|| invalid("the registry's token service gave no token"))?;
        let expires_in = &grant["expires_in"];
        let seconds = expires_in.as_u64().or_else(|| expires_in.as_str()?.parse().ok());
        let lifetime =
            seconds.filter(|&seconds| seconds > 0).map_or(DEFAULT_LIFETIME, Duration::from_secs);
        Ok(Token { text: text.to_owned(), requested_at, lifetime })
    }
}
