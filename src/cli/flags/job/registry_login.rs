//! The caller's credentials for a registry, as `docker login` or `skopeo login` has stored them.

use std::{env, io, path::PathBuf};

use anyhow::{Result, bail};
use docker_credential::{
    CredentialRetrievalError as Failure, DockerCredential, get_credential_from_reader,
};

use crate::{
    cli::output::print::say,
    model::{DOCKER_HUB, Login},
};

pub fn find(host: &str) -> Result<Option<Login>> {
    let servers =
        if host == DOCKER_HUB { &["https://index.docker.io/v1/", DOCKER_HUB][..] } else { &[host] };
    for path in files() {
        let text = match fs_err::read_to_string(&path) {
            // After `su`, the folder may be another user's.
            Err(_) if !path.exists() => continue,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                say(format_args!("warning: {error}; no login in it is used"));
                continue;
            }
            read => read?,
        };
        let text = text.trim_start_matches('\u{feff}').trim();
        for server in servers.iter().filter(|_| !text.is_empty()) {
            match get_credential_from_reader(text.as_bytes(), server) {
                Ok(DockerCredential::UsernamePassword(name, secret)) => {
                    return Ok(Some(Login { username: Some(name), secret }));
                }
                Ok(DockerCredential::IdentityToken(secret)) => {
                    return Ok(Some(Login { username: None, secret }));
                }
                Err(Failure::NoCredentialConfigured) => {}
                Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("not found") => {}
                Err(Failure::ConfigReadError | Failure::CredentialDecodingError) => {
                    bail!(
                        "{} is damaged\n  help: mend it, or delete it and run `docker login` again",
                        path.display()
                    )
                }
                // What a helper has printed may be secret.
                Err(Failure::HelperFailure { helper, .. }) => say(format_args!(
                    "warning: {helper}, which {} names, has failed for {server}",
                    path.display()
                )),
                Err(_) => say(format_args!(
                    "warning: the credential helper that {} names is not on PATH, or gives no login",
                    path.display()
                )),
            }
        }
    }
    Ok(None)
}

fn files() -> impl Iterator<Item = PathBuf> {
    let under =
        |variable: &str, path: &str| env::var_os(variable).map(|dir| PathBuf::from(dir).join(path));
    let docker =
        under("DOCKER_CONFIG", "config.json").or_else(|| under("HOME", ".docker/config.json"));
    let without_session = format!("/run/containers/{}/auth.json", nix::unistd::getuid()).into();
    let named = env::var_os("REGISTRY_AUTH_FILE").map(PathBuf::from);
    [
        named,
        docker,
        under("XDG_RUNTIME_DIR", "containers/auth.json").or(Some(without_session)),
        under("HOME", ".config/containers/auth.json"),
    ]
    .into_iter()
    .flatten()
}
