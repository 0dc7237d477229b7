//! The operator's rules for registries: which may be reached, how, and through which mirrors.

use std::{fmt, net::IpAddr, path::PathBuf, str::FromStr};

use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::model::DOCKER_HUB;

/// Where `docker.io` serves the registry API.
pub const DOCKER_HUB_API: &str = "registry-1.docker.io";
/// The hosts that `docker.io` stands for in a flag: its two names, its API and its token service.
const DOCKER_HUB_HOSTS: [&str; 4] =
    [DOCKER_HUB, "index.docker.io", DOCKER_HUB_API, "auth.docker.io"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    /// Registries that may have any certificate, or no TLS. An entry that does not parse as a
    /// [`HostPattern`] matches nothing.
    pub insecure_registries: Vec<String>,
    /// The only hosts that may get requests, besides the mirrors. If it is empty, all may.
    pub allowed_hosts: Vec<HostPattern>,
    pub mirrors: Vec<Mirror>,
    /// Directories like Docker's `certs.d`, with a subdirectory of certificates for each registry.
    pub cert_dirs: Vec<PathBuf>,
}

impl Policy {
    pub fn allows(&self, url: &Url) -> bool {
        self.allowed_hosts.is_empty() || self.allowed_hosts.iter().any(|host| host.matches(url))
    }

    pub fn allows_registry(&self, registry: &str) -> bool {
        Url::parse(&format!("https://{registry}")).is_ok_and(|url| self.allows(&url))
    }

    pub fn is_insecure(&self, url: &Url) -> bool {
        let mut patterns = self.insecure_registries.iter().flat_map(|text| text.parse());
        patterns.any(|pattern: HostPattern| pattern.matches(url))
    }

    /// The registry's mirrors, in the order in which they are tried.
    pub fn mirrors_of<'a>(&'a self, registry: &'a str) -> impl Iterator<Item = &'a Mirror> {
        self.mirrors.iter().filter(move |mirror| mirror.registry == registry)
    }
}

/// `HOST[:PORT]`, or `*.DOMAIN[:PORT]`. Without a port, it matches only the scheme's default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostPattern {
    host: String,
    port: Option<u16>,
    matches_subdomains: bool,
}

impl HostPattern {
    fn matches(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let has_host = if self.matches_subdomains {
            host.strip_suffix(&self.host).is_some_and(|subdomain| subdomain.ends_with('.'))
        } else {
            host == self.host || (self.host == DOCKER_HUB && DOCKER_HUB_HOSTS.contains(&host))
        };
        let port = if self.port.is_some() { url.port_or_known_default() } else { url.port() };
        has_host && port == self.port
    }
}

impl FromStr for HostPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected HOST[:PORT] or *.DOMAIN, such as nvcr.io, with no path";
        let text = text.trim();
        let text = text.split_once("://").map_or(text, |(_, rest)| rest);
        let domain = text.strip_prefix("*.");
        let (host, port, path) = split_address(domain.unwrap_or(text)).ok_or(FORM)?;
        let pattern = Self { host, port, matches_subdomains: domain.is_some() };
        if path.is_empty() { Ok(pattern) } else { Err(FORM) }
    }
}

/// A registry that has copies of another's images.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirror {
    registry: String,
    /// `HOST[:PORT]`.
    pub host: String,
    /// What comes before each repository's name there: empty, or a path that ends with a slash.
    pub prefix: String,
    pub is_plain_http: bool,
}

impl FromStr for Mirror {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected [REGISTRY=]URL, such as nvcr.io=https://mirror.example/nvcr, \
            with no user or password";
        let text = text.trim().to_ascii_lowercase();
        let (registry, url) = text.split_once('=').unwrap_or((DOCKER_HUB, &text));
        let (scheme, address) = url.split_once("://").unwrap_or(("https", url));
        let (registry, registry_port, registry_path) = split_address(registry).ok_or(FORM)?;
        let (host, port, path) = split_address(address).ok_or(FORM)?;
        if !registry_path.is_empty() || !["http", "https"].contains(&scheme) {
            return Err(FORM);
        }
        let is_docker_hub = DOCKER_HUB_HOSTS.contains(&registry.as_str());
        // Other runtimes accept a mirror's address with `/v2` in it, so drop that.
        let dirs = path.split('/').filter(|dir| !dir.is_empty());
        let prefix = dirs.skip_while(|dir| *dir == "v2").flat_map(|dir| [dir, "/"]);
        Ok(Self {
            registry: with_port(if is_docker_hub { DOCKER_HUB } else { &registry }, registry_port),
            host: with_port(&host, port),
            prefix: prefix.collect(),
            is_plain_http: scheme == "http",
        })
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{}/{}", self.host, self.prefix).trim_end_matches('/'))
    }
}

/// The parts of `HOST[:PORT][/PATH]`. The host is spelled as it would be in a parsed URL.
fn split_address(text: &str) -> Option<(String, Option<u16>, String)> {
    if !text.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/[]".contains(c)) {
        return None;
    }
    // `Url` drops a port that is its scheme's default, so parse with both schemes to keep 80 and
    // 443.
    let http = Url::parse(&format!("http://{text}")).ok()?;
    let https = Url::parse(&format!("https://{text}")).ok()?;
    let path = http.path().trim_matches('/').to_owned();
    Some((http.host_str()?.to_owned(), http.port().or(https.port()), path))
}

pub fn with_port(host: &str, port: Option<u16>) -> String {
    port.map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_one_port_and_whole_labels() {
        for (pattern, url, matches) in [
            ("NVCR.io", "https://nvcr.io/v2/", true),
            ("https://nvcr.io/", "https://nvcr.io", true),
            ("nvcr.io", "https://nvcr.io:8443", false),
            ("nvcr.io", "https://layers.nvcr.io", false),
            ("nvcr.io", "https://nvcr.io@other.example", false),
            ("nvcr.io:443", "https://nvcr.io", true),
            ("nvcr.io:80", "https://nvcr.io", false),
            ("*.nvcr.io", "https://a.layers.nvcr.io", true),
            ("*.nvcr.io", "https://notnvcr.io", false),
            ("*.nvcr.io", "https://a.nvcr.io.example", false),
            ("docker.io", "https://auth.docker.io/token", true),
            ("[::1]:5000", "http://[0::1]:5000", true),
        ] {
            let parsed: HostPattern = pattern.parse().unwrap();
            assert_eq!(parsed.matches(&url.parse().unwrap()), matches, "{pattern} {url}");
        }
        for wrong in ["", "*", "a.*.io", "nvcr.io/nvidia", "user@nvcr.io", "nvcr.io:x"] {
            assert!(wrong.parse::<HostPattern>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_mirror_is_of_docker_hub_unless_it_says_otherwise() {
        for (given, registry, address, is_plain_http) in [
            ("https://Mirror.example/", "docker.io", "mirror.example", false),
            ("index.docker.io=HTTP://cache:5000/v2", "docker.io", "cache:5000", true),
            ("nvcr.io=harbor.example/v2/proxy/nvcr", "nvcr.io", "harbor.example/proxy/nvcr", false),
        ] {
            let mirror: Mirror = given.parse().unwrap();
            assert_eq!((&*mirror.registry, &*mirror.to_string()), (registry, address));
            assert_eq!(mirror.is_plain_http, is_plain_http);
        }
        for wrong in ["", "ftp://cache", "https://a:b@cache", "nvcr.io/nvidia=cache", "cache?a"] {
            assert!(wrong.parse::<Mirror>().is_err(), "{wrong}");
        }
    }
}
