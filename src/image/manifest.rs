//! From a reference to the layers and the configuration for this host. OCI's documents and
//! Docker's agree in every field that is read here.

use std::{collections::BTreeMap, io};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    digest_of, invalid,
    overlay::MAX_LAYERS,
    source::{Source, checked, read_document},
};
use crate::model::Digest;

const MAX_NESTING: usize = 4;

/// An index, or a manifest.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Defaults>,
}

/// What an image says of how it is run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Defaults {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
}

pub struct Manifest {
    pub digest: Digest,
    /// The base first.
    pub layers: Vec<Descriptor>,
    pub defaults: Defaults,
}

impl Platform {
    fn own() -> Self {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Self { os: "linux".to_owned(), architecture: architecture.to_owned() }
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }

    fn is_ours(&self) -> bool {
        self.name() == Self::own().name()
    }
}

pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> io::Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| invalid(format!("its {what} cannot be read: {error}")))
}

pub fn resolve(source: &dyn Source) -> io::Result<Manifest> {
    let mut bytes = source.top()?;
    for _ in 0..MAX_NESTING {
        let Document { manifests, config, layers } = parse("manifest", &bytes)?;
        if let Some(choices) = manifests {
            let ours = choices
                .iter()
                .find(|choice| choice.platform.as_ref().is_none_or(Platform::is_ours));
            let ours = ours.ok_or_else(|| {
                wrong_platform(choices.iter().flat_map(|choice| &choice.platform))
            })?;
            bytes = checked(&ours.digest, source.manifest(&ours.digest)?)?;
            continue;
        }
        let config = config
            .ok_or_else(|| invalid("it is no OCI image, and no Docker image of schema 2"))?
            .digest;
        let config = checked(&config, read_document(source.blob(&config, 0)?.0)?)?;
        let (Configuration { platform, config }, layers) =
            (parse("configuration", &config)?, layers.unwrap_or_default());
        return if !platform.is_ours() {
            Err(wrong_platform([&platform]))
        } else if layers.len() > MAX_LAYERS {
            Err(invalid(format!("it has {} layers, and the limit is {MAX_LAYERS}", layers.len())))
        } else {
            Ok(Manifest { digest: digest_of(&bytes), layers, defaults: config.unwrap_or_default() })
        };
    }
    Err(invalid(format!("its indexes are nested more than {MAX_NESTING} deep")))
}

fn wrong_platform<'a>(offered: impl IntoIterator<Item = &'a Platform>) -> io::Error {
    // Attestations are listed as of an unknown platform.
    let offered: Vec<String> = offered
        .into_iter()
        .filter(|platform| platform.os != "unknown")
        .take(16)
        .map(Platform::name)
        .collect();
    invalid(format!(
        "it is built for {}, and this host is {}",
        offered.join(", "),
        Platform::own().name()
    ))
}
