//! Turns an HTTP error status into an error, with the server's own text and a remedy.

use std::{
    io::{self, Read},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use reqwest::{
    blocking::Response,
    header::{self, HeaderMap},
};
use serde_json::Value;

use super::connection::address;
use crate::{
    image::retry::{Fault, Transient},
    model::{Login, printable},
};

const MAX_BODY_BYTES: u64 = 64 << 10;
const MAX_TEXT_CHARS: usize = 400;
const LOG_IN_AGAIN: &str = "a job keeps the login that it was submitted with, so run \
    `docker login` or `skopeo login` again, and submit it anew";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Server {
    Registry,
    TokenService,
    RedirectTarget,
}

/// The error for a response that is not a success. `login` and `token` are the request's
/// credentials, which are redacted from the server's text.
pub fn error(
    response: Response,
    server: Server,
    login: Option<&Login>,
    token: Option<&str>,
) -> io::Error {
    use io::ErrorKind::{InvalidData, NotFound, PermissionDenied};
    let status = response.status();
    let retry_after = retry_after(response.headers());
    let subject = match server {
        Server::Registry => "the registry".to_owned(),
        Server::TokenService => "the registry's token service".to_owned(),
        Server::RedirectTarget => {
            format!("{}, to which the registry redirects,", address(response.url()))
        }
    };
    let text = server_text(response, server).map(|text| sanitize(&text, &secrets(login, token)));
    let quote = text.map(|text| format!("\n  it says: {text}")).unwrap_or_default();
    let message =
        |meaning: &str, help: &str| format!("{status}: {subject} {meaning}{quote}\n  help: {help}");
    let busy = |message| Transient { fault: Fault::Busy { retry_after }, message }.into();

    let is_refusal = match server {
        Server::Registry => matches!(status.as_u16(), 401 | 403),
        // OAuth refuses a refresh token with 400.
        Server::TokenService => matches!(status.as_u16(), 400 | 401 | 403),
        Server::RedirectTarget => false,
    };
    if is_refusal {
        let (meaning, help) = refusal(server, login);
        return io::Error::new(PermissionDenied, message(&meaning, &help));
    }
    match status.as_u16() {
        404 if server == Server::Registry => {
            io::Error::new(NotFound, message("does not have it", "check its name and its tag"))
        }
        429 => busy(message("limits how often you may pull", "log in to it, or try later")),
        408 | 500.. => busy(message("has a fault", "try later")),
        _ => io::Error::new(
            InvalidData,
            message("refuses the request", "ask the registry's operator"),
        ),
    }
}

/// Returns what a refusal of access means, and the remedy.
fn refusal(server: Server, login: Option<&Login>) -> (String, String) {
    let Some(login) = login else {
        let help = "check its name; if it is private, run `docker login` or `skopeo login` first";
        return ("wants a login for it, or has no such image".to_owned(), help.to_owned());
    };
    if let Some(expiry) = jwt_expiry(&login.secret).filter(|&expiry| expiry < Timestamp::now()) {
        return (
            format!("refuses your credentials, which expired at {expiry}"),
            LOG_IN_AGAIN.to_owned(),
        );
    }
    let meaning = "refuses your credentials, which are wrong or have expired while the job waited";
    match server {
        Server::TokenService => (meaning.to_owned(), LOG_IN_AGAIN.to_owned()),
        _ => (
            format!("{meaning}, or it has no such image for you"),
            format!("check its name; {LOG_IN_AGAIN}"),
        ),
    }
}

/// Short-lived logins are often JSON Web Tokens, which state when they expire.
fn jwt_expiry(secret: &str) -> Option<Timestamp> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(secret.split('.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    Timestamp::from_second(claims["exp"].as_i64()?).ok()
}

/// Parses `Retry-After`, which has seconds or a date. A date is compared with the server's own
/// `Date`, since its clock may differ from ours.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let date = |text| DateTimeParser::new().parse_timestamp(text).ok();
    let value = text(header::RETRY_AFTER)?;
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let now = text(header::DATE).and_then(date).unwrap_or_else(Timestamp::now);
    Some(date(value)?.duration_since(now).try_into().unwrap_or_default())
}

/// The part of a response's body that is safe to quote. A user's own registry can name any URL as
/// its token service or in a redirect. From those only a JSON error is quoted, or the user could
/// read pages on the agent's network.
fn server_text(response: Response, server: Server) -> Option<String> {
    let mut body = Vec::new();
    // After a read error, use what has arrived.
    response.take(MAX_BODY_BYTES).read_to_end(&mut body).ok();
    let body = String::from_utf8_lossy(&body);
    let body = body.trim_start_matches('\u{feff}').trim();
    let from_json = serde_json::from_str(body).ok().and_then(|json| json_text(&json));
    let text = match from_json {
        Some(text) => text,
        None if server != Server::Registry => return None,
        None if body.starts_with('<') => html_title(body)?.to_owned(),
        None => body.to_owned(),
    };
    Some(text).filter(|text| !text.trim().is_empty())
}

/// The distribution specification has a list of `errors`. Token services use OAuth's fields, or
/// `details`.
fn json_text(json: &Value) -> Option<String> {
    let text_of = |error: &Value| {
        let keys = ["code", "error", "message", "error_description", "detail", "details"];
        let parts = keys.into_iter().filter_map(|key| error[key].as_str());
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    };
    let text = match json["errors"].as_array() {
        Some(errors) => errors.iter().map(text_of).collect::<Vec<_>>().join("; "),
        None => text_of(json),
    };
    Some(text).filter(|text| !text.is_empty())
}

fn html_title(page: &str) -> Option<&str> {
    let start = page.to_ascii_lowercase().find("<title>")? + "<title>".len();
    page[start..].split('<').next()
}

/// The strings to redact. A server may echo them, and the error is stored with the job.
fn secrets(login: Option<&Login>, token: Option<&str>) -> Vec<String> {
    let mut secrets: Vec<String> = token.map(str::to_owned).into_iter().collect();
    if let Some(Login { username, secret }) = login {
        secrets
            .extend(username.iter().map(|name| BASE64_STANDARD.encode(format!("{name}:{secret}"))));
        secrets.push(secret.clone());
    }
    secrets.retain(|secret| !secret.is_empty());
    secrets
}

/// Makes one short line, with the secrets redacted and no terminal control characters.
fn sanitize(text: &str, secrets: &[String]) -> String {
    let mut text = text.to_owned();
    for secret in secrets {
        text = text.replace(secret, "***");
    }
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let line = printable(&line);
    match line.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line.into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_by_the_servers_clock() {
        for (value, seconds) in [
            ("12", Some(12)),
            ("Sun, 06 Nov 1994 08:50:00 GMT", Some(23)),
            ("Sun, 06 Nov 1994 08:00:00 GMT", Some(0)),
            ("-1", None),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([
                (header::DATE, "Sun, 06 Nov 1994 08:49:37 GMT".parse().unwrap()),
                (header::RETRY_AFTER, value.parse().unwrap()),
            ]);
            assert_eq!(retry_after(&headers), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
