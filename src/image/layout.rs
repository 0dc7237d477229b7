//! Reads an image from this host's files, with the rights of the task's user. It is an OCI layout
//! or an archive.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use rustix::fs::OFlags;

use super::{
    Config,
    archive::Archive,
    docker_archive::{self, DockerArchive},
    error::{invalid, with_context},
    manifest::{Descriptor, Document, parse},
    source::{Source, read_document, verified},
};
use crate::{
    model::{Digest, User, printable},
    os::accounts,
};

const INDEX: &str = "index.json";
const TAG: &str = "org.opencontainers.image.ref.name";

/// Detects the format from what is at `path`.
pub fn open<'a>(
    path: &'a Path,
    tag: Option<&'a str>,
    user: &'a User,
    config: &Config,
) -> io::Result<Box<dyn Source + 'a>> {
    let found =
        accounts::open_as_user(user, path, OFlags::PATH).map_err(with_context(path.display()))?;
    if File::from(found).metadata()?.is_dir() {
        return Ok(Box::new(Layout { files: Files::Directory { path, user }, tag }));
    }
    let archive = Archive::open(open_file(path, user)?, config)?;
    // Since version 25, `docker save` writes an OCI layout too. Try Docker's own manifest first,
    // since that layout may list platforms whose layers it does not have.
    if archive.has(docker_archive::MANIFEST) {
        match docker_archive::find(&archive, tag) {
            Ok(image) => return Ok(Box::new(DockerArchive::new(archive, image)?)),
            Err(error) if tag.is_none() || !archive.has(INDEX) => return Err(error),
            Err(error) => {
                let layout = Layout { files: Files::Archive(archive), tag };
                return if layout.root_manifest().is_ok() {
                    Ok(Box::new(layout))
                } else {
                    Err(error)
                };
            }
        }
    }
    Ok(Box::new(Layout { files: Files::Archive(archive), tag }))
}

fn open_file(path: &Path, user: &User) -> io::Result<File> {
    let open = || {
        let file =
            File::from(accounts::open_as_user(user, path, OFlags::RDONLY | OFlags::NONBLOCK)?);
        if !file.metadata()?.is_file() {
            return Err(invalid("it is not a regular file"));
        }
        Ok(file)
    };
    open().map_err(with_context(path.display()))
}

enum Files<'a> {
    Directory { path: &'a Path, user: &'a User },
    Archive(Archive),
}

impl Files<'_> {
    fn open(&self, name: &str) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::Directory { path, user } => Box::new(open_file(&path.join(name), user)?),
            Self::Archive(archive) => Box::new(archive.member(name)?),
        })
    }
}

struct Layout<'a> {
    files: Files<'a>,
    tag: Option<&'a str>,
}

impl Source for Layout<'_> {
    fn root_manifest(&self) -> io::Result<Vec<u8>> {
        let index = read_document(self.files.open(INDEX)?)?;
        let listed = parse::<Document>(INDEX, &index)?.manifests.unwrap_or_default();
        let tag_of = |entry: &Descriptor| entry.annotations.as_ref()?.get(TAG).cloned();
        let tags: Vec<String> = listed.iter().filter_map(tag_of).take(20).collect();
        let wanted = self.tag.unwrap_or("latest");
        let chosen = match (self.tag, listed.as_slice()) {
            (None, [only]) => Some(only),
            // With no tags, the index is that of one image for several platforms.
            (None, [_, ..]) if tags.is_empty() => return Ok(index),
            _ => listed.iter().find(|entry| tag_of(entry).is_some_and(|tag| tag == wanted)),
        };
        let chosen = chosen.ok_or_else(|| {
            let tags = tags.join(", ");
            invalid(format!("the layout has no tag {wanted}; its tags are: {}", printable(&tags)))
        })?;
        verified(&chosen.digest, self.manifest(&chosen.digest)?)
    }

    fn blob(&self, digest: &Digest, _: u64) -> io::Result<(Box<dyn Read>, u64)> {
        Ok((self.files.open(&format!("blobs/sha256/{}", digest.hex()))?, 0))
    }
}
