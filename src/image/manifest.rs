//! From a reference to the layers and the configuration for this host. OCI's documents and
//! Docker's agree in every field that is read here.

use std::{cmp::Reverse, collections::BTreeMap, io};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    digest_of, invalid,
    overlay::MAX_LAYERS,
    platform::{Fit, Host, Platform},
    retry::Retry,
    source::{Source, checked, read_document},
};
use crate::model::Digest;

const MAX_NESTING: usize = 4;

/// An index, or a manifest.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Blob>,
    layers: Option<Vec<Blob>>,
}

/// An entry of an index.
#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, Deserialize)]
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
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

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub digest: Digest,
    /// The base first.
    pub layers: Vec<Blob>,
    pub defaults: Defaults,
}

pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> io::Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|error| invalid(format!("its {what} cannot be read: {error}")))
}

/// Each document is tried again on its own, so that none is fetched twice.
pub fn resolve(source: &dyn Source, retry: &Retry<'_>) -> io::Result<Manifest> {
    let host = Host::detect();
    let mut bytes = retry.run(|_| source.top())?;
    for _ in 0..MAX_NESTING {
        let Document { manifests, config, layers } = parse("manifest", &bytes)?;
        if let Some(choices) = manifests {
            let digest = &choose(&host, &choices)?.digest;
            bytes = checked(digest, retry.run(|_| source.manifest(digest))?)?;
            continue;
        }
        let digest = config
            .ok_or_else(|| invalid("it is no OCI image, and no Docker image of schema 2"))?
            .digest;
        let config = checked(&digest, retry.run(|_| read_document(source.blob(&digest, 0)?.0))?)?;
        let Configuration { platform, config } = parse("configuration", &config)?;
        // Not its variant, which builders often copy from their own host.
        if !host.has_architecture_of(&platform) {
            return Err(host.mismatch([&platform]));
        }
        let layers = layers.unwrap_or_default();
        check_layer_count(layers.len())?;
        return Ok(Manifest {
            digest: digest_of(&bytes),
            layers,
            defaults: config.unwrap_or_default(),
        });
    }
    Err(invalid(format!("its indexes are nested more than {MAX_NESTING} deep")))
}

/// The first of those that fit best.
fn choose<'a>(host: &Host, choices: &'a [Descriptor]) -> io::Result<&'a Descriptor> {
    let fitting = choices.iter().filter_map(|choice| {
        let fit =
            choice.platform.as_ref().map_or(Some(Fit::Plain), |platform| host.fit(platform))?;
        Some((Reverse(fit), choice))
    });
    let best = fitting.min_by(|(one, _), (other, _)| one.cmp(other));
    best.map(|(_, choice)| choice)
        .ok_or_else(|| host.mismatch(choices.iter().flat_map(|choice| &choice.platform)))
}

pub fn check_layer_count(count: usize) -> io::Result<()> {
    if count > MAX_LAYERS {
        return Err(invalid(format!("it has {count} layers, and the limit is {MAX_LAYERS}")));
    }
    Ok(())
}
