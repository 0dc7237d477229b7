//! Resolves a reference to the layers and configuration for this host's platform. OCI's documents
//! and Docker's agree in every field that is read here.

use std::{cmp::Reverse, collections::BTreeMap, io};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Defaults,
    digest::sha256,
    error::invalid,
    overlay::MAX_LAYERS,
    platform::{Fit, Host, Platform},
    retry::Retry,
    source::{Source, read_document, verified},
};
use crate::model::Digest;

const MAX_NESTING: usize = 4;

/// An index, which has `manifests`, or a manifest, which has `config` and `layers`.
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

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub digest: Digest,
    /// The base layer comes first.
    pub layers: Vec<Blob>,
    pub defaults: Defaults,
}

pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> io::Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|error| invalid(format!("its {what} cannot be read: {error}")))
}

/// Each document is retried separately, so that a retry does not fetch the earlier ones again.
pub fn resolve(source: &dyn Source, retry: &Retry<'_>) -> io::Result<Manifest> {
    let host = Host::detect();
    let mut bytes = retry.run(|_| source.root_manifest())?;
    for _ in 0..MAX_NESTING {
        let Document { manifests, config, layers } = parse("manifest", &bytes)?;
        if let Some(choices) = manifests {
            let digest = &choose(&host, &choices)?.digest;
            bytes = verified(digest, retry.run(|_| source.manifest(digest))?)?;
            continue;
        }
        let config =
            config.ok_or_else(|| invalid("it is no OCI image, and no Docker image of schema 2"))?;
        let config_bytes = retry.run(|_| {
            let (body, _) = source.blob(&config.digest, 0)?;
            read_document(body)
        })?;
        let config_bytes = verified(&config.digest, config_bytes)?;
        let Configuration { platform, config } = parse("configuration", &config_bytes)?;
        // The variant is not checked, because builders often copy it from their own host.
        if !host.has_architecture_of(&platform) {
            return Err(host.mismatch([&platform]));
        }
        let layers = layers.unwrap_or_default();
        check_layer_count(layers.len())?;
        return Ok(Manifest {
            digest: sha256(&bytes),
            layers,
            defaults: config.unwrap_or_default(),
        });
    }
    Err(invalid(format!("its indexes are nested more than {MAX_NESTING} deep")))
}

/// Picks the manifest that fits this host best. Of equals, it picks the first.
fn choose<'a>(host: &Host, choices: &'a [Descriptor]) -> io::Result<&'a Descriptor> {
    let fit_of = |choice: &Descriptor| match &choice.platform {
        Some(platform) => host.fit(platform),
        None => Some(Fit::Plain),
    };
    let runnable = choices.iter().filter(|choice| fit_of(choice).is_some());
    let best = runnable.min_by_key(|choice| Reverse(fit_of(choice)));
    best.ok_or_else(|| host.mismatch(choices.iter().flat_map(|choice| &choice.platform)))
}

pub fn check_layer_count(count: usize) -> io::Result<()> {
    if count > MAX_LAYERS {
        return Err(invalid(format!("it has {count} layers, and the limit is {MAX_LAYERS}")));
    }
    Ok(())
}
