//! The files that a task asks to see: an image, and volumes.

use std::{fmt, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{
    OsText, pb,
    wire::{WireError, invalid, non_empty},
};

pub const DOCKER_HUB: &str = "docker.io";
const MAX_REFERENCE_BYTES: usize = 4096;
/// skopeo's names for an image in local files. The agent tells the formats apart by their content,
/// so each is written back as `oci:`. An older peer would take the other two for a registry's name.
const LOCAL_TRANSPORTS: [&str; 3] = ["oci", "oci-archive", "docker-archive"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub source: ImageSource,
    pub login: Option<Login>,
    /// Replaces the image's entrypoint. Empty means that there is none.
    pub entrypoint: Option<OsText>,
    /// Ask the registry what the tag means now, even if the host has the image.
    pub pulls_anew: bool,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    /// Without it, the secret is an OAuth refresh token.
    pub username: Option<String>,
    pub secret: String,
}

impl Login {
    pub fn bytes(&self) -> usize {
        self.secret.len() + self.username.as_ref().map_or(0, String::len)
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub source: OsText,
    pub target: OsText,
    pub is_read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum ImageSource {
    Registry {
        host: String,
        repository: String,
        version: Version,
    },
    /// `dir` may also be a tar file: of a layout, or from `docker save`.
    Layout {
        dir: PathBuf,
        tag: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

/// `sha256:` and 64 hex digits, so it is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReferenceError {
    #[error(
        "expected [REGISTRY/]NAME[:TAG][@DIGEST], such as pytorch/pytorch, or oci:DIR[:TAG], \
         oci-archive:FILE[:TAG] or docker-archive:FILE[:NAME:TAG]"
    )]
    Form,
    #[error("an image's name is in lower case")]
    Case,
    #[error("a digest is `sha256:` and 64 hex digits")]
    Digest,
}

impl From<Image> for pb::Image {
    fn from(Image { source, login, entrypoint, pulls_anew }: Image) -> Self {
        let (username, secret) = login
            .map(|login| (login.username.unwrap_or_default(), login.secret))
            .unwrap_or_default();
        let entrypoint = entrypoint.map(|text| text.0);
        Self { reference: source.to_string(), username, secret, entrypoint, pull: pulls_anew }
    }
}

impl TryFrom<pb::Image> for Image {
    type Error = WireError;

    fn try_from(image: pb::Image) -> Result<Self, WireError> {
        Ok(Self {
            source: image.reference.parse().map_err(invalid("image"))?,
            login: non_empty(image.secret)
                .map(|secret| Login { username: non_empty(image.username), secret }),
            entrypoint: image.entrypoint.map(OsText),
            pulls_anew: image.pull,
        })
    }
}

impl From<Volume> for pb::Volume {
    fn from(Volume { source, target, is_read_only }: Volume) -> Self {
        Self { source: source.0, target: target.0, read_only: is_read_only }
    }
}

impl From<pb::Volume> for Volume {
    fn from(pb::Volume { source, target, read_only }: pb::Volume) -> Self {
        Self { source: OsText(source), target: OsText(target), is_read_only: read_only }
    }
}

impl Digest {
    pub fn from_hash(hash: &[u8]) -> Self {
        Self(format!("sha256:{}", hex::encode(hash)))
    }

    pub fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }
}

impl TryFrom<String> for Digest {
    type Error = ReferenceError;

    fn try_from(text: String) -> Result<Self, ReferenceError> {
        let hash = text.strip_prefix("sha256:").and_then(|digits| hex::decode(digits).ok());
        hash.filter(|hash| hash.len() == 32)
            .map(|hash| Self::from_hash(&hash))
            .ok_or(ReferenceError::Digest)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FromStr for ImageSource {
    type Err = ReferenceError;

    /// The limit also holds for the full form, which is what agents are sent.
    fn from_str(text: &str) -> Result<Self, ReferenceError> {
        let source = Self::parse_any_length(text)?;
        let length = text.len().max(source.to_string().len());
        if length <= MAX_REFERENCE_BYTES { Ok(source) } else { Err(ReferenceError::Form) }
    }
}

impl ImageSource {
    /// Reads a reference as Docker does.
    fn parse_any_length(text: &str) -> Result<Self, ReferenceError> {
        let ensure = |holds: bool| holds.then_some(()).ok_or(ReferenceError::Form);
        let is_word = |word: &str, others: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        ensure(!text.contains(char::is_control))?;
        if let Some((transport, rest)) = text.split_once(':')
            && LOCAL_TRANSPORTS.iter().any(|local| local.eq_ignore_ascii_case(transport))
        {
            let (dir, tag) = split(rest, ':');
            ensure(!dir.is_empty() && tag != Some(""))?;
            return Ok(Self::Layout { dir: dir.into(), tag: tag.map(str::to_owned) });
        }
        let (name, digest) = split(text.trim_start_matches("docker://"), '@');
        let (host, name) = match name.split_once('/') {
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
            _ => (DOCKER_HUB, name),
        };
        let (repository, tag) = split(name, ':');
        ensure(is_word(host.trim_start_matches(['[', ':']), ".-:]"))?;
        ensure(repository.split('/').chain(tag).all(|word| is_word(word, "._-")))?;
        if repository.contains(char::is_uppercase) {
            return Err(ReferenceError::Case);
        }
        let host = host.to_ascii_lowercase();
        let host = if host == "index.docker.io" { DOCKER_HUB.to_owned() } else { host };
        let is_official = host == DOCKER_HUB && !repository.contains('/');
        let repository = format!("{}{repository}", if is_official { "library/" } else { "" });
        let version = match digest {
            Some(digest) => Version::Digest(digest.to_owned().try_into()?),
            None => Version::Tag(tag.unwrap_or("latest").to_owned()),
        };
        Ok(Self::Registry { host, repository, version })
    }
}

fn split(text: &str, at: char) -> (&str, Option<&str>) {
    text.split_once(at).map_or((text, None), |(before, after)| (before, Some(after)))
}

impl fmt::Display for ImageSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry { host, repository, version: Version::Tag(tag) } => {
                write!(f, "{host}/{repository}:{tag}")
            }
            Self::Registry { host, repository, version: Version::Digest(digest) } => {
                write!(f, "{host}/{repository}@{digest}")
            }
            Self::Layout { dir, tag: Some(tag) } => write!(f, "oci:{}:{tag}", dir.display()),
            Self::Layout { dir, tag: None } => write!(f, "oci:{}", dir.display()),
        }
    }
}

