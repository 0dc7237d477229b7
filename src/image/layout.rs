//! An OCI layout on this host, read with its user's rights.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;

use super::{
    about, invalid,
    manifest::{Descriptor, Document, parse},
    source::{Source, checked, read_document},
};
use crate::{
    model::{Digest, User},
    os::accounts,
};

const TAG: &str = "org.opencontainers.image.ref.name";

pub struct Layout<'a> {
    pub dir: &'a Path,
    pub tag: Option<&'a str>,
    pub user: &'a User,
}

impl Layout<'_> {
    fn open(&self, name: impl Into<PathBuf>) -> io::Result<File> {
        let path = self.dir.join(name.into());
        let open = || {
            let file = File::from(accounts::open_as_user(
                self.user,
                &path,
                OFlags::RDONLY | OFlags::NONBLOCK,
            )?);
            file.metadata()?
                .is_file()
                .then_some(file)
                .ok_or_else(|| invalid("it is not a regular file"))
        };
        open().map_err(about(path.display()))
    }
}

impl Source for Layout<'_> {
    fn top(&self) -> io::Result<Vec<u8>> {
        let index = read_document(self.open("index.json")?)?;
        let listed = parse::<Document>("index.json", &index)?.manifests.unwrap_or_default();
        let tag_of = |entry: &Descriptor| entry.annotations.as_ref()?.get(TAG).cloned();
        let tags: Vec<String> = listed.iter().filter_map(tag_of).take(20).collect();
        let wanted = self.tag.unwrap_or("latest");
        let chosen = match (self.tag, listed.as_slice()) {
            (None, [only]) => Some(only),
            // One image, for several platforms.
            (None, [_, ..]) if tags.is_empty() => return Ok(index),
            _ => listed.iter().find(|entry| tag_of(entry).is_some_and(|tag| tag == wanted)),
        };
        let chosen = chosen.ok_or_else(|| {
            invalid(format!("the layout has no tag {wanted}; its tags are: {}", tags.join(", ")))
        })?;
        checked(&chosen.digest, self.manifest(&chosen.digest)?)
    }

    fn manifest(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        read_document(self.blob(digest, 0)?.0)
    }

    fn blob(&self, digest: &Digest, _: u64) -> io::Result<(Box<dyn Read>, u64)> {
        Ok((Box::new(self.open(format!("blobs/sha256/{}", digest.hex()))?), 0))
    }

    fn name(&self) -> Option<String> {
        None
    }

    fn offers(&self, _: &Digest) -> bool {
        false
    }
}
