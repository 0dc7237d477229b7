//! The caller's credentials for a registry, as `docker login` or `podman login` has stored them.
//!
//! Nothing here is an error, since the image may be public.

use std::{
    cmp::Reverse,
    env,
    path::{Path, PathBuf},
};

use docker_credential::{
    CredentialRetrievalError as Failure, DockerCredential, get_credential_from_reader,
};
use serde_json::Value;

use crate::{
    cli::output::print::say,
    model::{DOCKER_HUB, Login},
};

/// The key under which Docker stores a login to Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

pub fn find(host: &str, repository: &str) -> Option<Login> {
    let named = env::var_os("REGISTRY_AUTH_FILE").map(PathBuf::from);
    find_in(named, host, repository).or_else(|| find_in(usual_files(), host, repository))
}

/// The login for the longest part of the image's name wins, and among equals the first file's.
fn find_in(
    paths: impl IntoIterator<Item = PathBuf>,
    host: &str,
    repository: &str,
) -> Option<Login> {
    let files: Vec<AuthFile> = paths.into_iter().filter_map(AuthFile::read).collect();
    let name = format!("{host}/{repository}");
    let mut by_namespace: Vec<(&AuthFile, &str)> = files
        .iter()
        .flat_map(|file| file.namespaces_of(&name).map(move |key| (file, key)))
        .collect();
    by_namespace.sort_by_key(|(_, key)| Reverse(key.len()));
    let keys = if host == DOCKER_HUB { &[DOCKER_HUB_KEY, DOCKER_HUB][..] } else { &[host] };
    let by_host =
        files.iter().flat_map(|file| keys.iter().map(move |key| (file, file.spelling_of(key))));
    by_namespace.into_iter().chain(by_host).find_map(|(file, key)| file.login(key))
}

fn usual_files() -> impl Iterator<Item = PathBuf> {
    let under =
        |variable: &str, path: &str| env::var_os(variable).map(|dir| PathBuf::from(dir).join(path));
    let without_session = format!("/run/containers/{}/auth.json", nix::unistd::getuid()).into();
    [
        under("DOCKER_CONFIG", "config.json").or_else(|| under("HOME", ".docker/config.json")),
        under("XDG_RUNTIME_DIR", "containers/auth.json").or(Some(without_session)),
        under("XDG_CONFIG_HOME", "containers/auth.json"),
        under("HOME", ".config/containers/auth.json"),
    ]
    .into_iter()
    .flatten()
}

struct AuthFile {
    path: PathBuf,
    json: Value,
}

impl AuthFile {
    fn read(path: PathBuf) -> Option<Self> {
        let text = match fs_err::read_to_string(&path) {
            Ok(text) => text,
            // After `su`, the folder may be another user's.
            Err(_) if !path.exists() => return None,
            Err(error) => {
                say(format_args!("warning: {error}; no login in it is used"));
                return None;
            }
        };
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return None;
        }
        let Ok(mut json) = serde_json::from_str::<Value>(text) else {
            warn_of_damage(&path);
            return None;
        };
        // Some tools leave `"auth": ""` where a credential helper has the login.
        let entries = json.get_mut("auths").and_then(Value::as_object_mut);
        for entry in entries.into_iter().flat_map(|entries| entries.values_mut()) {
            if let Some(fields) = entry.as_object_mut() {
                fields.retain(|_, value| value != "");
            }
        }
        Some(Self { path, json })
    }

    fn keys(&self, section: &str) -> impl Iterator<Item = &str> {
        self.json[section]
            .as_object()
            .into_iter()
            .flat_map(|entries| entries.keys())
            .map(String::as_str)
    }

    /// Podman's keys, such as `quay.io/team`, that cover the image of that name.
    fn namespaces_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.keys("auths").filter(move |key| {
            let rest = name.strip_prefix(&key.to_ascii_lowercase());
            key.contains('/') && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    }

    /// The file's own key, if that differs only in case.
    fn spelling_of<'a>(&'a self, key: &'a str) -> &'a str {
        let mut keys = self.keys("credHelpers").chain(self.keys("auths"));
        keys.find(|own| own.eq_ignore_ascii_case(key)).unwrap_or(key)
    }

    /// May run a credential helper.
    fn login(&self, key: &str) -> Option<Login> {
        let path = self.path.display();
        match get_credential_from_reader(self.json.to_string().as_bytes(), key) {
            Ok(DockerCredential::UsernamePassword(name, secret)) => {
                return Some(Login { username: Some(name), secret });
            }
            Ok(DockerCredential::IdentityToken(secret)) => {
                return Some(Login { username: None, secret });
            }
            Err(Failure::NoCredentialConfigured) => {}
            Err(Failure::HelperFailure { stdout, .. }) if means_no_login(&stdout) => {}
            // What a helper has printed may be secret.
            Err(Failure::HelperFailure { helper, .. }) => {
                say(format_args!("warning: {helper}, which {path} names, has failed for {key}"));
            }
            Err(Failure::HelperCommunicationError | Failure::MalformedHelperResponse) => {
                say(format_args!(
                    "warning: the credential helper that {path} names is not on PATH, or gives no login"
                ));
            }
            Err(_) => warn_of_damage(&self.path),
        }
        None
    }
}

/// Docker's protocol for credential helpers has no code for this, only these words.
fn means_no_login(helper_output: &str) -> bool {
    helper_output.contains("not found")
}

fn warn_of_damage(path: &Path) {
    say(format_args!(
        "warning: {} is damaged, and gives no login\n  help: mend it, or delete it and run `docker login` again",
        path.display()
    ));
}
