//! Reads the archives that `docker save` writes. In both the old and the new layout,
//! `manifest.json` names each image's files.

use std::io::{self, Read};

use aws_lc_rs::digest::{Context, SHA256};
use serde::Deserialize;
use serde_json::json;

use super::{
    archive::Archive,
    digest::sha256,
    error::invalid,
    layer_stream::BUFFER_BYTES,
    manifest::{Blob, check_layer_count, parse},
    source::{Source, read_document},
};
use crate::model::{Digest, ImageSource, printable};

pub const MANIFEST: &str = "manifest.json";

/// One image in `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Configuration {
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    /// The digest of each layer, uncompressed.
    diff_ids: Option<Vec<Digest>>,
}

/// Picks one of the archive's images. `wanted` is `NAME[:TAG]`, or `@N` for the image at that
/// index. It can be left out if there is only one.
pub fn find(archive: &Archive, wanted: Option<&str>) -> io::Result<SavedImage> {
    let mut images: Vec<SavedImage> = parse(MANIFEST, &read_document(archive.member(MANIFEST)?)?)?;
    let position = match wanted {
        None => (images.len() == 1).then_some(0),
        Some(wanted) => match wanted.strip_prefix('@') {
            Some(index) => index.parse().ok().filter(|&index| index < images.len()),
            None => images.iter().position(|image| image.is_named(wanted)),
        },
    };
    if let Some(position) = position {
        return Ok(images.swap_remove(position));
    }
    let problem = match wanted {
        Some(wanted) => format!("the archive has no image {wanted}"),
        None => format!("the archive has {} images", images.len()),
    };
    let names: Vec<&str> = images.iter().flat_map(SavedImage::names).take(20).collect();
    Err(invalid(format!(
        "{problem}; its names are: {}\n  help: choose one with FILE:NAME:TAG, or the first with FILE:@0",
        printable(&names.join(", "))
    )))
}

impl SavedImage {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.repo_tags.iter().flatten().map(String::as_str)
    }

    /// `ubuntu` and `docker.io/library/ubuntu:latest` are the same name.
    fn is_named(&self, wanted: &str) -> bool {
        let Ok(wanted) = wanted.parse::<ImageSource>() else { return false };
        self.names().any(|name| name.parse().as_ref() == Ok(&wanted))
    }
}

pub struct DockerArchive {
    archive: Archive,
    /// A manifest that we generate, in the form that a registry would send.
    manifest: Vec<u8>,
    /// Each blob's name in the archive.
    names: Vec<(Digest, String)>,
}

impl DockerArchive {
    pub fn new(archive: Archive, image: SavedImage) -> io::Result<Self> {
        let bytes = read_document(archive.member(&image.config)?)?;
        let config = Blob { digest: sha256(&bytes), size: bytes.len() as u64 };
        let diff_ids = parse::<Configuration>("configuration", &bytes)?.rootfs.diff_ids;
        let diff_ids = diff_ids.unwrap_or_default();
        let layer_names = image.layers.unwrap_or_default();
        check_layer_count(layer_names.len())?;
        if diff_ids.len() != layer_names.len() {
            return Err(invalid(format!(
                "{MANIFEST} lists {} layers, and the configuration {}\n  help: save the image again",
                layer_names.len(),
                diff_ids.len()
            )));
        }

        let mut names = vec![(config.digest.clone(), image.config)];
        let mut layers = Vec::new();
        for (name, diff_id) in layer_names.into_iter().zip(diff_ids) {
            let member = archive.member(&name)?;
            let size = member.bytes_left;
            // A digest that the archive only claims is verified later, when the layer is copied.
            let digest = match name.strip_prefix("blobs/sha256/") {
                Some(hex) => Digest::try_from(format!("sha256:{hex}")).map_err(io::Error::other)?,
                None if member.is_compressed()? => hash(member)?,
                None => diff_id,
            };
            layers.push(Blob { digest: digest.clone(), size });
            names.push((digest, name));
        }
        let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
        Ok(Self { archive, manifest: serde_json::to_vec(&manifest)?, names })
    }
}

fn hash(mut content: impl Read) -> io::Result<Digest> {
    let mut hash = Context::new(&SHA256);
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = content.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(Digest::from_hash(hash.finish().as_ref()))
}

impl Source for DockerArchive {
    fn root_manifest(&self) -> io::Result<Vec<u8>> {
        Ok(self.manifest.clone())
    }

    fn blob(&self, digest: &Digest, _: u64) -> io::Result<(Box<dyn Read>, u64)> {
        let found = self.names.iter().find(|(known, _)| known == digest);
        let (_, name) = found.ok_or_else(|| invalid(format!("the archive has no {digest}")))?;
        Ok((Box::new(self.archive.member(name)?), 0))
    }
}