/// For stored references, some of which are longer than is accepted today.
impl TryFrom<String> for ImageSource {
    type Error = ReferenceError;

    fn try_from(text: String) -> Result<Self, ReferenceError> {
        Self::parse_any_length(&text)
    }
}

impl From<ImageSource> for String {
    fn from(source: ImageSource) -> Self {
        source.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_mean_what_they_do_in_docker() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        for (given, meant) in [
            ("ubuntu", "docker.io/library/ubuntu:latest"),
            ("index.docker.io/ubuntu:22.04", "docker.io/library/ubuntu:22.04"),
            ("docker://pytorch/pytorch", "docker.io/pytorch/pytorch:latest"),
            ("NVCR.io/nvidia/pytorch:24.01-RC", "nvcr.io/nvidia/pytorch:24.01-RC"),
            ("localhost/a", "localhost/a:latest"),
            ("[::1]:5000/a/b", "[::1]:5000/a/b:latest"),
            (&format!("host:5000/a:1@{digest}"), &format!("host:5000/a@{digest}")),
            ("oci:/my images:a:b", "oci:/my images:a:b"),
            ("docker-archive:/Saved.tar:a/b:c", "oci:/Saved.tar:a/b:c"),
            ("OCI-Archive:/a.tar", "oci:/a.tar"),
        ] {
            let source: ImageSource = given.parse().unwrap();
            assert_eq!(source.to_string(), meant);
            assert_eq!(meant.parse(), Ok(source));
        }
    }

    #[test]
    fn a_name_whose_full_form_is_too_long_is_refused_but_can_be_read_from_a_store() {
        let name = "a".repeat(MAX_REFERENCE_BYTES - 1);
        assert_eq!(name.parse::<ImageSource>(), Err(ReferenceError::Form));
        let stored = format!("docker.io/library/{name}:latest");
        assert_eq!(ImageSource::try_from(stored.clone()).unwrap().to_string(), stored);
    }

    #[test]
    fn nothing_in_a_reference_can_change_a_url() {
        for wrong in [
            "",
            "a/../b",
            "a?x",
            "a:b/c/",
            "h.io/a#",
            "h.io/a:..",
            "u:p@h.io/a",
            "oci:",
            "a b",
            "a@sha256:1",
        ] {
            assert!(wrong.parse::<ImageSource>().is_err(), "{wrong}");
        }
        assert_eq!("Ubuntu".parse::<ImageSource>(), Err(ReferenceError::Case));
    }
}
